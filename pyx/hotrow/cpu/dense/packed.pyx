"""Weights packed ahead of time, as one array of 32-bit words.

It holds all of B's panels, each through the whole of K; for int8, the columns' scales and sums follow. A floating
weight with very few outputs would leave a panel nearly empty, and is kept as plain rows.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from hotrow.cpu.dense.blocked_product cimport Product, packed_product, panel_width, suits_dots
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport (
    BFLOAT16_WORDS, FLOAT_WORDS, INT8_WORDS, Panels, block_of, float_matrix, transposed, word_depth,
)
from hotrow.cpu.runtime.arrays cimport contiguous, empty, matrix, rows
from hotrow.cpu.runtime.dtypes cimport BFLOAT16, INT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, portion_start, round_up
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.views cimport Matrix, View


cdef enum:
    ELEMENTS_PER_THREAD = 30_000
    ROW_COST = 48  # of finding a row's scale, in elements

cdef struct Geometry:
    int format
    bint plain_rows
    int64_t width
    int64_t panels
    int64_t stride
    int64_t words

cdef struct Packing:
    Geometry geometry
    Matrix b
    float* words

cdef struct Quantizing:
    Matrix x
    int portions
    float* words
    int64_t stride
    float* scale
    float* offset

cdef const GemmKernels* kernels = <const GemmKernels*>load_kernels("gemm")
cdef dict _FORMATS = {"float32": FLOAT_WORDS, "bfloat16": BFLOAT16_WORDS, "int8": INT8_WORDS}

# Weights that were packed for another panel width cannot be used here.
packed_panel_cols = kernels.tile_cols


cdef Geometry _geometry(int64_t n, int64_t k, str dtype) except *:
    cdef Geometry geometry
    if (<double>n + kernels.tile_cols) * (<double>k + kernels.lanes) > 2.0 ** 60:
        raise MemoryError(f"cannot allocate a packed weight of {n:,} x {k:,}")
    geometry.format = _FORMATS[dtype]
    geometry.plain_rows = geometry.format != INT8_WORDS and n <= MOST_PLAIN_ROWS and suits_dots(n, k)
    if geometry.plain_rows:
        geometry.width, geometry.panels = round_up(k, kernels.lanes), 1
        geometry.stride = n * geometry.width // word_depth(geometry.format)
    else:
        geometry.width, geometry.panels = panel_width(n), ceil_div(n, kernels.tile_cols)
        geometry.stride = ceil_div(k, word_depth(geometry.format)) * geometry.width
    geometry.words = geometry.panels * (geometry.stride + (2 * geometry.width if geometry.format == INT8_WORDS else 0))
    return geometry


cdef inline float* _col_scale(Geometry geometry, float* words) noexcept nogil:
    return words + geometry.panels * geometry.stride


cdef inline float* _col_sum(Geometry geometry, float* words) noexcept nogil:
    return _col_scale(geometry, words) + geometry.panels * geometry.width


cdef void _pack_panel(void* context, int64_t panel, int _worker) noexcept nogil:
    cdef const Packing* job = <Packing*>context
    cdef Geometry geometry = job.geometry
    cdef int64_t col = panel * geometry.width
    cdef Matrix source = block_of(&job.b, 0, job.b.rows, col, min(geometry.width, job.b.cols - col))
    cdef Panels target = Panels(job.words + panel * geometry.stride, geometry.width, 0)
    if geometry.format == FLOAT_WORDS:
        kernels.pack(&source, target)
    elif geometry.plain_rows:
        kernels.narrow_rows(&source, target.data, geometry.width // 2)
    elif geometry.format == BFLOAT16_WORDS:
        kernels.pack_pairs(&source, target)
    else:
        kernels.quantize_panel(&source, target, _col_scale(geometry, job.words) + col,
                               _col_sum(geometry, job.words) + col)


def pack_weight(weight, str dtype):
    cdef Packing job
    weight = matrix(weight, &job.b)
    job.geometry = _geometry(job.b.rows, job.b.cols, dtype)
    if job.geometry.plain_rows:
        weight = rows(weight, &job.b)
    else:
        job.b = transposed(job.b)
    packed = empty(weight, 1, &job.geometry.words, INT32, <char**>&job.words)
    cdef int team = team_size(job.geometry.words, ELEMENTS_PER_THREAD)
    cdef int64_t last = max(job.geometry.panels - 1, 0) * job.geometry.stride
    with nogil:
        # The unused end of the last panel must not carry old pool memory into a saved model.
        memset(job.words + last, 0, 4 * (job.geometry.words - last))
        for_each_static(_pack_panel, &job, job.geometry.panels if job.geometry.words else 0, team)
    return packed


cdef void _quantize_portion(void* context, int64_t portion, int _worker) noexcept nogil:
    cdef const Quantizing* job = <Quantizing*>context
    cdef int64_t row = portion_start(job.x.rows, job.portions, portion)
    cdef int64_t end = portion_start(job.x.rows, job.portions, portion + 1)
    cdef Matrix source = block_of(&job.x, row, end - row, 0, job.x.cols)
    kernels.quantize_rows(&source, job.words + row * job.stride, job.stride, job.scale + row, job.offset + row)


cdef inline int64_t _code_words(int64_t k) noexcept nogil:
    return round_up(k, kernels.lanes) // (4 if kernels.native_dot else 2)


cdef int64_t code_bytes(const Product* product) noexcept nogil:
    return round_up(4 * product.a.rows * (_code_words(product.a.cols) + 2), 64) if product.format == INT8_WORDS else 0


cdef void quantize_input(Product* product, char* memory, int team) noexcept nogil:
    if product.format != INT8_WORDS:
        return
    cdef Quantizing job = Quantizing(product.a, team, <float*>memory, _code_words(product.a.cols), NULL, NULL)
    job.scale = job.words + job.x.rows * job.stride
    job.offset = job.scale + job.x.rows
    for_each_static(_quantize_portion, &job, team, team)
    product.a.data, product.a.row_stride = memory, job.stride
    product.scales.row_scale, product.scales.row_offset = job.scale, job.offset


cdef object describe(Product* product, Matrix x, object packed, str dtype, Matrix out):
    cdef View words
    packed = contiguous(packed, &words)
    cdef Geometry geometry = _geometry(out.cols, x.cols, dtype)
    if words.size != geometry.words or words.dtype != INT32:
        raise ValueError(f"this is not a {out.cols} x {x.cols} weight packed as {dtype}")
    product[0] = packed_product(x, <float*>words.data, geometry.format if x.cols else FLOAT_WORDS, out)
    if geometry.plain_rows:
        product.b = transposed(float_matrix(words.data, out.cols, x.cols, geometry.width))
        if geometry.format == BFLOAT16_WORDS:
            product.b.dtype, product.b.itemsize = BFLOAT16, 2
        product.by_rows = True
    elif product.format == INT8_WORDS:
        product.scales.col_scale = _col_scale(geometry, <float*>words.data)
        product.scales.col_sum = _col_sum(geometry, <float*>words.data)
    return packed


cdef object prepare(Product* product, Matrix x, object packed, str dtype, Matrix out):
    packed = describe(product, x, packed, dtype, out)
    if product.format != INT8_WORDS:
        return packed
    cdef Block codes = new_block(code_bytes(product))
    cdef int team = team_size(x.rows * (<double>x.cols + <int>ROW_COST), ELEMENTS_PER_THREAD)
    with nogil:
        quantize_input(product, codes.data, team)
    return packed, codes
