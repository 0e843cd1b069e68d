"""Products too thin to fill a tile, as dot products of rows, with the vectors running along K.

One operand has `many` rows and the other `few`. Every way of grouping them here gives the same bits.
"""

from libc.stdint cimport int64_t

from hotrow.cpu.kernels.gemm_narrow cimport MOST_SORTED_COLS, dot_narrow_rows, sum_narrow_rows
from hotrow.cpu.kernels.gemm_tiles cimport TILE_VECTORS
from hotrow.cpu.kernels.simd cimport (
    LANES, vec, vfma, vlane, vload_as, vload_end, vload_part_as, vload_up_to, vsplat, vstore, vsum, vzero,
)
from hotrow.cpu.kernels.simd_dot cimport NATIVE_DOT, vdot_bfloat16
from hotrow.cpu.kernels.simd_lanes cimport vfold_rows
from hotrow.cpu.runtime.dtypes cimport BFLOAT16, FLOAT32
from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    DOT_ROWS = 4
    MOST_SHORT_VECTORS = 16  # of all `few` rows together: up to here, summing across the lanes is much of the work

cdef struct Formats:
    int many
    int few
    bint paired  # both are bfloat16, and are read as words of two


cdef inline void _dot_step(vec* sums, const char** many, int height, const char** few, int count, int64_t k, int lanes,
                           Formats formats) noexcept nogil:
    cdef vec others[TILE_VECTORS]
    cdef vec values, total
    cdef int i, j
    for j in range(count):
        others[j] = vload_up_to(few[j], k, lanes, formats.few)
    for i in range(height):
        values = vload_up_to(many[i], k, lanes, formats.many)
        for j in range(count):
            total = sums[i * count + j]
            total = vdot_bfloat16(values, others[j], total) if formats.paired else vfma(values, others[j], total)
            sums[i * count + j] = total


