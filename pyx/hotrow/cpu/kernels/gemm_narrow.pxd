"""Products of a vector and a tall matrix whose rows are adjacent and narrower than a register, as in a layer of few
inputs and one output. LANES rows of `width` elements are `width` whole vectors, so no lane idles."""

from libc.stdint cimport int32_t, int64_t

from hotrow.cpu.kernels.gemm_types cimport Tiles
from hotrow.cpu.kernels.simd cimport (
    LANES, ivec, load_as, vadd, vec, vfma, vload, vload_as, vload_up_to, vselect, vsplat, vstore, vzero,
)
from hotrow.cpu.kernels.simd_lanes cimport iless, iload, vpermute
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    MOST_SORTED_COLS = 4  # sorting elements into columns takes the square of this in shuffles


cdef inline void _number_rows(int32_t* row_of, int width) noexcept nogil:
    """For each element of LANES rows, its row."""
    cdef int row, col
    for row in range(LANES):
        for col in range(width):
            row_of[row * width + col] = row


cdef inline void _add_weighted(vec* sums, const int32_t* row_of, const Matrix* weights, const Matrix* columns,
                               int64_t first, int rows, int dtype) noexcept nogil:
    cdef int width = columns.rows, v, count
    cdef vec factors = vload_up_to(weights.data, first, rows, dtype), values
    for v in range(ceil_div(rows * width, LANES) if rows < LANES else width):
        count = rows * width - v * LANES if rows < LANES else <int>LANES
        values = vload_up_to(columns.data, first * width + v * LANES, count, dtype)
        sums[v] = vfma(vpermute(factors, iload(row_of + v * LANES)), values, sums[v])


cdef inline void sum_narrow_rows(Matrix weights, Matrix columns, float* c) noexcept nogil:
    """The sum of the matrix's rows, each times its weight. `columns` is the matrix transposed."""
    cdef int32_t row_of[LANES * LANES]
    cdef vec sums[LANES]
    cdef int64_t group, rest = columns.cols % LANES
    cdef int width = columns.rows, row, col
    _number_rows(row_of, width)
    for col in range(width):
        sums[col], c[col] = vzero(), 0
    for group in range(columns.cols // LANES):
        if columns.dtype == FLOAT32:
            _add_weighted(sums, row_of, &weights, &columns, group * LANES, LANES, FLOAT32)
        else:
            _add_weighted(sums, row_of, &weights, &columns, group * LANES, LANES, columns.dtype)
    if rest:
        _add_weighted(sums, row_of, &weights, &columns, columns.cols - rest, rest, columns.dtype)
    for row in range(LANES):
        for col in range(width):
            c[col] += (<const float*>sums)[row * width + col]


cdef inline void write_narrow_outer_product(Tiles tiles) noexcept nogil:
    """Tiles of one step and at least LANES rows, with the same bits."""
    cdef int32_t row_of[LANES * LANES]
    cdef float repeated[LANES * LANES]
    cdef int64_t group, first
    cdef int width = tiles.cols, at, v
    cdef vec factors
    _number_rows(row_of, width)
    for at in range(width * LANES):
        repeated[at] = tiles.b[at - row_of[at] * width]
    for group in range(ceil_div(tiles.rows, LANES)):
        first = min(group * LANES, tiles.rows - <int64_t>LANES)  # the last group overlaps the one before
        factors = vload(tiles.a + first)
        for v in range(width):
            vstore(tiles.c + first * width + v * LANES,
                   vfma(vpermute(factors, iload(row_of + v * LANES)), vload(repeated + v * LANES), vzero()))


cdef inline void _dot_narrow_rows(Matrix many, Matrix one, float* c, int width, int dtype) noexcept nogil:
    cdef int32_t places[LANES]
    cdef ivec place[MOST_SORTED_COLS]
    cdef vec factors[MOST_SORTED_COLS]
    cdef vec terms[MOST_SORTED_COLS]
    cdef vec values, column
    cdef int64_t group, first
    cdef int row, col, v
    for col in range(MOST_SORTED_COLS):
        for row in range(LANES):
            places[row] = row * width + col
        place[col], terms[col] = iload(places), vzero()
        factors[col] = vsplat(load_as(one.data, min(col, width - 1), one.dtype))
    for group in range(ceil_div(many.rows, LANES)):
        first = min(group * LANES, many.rows - <int64_t>LANES)
        for col in range(width):
            column = vzero()
            for v in range(width - 1, -1, -1):
                values = vpermute(vload_as(many.data, first * width + v * LANES, dtype), place[col])  # which wraps
                column = vselect(iless(place[col], (v + 1) * LANES), values, column)
            terms[col] = vfma(column, factors[col], vzero())
        vstore(c + first, vadd(vadd(terms[0], terms[2]), vadd(terms[1], terms[3])))  # in the order of `vsum`


cdef inline void dot_narrow_rows(const Matrix* many, const Matrix* one, float* c, int dtype) noexcept nogil:
    """At least LANES rows of 2 to MOST_SORTED_COLS elements, each against `one`."""
    if many.cols == 2:
        _dot_narrow_rows(many[0], one[0], c, 2, dtype)
    elif many.cols == 3:
        _dot_narrow_rows(many[0], one[0], c, 3, dtype)
    else:
        _dot_narrow_rows(many[0], one[0], c, MOST_SORTED_COLS, dtype)
