"""Copies blocks of an operand into the orders that the tiles read, transposing and converting on the way."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from hotrow.cpu.kernels.gemm_types cimport Panels
from hotrow.cpu.kernels.simd cimport (
    LANES, first_lanes, load_as, prefetch_l2, vabs, vadd, vdiv, vec, vfma, vlargest, vless, vload, vload_as,
    vload_part_as, vload_up_to, vmax, vmin, vmul, vneg, vround, vselect, vsplat, vstore, vstore_as, vsub, vsum,
    vtranspose, vzero,
)
from hotrow.cpu.kernels.simd_dot cimport vinsert_byte, vpair_bfloat16, vstore_codes
from hotrow.cpu.runtime.dtypes cimport BFLOAT16, FLOAT32
from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    ROWS_AHEAD = 8  # short pieces of far-apart rows defeat the hardware prefetcher


cdef inline float* _column(Panels panels, int64_t col) noexcept nogil:
    return panels.data + col // panels.width * panels.stride + col % panels.width


cdef inline void _load_square(Matrix source, int64_t row, int64_t col, vec* square, int dtype) noexcept nogil:
    """LANES rows by LANES columns from (row, col), with zeros beyond the edges."""
    cdef int64_t rows = source.rows - row, cols = source.cols - col
    cdef int64_t corner = row * source.row_stride + col * source.col_stride
    cdef float gathered[LANES][LANES]
    cdef int i, j
    if source.col_stride == 1:
        for i in range(LANES):
            square[i] = vload_up_to(source.data, corner + i * source.row_stride, cols, dtype) if i < rows else vzero()
    elif source.row_stride == 1:
        for j in range(LANES):
            square[j] = vload_up_to(source.data, corner + j * source.col_stride, rows, dtype) if j < cols else vzero()
        vtranspose(square)
    else:
        for i in range(LANES):
            vstore(gathered[i], vzero())
            for j in range(min(cols, <int64_t>LANES) if i < rows else 0):
                gathered[i][j] = load_as(source.data, corner + i * source.row_stride + j * source.col_stride, dtype)
        for i in range(LANES):  # only now, for a load stalls on narrower stores that are still under way
            square[i] = vload(gathered[i])


cdef inline void _pack_rows(Matrix source, Panels panels, int dtype) noexcept nogil:
    cdef int64_t row, col, end, ahead = ROWS_AHEAD * source.row_stride * source.itemsize
    cdef int64_t whole = source.cols - source.cols % LANES
    cdef const char* values
    cdef float* target
    for row in range(source.rows):
        values = source.data + row * source.row_stride * source.itemsize
        target = panels.data + row * panels.width
        col, end = 0, panels.width
        while col < whole:
            prefetch_l2(values + ahead + col * source.itemsize)
            vstore(target + col, vload_as(values, col, dtype))
            col += LANES
            if col == end:
                target += panels.stride - panels.width
                end += panels.width
        if col < source.cols:
            vstore(target + col, vload_part_as(values, col, source.cols - col, dtype))


cdef inline void _pack_squares(Matrix source, Panels panels, int dtype) noexcept nogil:
    cdef vec square[LANES]
    cdef int64_t group, step, row, col
    cdef float* target
    cdef int i
    for group in range(ceil_div(source.cols, LANES)):
        col = group * LANES
        target = _column(panels, col)
        for step in range(ceil_div(source.rows, LANES)):
            row = step * LANES
            if source.row_stride == 1 and row + LANES <= source.rows and col + LANES <= source.cols:
                for i in range(LANES):
                    square[i] = vload_as(source.data, row + (col + i) * source.col_stride, dtype)
                vtranspose(square)
                for i in range(LANES):
                    prefetch_l2(source.data + (row + (col + LANES + i) * source.col_stride) * source.itemsize)
                    vstore(target + (row + i) * panels.width, square[i])
            else:
                _load_square(source, row, col, square, source.dtype)
                for i in range(min(source.rows - row, <int64_t>LANES)):
                    vstore(target + (row + i) * panels.width, square[i])


cdef inline void _pack_elements(Matrix source, Panels panels, int dtype) noexcept nogil:
    cdef int64_t row, col
    cdef float* target
    for row in range(source.rows):
        target = panels.data + row * panels.width
        vstore(target, vzero())
        for col in range(source.cols):
            target[col] = load_as(source.data, row * source.row_stride + col * source.col_stride, dtype)


cdef inline void _pack(Matrix source, Panels panels, int dtype) noexcept nogil:
    if source.col_stride == 1:
        _pack_rows(source, panels, dtype)
    elif 0 < source.cols <= LANES and source.cols * min(source.rows, <int64_t>LANES) <= LANES * LANES // 4:
        _pack_elements(source, panels, dtype)  # a square would be mostly empty
    else:
        _pack_squares(source, panels, dtype)


cdef inline void pack(const Matrix* source, Panels panels) noexcept nogil:
    if source.dtype == FLOAT32:
        _pack(source[0], panels, FLOAT32)
    else:
        _pack(source[0], panels, source.dtype)


cdef inline void _pair_rows(Matrix source, Panels panels, int dtype) noexcept nogil:
    cdef int64_t pair, col, end, at, ahead = 2 * ROWS_AHEAD * source.row_stride
    cdef vec first, second
    cdef float* target
    for pair in range(ceil_div(source.rows, 2)):
        target = panels.data + pair * panels.width
        col, end = 0, panels.width
        while col < source.cols:
            at = 2 * pair * source.row_stride + col
            prefetch_l2(source.data + (at + ahead) * source.itemsize)
            prefetch_l2(source.data + (at + ahead + source.row_stride) * source.itemsize)
            first, second = vload_up_to(source.data, at, source.cols - col, dtype), vzero()
            if 2 * pair + 1 < source.rows:
                second = vload_up_to(source.data, at + source.row_stride, source.cols - col, dtype)
            vstore(target + col, vpair_bfloat16(first, second, dtype == BFLOAT16))
            col += LANES
            if col == end:
                target += panels.stride - panels.width
                end += panels.width


cdef inline void _turn_words(Matrix source, int64_t row, int64_t col, float* target, int64_t width) noexcept nogil:
    """2 * LANES rows of bfloat16 columns, whose pairs are words already and only have to be transposed."""
    cdef vec square[LANES]
    cdef const char* column = source.data + 2 * (row + col * source.col_stride)
    cdef int i
    for i in range(LANES):
        square[i] = vload(<const float*>column) if col + i < source.cols else vzero()
        prefetch_l2(column + 2 * LANES * source.col_stride)
        column += 2 * source.col_stride
    vtranspose(square)
    for i in range(LANES):
        vstore(target + i * width, square[i])


cdef inline void _pair_squares(Matrix source, Panels panels) noexcept nogil:
    cdef vec square[LANES]
    cdef int64_t group, row
    cdef float* target
    cdef int i
    for group in range(ceil_div(source.cols, LANES)):
        row, target = 0, _column(panels, group * LANES)
        while source.dtype == BFLOAT16 and source.row_stride == 1 and row + 2 * LANES <= source.rows:
            _turn_words(source, row, group * LANES, target + row // 2 * panels.width, panels.width)
            row += 2 * LANES
        while row < source.rows:
            _load_square(source, row, group * LANES, square, source.dtype)
            for i in range(ceil_div(min(source.rows - row, <int64_t>LANES), 2)):
                vstore(target + (row // 2 + i) * panels.width, vpair_bfloat16(square[2 * i], square[2 * i + 1], False))
            row += LANES


cdef inline void pack_pairs(const Matrix* source, Panels panels) noexcept nogil:
    if source.col_stride == 1 and source.dtype == BFLOAT16:
        _pair_rows(source[0], panels, BFLOAT16)
    elif source.col_stride == 1:
        _pair_rows(source[0], panels, source.dtype)
    else:
        _pair_squares(source[0], panels)


cdef inline void _narrow_rows(Matrix source, float* words, int64_t stride, int dtype) noexcept nogil:
    cdef int64_t row, col
    cdef const char* values
    for row in range(source.rows):
        col, values = 0, source.data + row * source.row_stride * source.itemsize
        while dtype == BFLOAT16 and col + 2 * LANES <= source.cols:
            vstore(words + row * stride + col // 2, vload(<const float*>(values + 2 * col)))
            col += 2 * LANES
        while col < source.cols:
            vstore_as(words + row * stride, col, vload_up_to(values, col, source.cols - col, dtype), BFLOAT16)
            col += LANES


cdef inline void narrow_rows(const Matrix* source, float* words, int64_t stride) noexcept nogil:
    if source.dtype == FLOAT32:
        _narrow_rows(source[0], words, stride, FLOAT32)
    elif source.dtype == BFLOAT16:
        _narrow_rows(source[0], words, stride, BFLOAT16)
    else:
        _narrow_rows(source[0], words, stride, source.dtype)


cdef inline vec _codes(vec values, vec scale, float lowest, float highest) noexcept nogil:
    """A division, for the reciprocal of a tiny scale would overflow. A scale of zero gives `lowest`."""
    return vround(vmin(vmax(vdiv(values, scale), vsplat(lowest)), vsplat(highest)))


cdef inline void quantize_panel(const Matrix* source, Panels panels, float* col_scale, float* col_sum) noexcept nogil:
    cdef vec square[LANES]
    cdef vec largest, poison, scale, total, words, codes
    cdef int64_t group, step, col, steps = ceil_div(source.rows, LANES)
    cdef int i, byte
    for group in range(ceil_div(source.cols, LANES)):
        col = group * LANES
        largest = poison = total = vzero()
        for step in range(steps):
            _load_square(source[0], step * LANES, col, square, source.dtype)
            for i in range(LANES):
                largest = vmax(largest, vabs(square[i]))
                poison = vfma(square[i], vzero(), poison)  # NaN once any value is not finite
        scale = vadd(vdiv(largest, vsplat(127)), poison)
        for step in range(steps):
            _load_square(source[0], step * LANES, col, square, source.dtype)
            for i in range(ceil_div(min(source.rows - step * LANES, <int64_t>LANES), 4)):
                words = vzero()
                for byte in range(4):
                    codes = vselect(vless(vzero(), scale), _codes(square[4 * i + byte], scale, -127, 127), vzero())
                    words = vinsert_byte(words, codes, byte)
                    total = vadd(total, codes)
                vstore(panels.data + (step * LANES // 4 + i) * panels.width + col, words)
        vstore(col_scale + col, scale)
        vstore(col_sum + col, total)


cdef inline void _quantize_row(const char* row, int64_t cols, int dtype, float* words, float* scale,
                               float* offset) noexcept nogil:
    cdef vec low = vsplat(INFINITY), high = vsplat(-INFINITY), poison = vzero(), values, first, inverse
    cdef int64_t vector, whole = cols // LANES, rest = cols % LANES
    for vector in range(whole):
        values = vload_as(row, vector * LANES, dtype)
        low, high, poison = vmin(low, values), vmax(high, values), vadd(poison, vsub(values, values))
    if rest:
        first = vsplat(load_as(row, 0, dtype))
        values = vselect(first_lanes(rest), vload_part_as(row, whole * LANES, rest, dtype), first)
        low, high, poison = vmin(low, values), vmax(high, values), vadd(poison, vsub(values, values))
    cdef float lowest = -vlargest(vneg(low)), step = (<double>vlargest(high) - lowest) * (1.0 / 255)
    # Below the normal range the reciprocal overflows, and the row is as good as constant: its codes are all 0.
    cdef bint varies = step > 1.2e-38
    scale[0], offset[0] = (step if varies else lowest) + vsum(poison), lowest / step if varies else 1
    # In halves, since the distance to the lowest value may be past float32's range.
    inverse, low = vsplat(2 / step if varies else 0), vsplat(-lowest / 2)
    for vector in range(ceil_div(cols, LANES)):
        values = vmul(vfma(vload_up_to(row, vector * LANES, cols - vector * LANES, dtype), vsplat(0.5), low), inverse)
        vstore_codes(words, vector * LANES, vround(vmin(vmax(values, vzero()), vsplat(255))))


cdef inline void quantize_rows(const Matrix* source, float* words, int64_t stride, float* scale,
                               float* offset) noexcept nogil:
    cdef int64_t row
    cdef const char* values
    for row in range(source.rows):
        values = source.data + row * source.row_stride * source.itemsize
        if source.dtype == FLOAT32:
            _quantize_row(values, source.cols, FLOAT32, words + row * stride, scale + row, offset + row)
        else:
            _quantize_row(values, source.cols, source.dtype, words + row * stride, scale + row, offset + row)
