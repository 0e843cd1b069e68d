"""What the softmax loss does to a tile of scores while it is in cache, and products with gathered rows."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from hotrow.cpu.kernels.simd cimport (
    LANES, prefetch_l1, vadd, vec, vfma, vload, vload_as, vload_part_as, vmax, vmul, vsplat, vstore, vstore_up_to, vsub,
    vzero,
)
from hotrow.cpu.kernels.simd_lanes cimport vfold_rows
from hotrow.cpu.kernels.simd_masks cimport at_least_bits
from hotrow.cpu.kernels.vmath cimport vexp
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    ROWS_AHEAD = 8
    MOST_FETCHED_BYTES = 512  # of a row; the hardware's prefetching takes over in longer ones
    ROWS_AT_ONCE = 4  # that are added to a sum between its load and its store


cdef inline vec _make_logit(Logits tile, int64_t row, int64_t col) noexcept nogil:
    cdef float* at = tile.data + row * LOGIT_COLS + col
    cdef vec logit = vfma(vload(at), vsplat(tile.scale), vsplat(tile.bias[row]))
    vstore(at, logit)
    return logit


cdef bint make_logits(Logits tile, float* largest, float* decay) noexcept nogil:
    cdef vec before, even, odd
    cdef int64_t vector, col, pair
    cdef bint rose = False
    for vector in range(tile.cols // LANES):
        col = vector * LANES
        before = even = odd = vload(largest + col)
        for pair in range(tile.rows // 2):  # two chains hide the latency of the comparison
            even = vmax(_make_logit(tile, 2 * pair, col), even)
            odd = vmax(_make_logit(tile, 2 * pair + 1, col), odd)
        if tile.rows % 2:
            even = vmax(_make_logit(tile, tile.rows - 1, col), even)
        even = vmax(even, odd)
        vstore(largest + col, even)
        vstore(decay + col, vexp(vsub(before, even)))
        rose |= at_least_bits(before, even) != (1 << LANES) - 1
    return rose


cdef void exponentiate(Logits tile, const float* largest, float* totals) noexcept nogil:
    cdef vec shift, total, weight
    cdef int64_t vector, row
    cdef float* at
    for vector in range(tile.cols // LANES):
        shift, total = vload(largest + vector * LANES), vzero()
        for row in range(tile.rows):
            at = tile.data + row * LOGIT_COLS + vector * LANES
            weight = vexp(vsub(vload(at), shift))
            vstore(at, weight)
            total = vadd(total, weight)
        vstore(totals + vector * LANES, total)


cdef void weigh_logits(Logits tile, const float* largest, const float* factors) noexcept nogil:
    cdef vec scale = vsplat(tile.scale), bias, shifted
    cdef int64_t vector, row
    cdef float* at
    for vector in range(tile.cols // LANES):
        bias = vload(tile.bias + vector * LANES)
        for row in range(tile.rows):
            at = tile.data + row * LOGIT_COLS + vector * LANES
            shifted = vsub(vfma(vload(at), scale, bias), vsplat(largest[row]))
            vstore(at, vmul(vexp(shifted), vsplat(factors[row])))


cdef void scale_columns(float* data, int64_t rows, int64_t cols, const float* factors) noexcept nogil:
    cdef int64_t vector, row
    cdef float* at
    cdef vec factor
    for vector in range(cols // LANES):
        factor = vload(factors + vector * LANES)
        for row in range(rows):
            at = data + row * LOGIT_COLS + vector * LANES
            vstore(at, vmul(vload(at), factor))


cdef inline const char* _row(Matrix source, int64_t row) noexcept nogil:
    return source.data + row * source.row_stride * source.itemsize


cdef inline void _fetch_row(Matrix source, int64_t row) noexcept nogil:
    cdef int64_t line
    for line in range((min(source.cols * source.itemsize, <int64_t>MOST_FETCHED_BYTES) + 63) // 64):
        prefetch_l1(_row(source, max(row, 0)) + 64 * line)


cdef inline vec _products(const float* x, const char* row, int64_t cols, int dtype) noexcept nogil:
    cdef vec total = vzero()
    cdef int64_t col = 0
    while col + LANES <= cols:
        total = vfma(vload(x + col), vload_as(row, col, dtype), total)
        col += LANES
    return vfma(vload(x + col), vload_part_as(row, col, cols - col, dtype), total) if col < cols else total


cdef void dot_rows(const float* x, const Matrix* given, const int64_t* ids, int64_t count, const int64_t* ids_end,
                   char* out, int dtype) noexcept nogil:
    cdef Matrix source = given[0]
    cdef vec sums[LANES]
    cdef int64_t i, lane
    for lane in range(LANES):
        sums[lane] = vzero()
    for i in range(count):
        lane = i % LANES
        if i + ROWS_AHEAD < ids_end - ids:
            _fetch_row(source, ids[i + ROWS_AHEAD])
        if ids[i] < 0:
            sums[lane] = vzero()
        elif source.dtype == FLOAT32:
            sums[lane] = _products(x, _row(source, ids[i]), source.cols, FLOAT32)
        else:
            sums[lane] = _products(x, _row(source, ids[i]), source.cols, source.dtype)
        if lane == LANES - 1 or i == count - 1:
            vstore_up_to(out, i - lane, vfold_rows(sums, False), lane + 1, dtype)


cdef inline void _add_group(float* sums, const char** rows, const vec* weights, int count, int64_t cols,
                            int dtype) noexcept nogil:
    cdef int64_t col = 0
    cdef vec total
    cdef int i
    while col + LANES <= cols:
        total = vload(sums + col)
        for i in range(count):
            total = vfma(weights[i], vload_as(rows[i], col, dtype), total)
        vstore(sums + col, total)
        col += LANES
    for i in range(count if col < cols else 0):
        vstore(sums + col, vfma(weights[i], vload_part_as(rows[i], col, cols - col, dtype), vload(sums + col)))


cdef void add_rows(float* sums, const Matrix* given, const int64_t* ids, const float* weights,
                   int64_t count) noexcept nogil:
    cdef Matrix source = given[0]
    cdef const char* rows[ROWS_AT_ONCE]
    cdef vec factors[ROWS_AT_ONCE]
    cdef int64_t i
    cdef int held = 0
    for i in range(count):
        if i + ROWS_AHEAD < count:
            _fetch_row(source, ids[i + ROWS_AHEAD])
        if ids[i] >= 0:
            rows[held], factors[held] = _row(source, ids[i]), vsplat(weights[i])
            held += 1
        if held == ROWS_AT_ONCE:
            held = 0
            if source.dtype == FLOAT32:
                _add_group(sums, rows, factors, ROWS_AT_ONCE, source.cols, FLOAT32)
            else:
                _add_group(sums, rows, factors, ROWS_AT_ONCE, source.cols, source.dtype)
    for i in range(held):
        _add_group(sums, rows + i, factors + i, 1, source.cols, source.dtype)


cdef RetrievalKernels kernels = RetrievalKernels(
    make_logits, exponentiate, weigh_logits, scale_columns, dot_rows, add_rows
)
table = PyCapsule_New(&kernels, NULL, NULL)