cdef inline void _dots(vec* sums, const char** many, int height, const char** few, int count, int64_t depth,
                       Formats formats) noexcept nogil:
    """Leaves sums[i * count + j] to be summed across its lanes."""
    cdef Formats words = Formats(FLOAT32, FLOAT32, True) if formats.paired else formats
    cdef int64_t k, steps = depth >> formats.paired, rest = steps & (<int>LANES - 1)
    cdef int i
    for i in range(height * count):
        sums[i] = vzero()
    for k in range(steps // LANES):
        _dot_step(sums, many, height, few, count, k * LANES, LANES, words)
    if rest:
        _dot_step(sums, many, height, few, count, steps - rest, rest, words)
    if formats.paired and depth % 2:  # widened, a bfloat16 is a word whose other half is zero
        _dot_step(sums, many, height, few, count, depth - 1, 1, formats)


cdef inline const char* _row(const Matrix* source, int64_t row) noexcept nogil:
    """Past the end it is the last one."""
    return source.data + min(row, source.rows - 1) * source.row_stride * source.itemsize


cdef inline void _dot_tile(const char** many, const char** few, int count, int64_t depth, Formats formats,
                           float (*totals)[TILE_VECTORS]) noexcept nogil:
    cdef vec sums[DOT_ROWS * TILE_VECTORS]
    cdef int i, j
    _dots(sums, many, DOT_ROWS, few, count, depth, formats)
    for i in range(DOT_ROWS):
        for j in range(count):
            totals[i][j] = vsum(sums[i * count + j])


cdef inline void _long_rows(const Matrix* many, const Matrix* few, float* c, int64_t many_stride, int64_t few_stride,
                            Formats formats) noexcept nogil:
    cdef const char* many_rows[DOT_ROWS]
    cdef const char* few_rows[TILE_VECTORS]
    cdef float totals[DOT_ROWS][TILE_VECTORS]
    cdef int64_t group, first, spacing = ceil_div(many.rows, DOT_ROWS)
    cdef int i, j, count
    # A tile's rows lie far apart, so that each of its streams runs on into the next tile's and stays prefetched.
    for group in range(spacing):
        for i in range(DOT_ROWS):
            many_rows[i] = _row(many, group + i * spacing)
        first = 0
        while first < few.rows:
            count = min(few.rows - first, <int64_t>TILE_VECTORS)
            for j in range(TILE_VECTORS):
                few_rows[j] = _row(few, first + j)
            if count == 1:
                _dot_tile(many_rows, few_rows, 1, many.cols, formats, totals)
            elif count == 2:
                _dot_tile(many_rows, few_rows, 2, many.cols, formats, totals)
            else:
                _dot_tile(many_rows, few_rows, TILE_VECTORS, many.cols, formats, totals)
            for i in range(DOT_ROWS):
                if group + i * spacing < many.rows:
                    for j in range(count):
                        c[(group + i * spacing) * many_stride + (first + j) * few_stride] = totals[i][j]
            first += count


cdef inline vec _group_dots(const Matrix* many, int64_t first, const char* other, bint one_step,
                            Formats formats) noexcept nogil:
    """LANES rows from `first` against `other`. They share the shuffles that sum them."""
    cdef const char* rows[LANES]
    cdef const char* row = _row(many, first)
    cdef vec sums[LANES]
    cdef vec factors
    cdef int half, i
    if one_step:
        factors = vload_part_as(other, 0, many.cols, formats.few)
        if many.cols == 1 and many.row_stride == 1:
            return vfma(vload_as(row, 0, formats.many), vsplat(vlane(factors, 0)), vzero())
        for i in range(LANES):
            if formats.many == FLOAT32:
                sums[i] = vfma(vload_end(<const float*>row, many.cols), factors, vzero())
            else:
                sums[i] = vfma(vload_part_as(row, 0, many.cols, formats.many), factors, vzero())
            row += many.row_stride * many.itemsize
        return vfold_rows(sums, False)
    for half in range(2):  # for want of address registers
        for i in range(LANES // 2):
            rows[i] = row
            row += many.row_stride * many.itemsize
        _dots(sums + half * <int>LANES // 2, rows, LANES // 2, &other, 1, many.cols, formats)
    return vfold_rows(sums, False)


cdef inline void _short_rows(Matrix many, Matrix few, float* c, int64_t many_stride, int64_t few_stride,
                             bint one_step, Formats formats) noexcept nogil:
    cdef vec totals
    cdef int64_t group, first, j, i
    for group in range(ceil_div(many.rows, LANES)):
        first = min(group * LANES, many.rows - <int64_t>LANES)  # the last group overlaps the one before
        for j in range(few.rows):
            totals = _group_dots(&many, first, _row(&few, j), one_step, formats)
            if many_stride == 1:
                vstore(c + first + j * few_stride, totals)
            else:
                for i in range(LANES):
                    c[(first + i) * many_stride + j * few_stride] = vlane(totals, i)


cdef inline void _multiply_rows(const Matrix* many, const Matrix* few, float* c, int64_t many_stride,
                                int64_t few_stride, Formats formats) noexcept nogil:
    cdef vec total
    if many.rows == 1:
        _dots(&total, <const char**>&many.data, 1, <const char**>&few.data, 1, many.cols, formats)
        c[0] = vsum(total)
    elif many.rows < LANES or few.rows * (many.cols >> formats.paired) > MOST_SHORT_VECTORS * LANES:
        _long_rows(many, few, c, many_stride, few_stride, formats)
    elif few.rows == 1 and many_stride == 1 and 1 < many.cols == many.row_stride <= MOST_SORTED_COLS:
        dot_narrow_rows(many, few, c, formats.many)
    elif many.cols <= LANES and not formats.paired:
        _short_rows(many[0], few[0], c, many_stride, few_stride, True, formats)
    else:
        _short_rows(many[0], few[0], c, many_stride, few_stride, False, formats)


cdef inline void multiply_rows(const Matrix* a, const Matrix* b, float* c, int64_t c_stride) noexcept nogil:
    cdef int64_t a_stride = c_stride, b_stride = 1
    if b.col_stride != 1:
        sum_narrow_rows(a[0], b[0], c)
        return
    if a.rows < b.rows:
        a, b, a_stride, b_stride = b, a, b_stride, a_stride
    if a.dtype == FLOAT32:
        _multiply_rows(a, b, c, a_stride, b_stride, Formats(FLOAT32, b.dtype, False))
    elif a.dtype == BFLOAT16 and b.dtype == BFLOAT16 and a.cols > LANES:
        _multiply_rows(a, b, c, a_stride, b_stride, Formats(BFLOAT16, BFLOAT16, NATIVE_DOT))
    else:
        _multiply_rows(a, b, c, a_stride, b_stride, Formats(a.dtype, b.dtype, False))
