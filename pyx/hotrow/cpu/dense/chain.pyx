"""Packed layers, one after another, in one call.

With enough rows, each thread takes its own through every layer, so that threads meet once and the activations stay in
their caches. With few, the threads share each layer's columns, so that each keeps its part of the weights. A row of a
packed product does not depend on the others, so both ways give the bits that separate calls give.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from hotrow.cpu.dense.blocked_product cimport Product, compute, scratch_bytes
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.packed cimport code_bytes, describe, quantize_input
from hotrow.cpu.dense.threaded_product cimport run_on_team
from hotrow.cpu.kernels.activation cimport RELU, activation_code
from hotrow.cpu.kernels.gemm_types cimport FLOAT_WORDS, word_depth
from hotrow.cpu.kernels.triangle cimport LONGEST_SHORT_ROW, TURNED_FLOATS, Ahead, TriangleKernels
from hotrow.cpu.runtime.arrays cimport contiguous, empty, rows, view
from hotrow.cpu.runtime.dtypes cimport FLOAT32, INT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, portion_start, round_up
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.views cimport Matrix, View


cdef enum:
    MULTIPLICATIONS_PER_THREAD = 300_000
    LAYER_STEPS_PER_THREAD = 1_200_000  # with less, passing the activations between cores costs more than it saves
    BRIEF_MULTIPLICATIONS = 3_000_000  # take less time than handing the GIL to another thread and back
    MOST_BLOCK_ROWS = 96
    LISTED_COLS = 1024
    SMALL_WEIGHTS = 50_000  # stay in every thread's own cache
    CACHED_WEIGHTS = 1_000_000  # stay in the shared cache, from where a few rows pay for fetching them

cdef const TriangleKernels* triangles = <const TriangleKernels*>load_kernels("triangle")


@cython.final
cdef class Plan:
    pass


cdef inline Range _rows_of(const Chain* chain, int64_t block) noexcept nogil:
    return Range(portion_start(chain.out.rows, chain.blocks, block),
                 portion_start(chain.out.rows, chain.blocks, block + 1))


cdef void _join(const Chain* chain, Range block, char* target) noexcept nogil:
    cdef const Matrix* part
    cdef int64_t row, number
    for row in range(block.start, block.stop):
        for number in range(chain.part_count):
            part = chain.parts + number
            memcpy(target, part.data + row * part.row_stride * part.itemsize, part.cols * part.itemsize)
            target += part.cols * part.itemsize


cdef void _gather_input(const Chain* chain, Range block, char* scratch) noexcept nogil:
    """Fills the first activation. What follows it in `scratch` is still free."""
    if not chain.features:
        _join(chain, block, scratch)
        return
    cdef int64_t row, dim = chain.parts.cols
    cdef float* target = <float*>scratch
    cdef float* turned = <float*>(scratch + chain.activation_bytes)
    cdef float* joined = turned + <int>TURNED_FLOATS
    for row in range(block.start, block.stop):
        _join(chain, Range(row, row + 1), <char*>joined)
        memcpy(target, joined, 4 * dim)
        triangles.multiply(joined, dim, chain.features, dim, turned, target + dim, Ahead(<char*>joined, 0))
        target += chain.layers.a.cols


cdef Product _placed(const Chain* chain, int64_t layer, Range block, char* scratch) noexcept nogil:
    cdef Product product = chain.layers[layer]
    product.a.rows = product.out.rows = block.stop - block.start
    product.a.data = scratch + layer % 2 * chain.activation_bytes
    product.out.data = scratch + (layer + 1) % 2 * chain.activation_bytes
    if layer == chain.layer_count - 1:
        product.out.data = chain.out.data + block.start * chain.out.cols * chain.out.itemsize
    quantize_input(&product, scratch + 2 * chain.activation_bytes, 1)
    return product


cdef void _run_block(void* context, int64_t item, int worker) noexcept nogil:
    cdef const Chain* chain = <Chain*>context
    cdef char* scratch = chain.scratch + worker * chain.scratch_each
    cdef Range block = _rows_of(chain, item)
    cdef Product product
    cdef int64_t layer
    _gather_input(chain, block, scratch)
    for layer in range(chain.layer_count):
        product = _placed(chain, layer, block, scratch)
        compute(&product, Range(0, product.out.rows), Range(0, product.out.cols), Range(0, product.b.rows),
                scratch + 2 * chain.activation_bytes + chain.code_bytes)


cdef void run_chain(const Chain* planned, const Matrix* parts, char* out, char* scratch) noexcept nogil:
    cdef Chain chain = planned[0]
    cdef Product product
    cdef int64_t layer
    chain.parts, chain.out.data, chain.scratch = parts, out, scratch
    if not chain.layer_teams:
        for_each_static(_run_block, &chain, chain.blocks, chain.team)
        return
    _gather_input(&chain, _rows_of(&chain, 0), scratch)
    for layer in range(chain.layer_count):
        product = _placed(&chain, layer, _rows_of(&chain, 0), scratch)
        run_on_team(&product, chain.layer_teams[layer], scratch + 2 * chain.activation_bytes + chain.code_bytes,
                    chain.scratch_each)


cdef inline Matrix _activation(const Matrix* like, int64_t count, int64_t cols) noexcept:
    return Matrix(NULL, like.dtype, like.itemsize, count, cols, cols, 1)


cdef inline double _work(int64_t samples, double weight_count) noexcept:
    return (samples + 4) * weight_count  # fetching the weights costs as much as a few rows


cdef int threads_for(int64_t samples, double weight_count) except -1:
    return team_size(_work(samples, weight_count), MULTIPLICATIONS_PER_THREAD)


cdef inline bint _lists_steps(const Product* product) noexcept:
    return product.skips_zeros and product.a.rows == 1 and product.format == FLOAT_WORDS


cdef int _team_for_columns(const Product* product) except -1:
    cdef double work = _work(product.a.rows, <double>product.b.rows * product.b.cols) / word_depth(product.format)
    work /= 2 if _lists_steps(product) else 1
    return team_size(work, LAYER_STEPS_PER_THREAD)


cdef Plan plan_chain(const Matrix* parts, int64_t part_count, tuple layers, int64_t in_features, str dtype,
                     double weight_count, bint interact, int threads):
    cdef Plan plan = Plan.__new__(Plan)
    cdef Chain* chain = &plan.chain
    cdef int64_t number, width = 0, own_bytes = 0
    for number in range(part_count):
        width += parts[number].cols
    if interact:
        if not 0 < width < 1 << 30 or parts.dtype != FLOAT32 or not 0 < parts.cols <= LONGEST_SHORT_ROW:
            return None
        if width % parts.cols:
            return None
        chain.features = width // parts.cols
        own_bytes = round_up(4 * (TURNED_FLOATS + width), 64)
        width = parts.cols + chain.features * (chain.features - 1) // 2
    if not layers or width != in_features:
        return None

    cdef Block memory = new_block(len(layers) * (sizeof(Product) + sizeof(int)))
    cdef Product* products = <Product*>memory.data
    cdef int* layer_teams = <int*>(products + len(layers))
    cdef int64_t fewest_rows = 0 if weight_count <= SMALL_WEIGHTS else 4 if weight_count <= CACHED_WEIGHTS else 48
    cdef bint by_columns = threads > 1 and parts.rows < threads * fewest_rows
    plan.held, plan.threads = [memory], threads
    chain.team = 1 if by_columns else max(min(<int64_t>threads, parts.rows), 1)
    chain.blocks = 1 if by_columns else round_up(ceil_div(max(parts.rows, 1), MOST_BLOCK_ROWS), chain.team)
    cdef int64_t block_rows = ceil_div(parts.rows, chain.blocks), widest = width, outputs
    cdef View bias
    for number in range(len(layers)):
        words, outputs, given_bias, activation, finite = <tuple?>layers[number]
        plan.held.append(describe(products + number, _activation(parts, block_rows, width), words, dtype,
                                  _activation(parts, block_rows, outputs)))
        plan.held.append(contiguous(given_bias, &bias))
        if given_bias is not None and (bias.size != outputs or bias.dtype != FLOAT32):
            raise ValueError(f"the bias of layer {number} must be {outputs} float32 numbers")
        products[number].bias, products[number].activation = <float*>bias.data, activation_code(activation)
        products[number].skips_zeros = finite and number > 0 and products[number - 1].activation == RELU
        if _lists_steps(products + number):  # anew for each block of columns, and a lone row gains nothing from blocks
            products[number].blocks.cols *= max(LISTED_COLS // products[number].blocks.cols, 1)
        if by_columns:
            layer_teams[number] = min(_team_for_columns(products + number), threads)
            chain.team = max(chain.team, layer_teams[number])
        chain.code_bytes = max(chain.code_bytes, code_bytes(products + number))
        own_bytes = max(own_bytes, scratch_bytes(products + number))
        width, widest = outputs, max(widest, outputs)

    chain.part_count, chain.layers, chain.layer_count = part_count, products, len(layers)
    chain.layer_teams = layer_teams if by_columns else NULL
    chain.work = _work(parts.rows, weight_count)
    chain.out = _activation(parts, parts.rows, width)
    chain.activation_bytes = round_up(block_rows * widest * parts.itemsize, 64)
    chain.scratch_each = 2 * chain.activation_bytes + chain.code_bytes + own_bytes
    return plan


cdef bint _describe_parts(tuple given, Matrix* parts, list held) except -1:
    """Whether they are matrices of one floating dtype and height."""
    cdef View whole
    cdef int64_t number
    for number in range(len(given)):
        if not hasattr(given[number], "shape"):
            return False
        view(given[number], &whole)
        held.append(rows(given[number], parts + number))
        if whole.ndim != 2 or whole.dtype >= INT32 or whole.dtype != parts.dtype or parts[number].rows != parts.rows:
            return False
    return True


def packed_layers(tuple inputs, tuple layers, int64_t in_features, str dtype, double weight_count, bint interact):
    cdef Block memory = new_block(len(inputs) * sizeof(Matrix))
    cdef Matrix* parts = <Matrix*>memory.data
    cdef list held = []
    if not inputs or not _describe_parts(inputs, parts, held):
        return None
    cdef int threads = threads_for(parts.rows, weight_count)
    cdef Plan plan = plan_chain(parts, len(inputs), layers, in_features, dtype, weight_count, interact, threads)
    if plan is None:
        return None
    cdef int64_t[2] shape = [parts.rows, plan.chain.out.cols]
    cdef char* out
    result = empty(inputs[0], 2, shape, parts.dtype, &out)
    if not parts.rows:
        return result
    cdef Block scratch = new_block(plan.chain.team * plan.chain.scratch_each)
    if plan.chain.team == 1 and plan.chain.work < BRIEF_MULTIPLICATIONS:
        run_chain(&plan.chain, parts, out, scratch.data)
    else:
        with nogil:
            run_chain(&plan.chain, parts, out, scratch.data)
    return result
