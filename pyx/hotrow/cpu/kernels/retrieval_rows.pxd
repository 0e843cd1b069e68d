"""Products with rows that are gathered by their ids."""

from libc.stdint cimport int64_t

from hotrow.cpu.kernels.simd cimport (
    LANES, prefetch_l1, vec, vfma, vload, vload_as, vload_part_as, vsplat, vstore, vstore_up_to, vzero,
)
from hotrow.cpu.kernels.simd_lanes cimport vfold_rows
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    ROWS_AHEAD = 8
    MOST_FETCHED_BYTES = 512  # of a row; the hardware's prefetching takes over in longer ones
    ROWS_AT_ONCE = 4  # that are added to a sum between its load and its store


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


cdef inline void dot_rows(const float* x, const Matrix* given, const int64_t* ids, int64_t count,
                          const int64_t* ids_end, char* out, int dtype) noexcept nogil:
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


cdef inline void add_rows(float* sums, const Matrix* given, const int64_t* ids, const float* weights,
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
