"""Register tiles. One tile serves every shape and number format: its callers pass those as constants."""

from libc.stdint cimport int32_t, int64_t

from hotrow.cpu.kernels.gemm_narrow cimport write_narrow_outer_product
from hotrow.cpu.kernels.gemm_types cimport BFLOAT16_WORDS, FLOAT_WORDS, INT8_WORDS, Tiles
from hotrow.cpu.kernels.simd cimport (
    LANES, prefetch_l1, prefetch_l2, vadd, vec, vfma, vload, vload_part, vmax, vmul, vsplat, vstore, vstore_end,
    vstore_part, vstore_part_as, vzero,
)
from hotrow.cpu.kernels.simd_dot cimport (
    NATIVE_DOT, vbfloat16_half, vdot_bfloat16, vdot_int8, vfrom_int32, vint8_half, vsplat_word,
)
from hotrow.cpu.runtime.dtypes cimport BFLOAT16


cdef extern from *:
    """
    /* Three quarters of the registers hold sums; the rest hold a row of B and an element of A. */
    enum { TILE_ROWS = 6, TILE_VECTORS = REGISTERS / 8, TILE_COLS = TILE_VECTORS * LANES };
    """
    enum:
        TILE_ROWS
        TILE_VECTORS
        TILE_COLS

cdef enum:
    SHALLOW_DEPTH = 4
    BUSY_SUMS = 8  # as many as keep the FMA pipes from waiting
    MOST_LISTED_STEPS = 4096
    LISTED_AHEAD = 12
    LISTED_WORDS = -1  # FLOAT_WORDS, at the listed steps only


cdef inline vec _load_columns(const float* p, bint partial, int count) noexcept nogil:
    return vload_part(p, count) if partial else vload(p)


cdef inline void _tile(Tiles* tiles, int64_t row, int64_t col, int rows, int vectors, int format) noexcept nogil:
    cdef vec sums[TILE_ROWS][BUSY_SUMS]
    cdef vec b_row[BUSY_SUMS]
    cdef vec element, total
    cdef int64_t a_row_stride = tiles.a_row_stride, a_step = tiles.a_step, b_step = tiles.b_step
    cdef int64_t c_stride = tiles.c_stride, panel_stride = tiles.panel_stride
    cdef const float* a = tiles.a + row * a_row_stride
    cdef const float* b = tiles.b + col // TILE_COLS * panel_stride
    cdef const float* first_a = a
    cdef const float* first_b = b
    cdef float* c = tiles.c + row * c_stride + col
    cdef int halves = 1 if format <= FLOAT_WORDS or NATIVE_DOT else 2
    cdef int last = min(tiles.cols - col - (vectors - 1) * LANES, <int64_t>LANES)
    cdef const char* ahead = tiles.ahead
    cdef int64_t ahead_step = 64 if ahead < tiles.ahead_end else 0
    cdef int64_t step
    cdef int i, v, half
    tiles.ahead += ahead_step * tiles.depth
    if not ahead_step:
        ahead = <const char*>b

    for i in range(rows):
        for v in range(vectors):
            sums[i][v] = vzero()
    # Stores need no help, as nothing waits for them.
    if tiles.accumulate:
        for i in range(rows):
            for v in range(vectors):
                prefetch_l1(c + i * c_stride + v * LANES)
    for step in range(tiles.depth):
        if format == LISTED_WORDS:
            a, b = first_a + tiles.listed_steps[step] * a_step, first_b + tiles.listed_steps[step] * b_step
            if LANES < 16:  # a panel's row is one CPU cache line, so the gaps hide the stream from the hardware
                for v in range(vectors // TILE_VECTORS):
                    prefetch_l1(first_b + tiles.listed_steps[step + LISTED_AHEAD] * b_step + v * panel_stride)
        else:
            prefetch_l2(ahead)
            ahead += ahead_step
        for half in range(halves):
            for v in range(vectors):
                b_row[v] = vload(b + v // TILE_VECTORS * panel_stride + v % TILE_VECTORS * LANES)
                if halves == 2:
                    b_row[v] = vint8_half(b_row[v], half) if format == INT8_WORDS else vbfloat16_half(b_row[v], half)
            for i in range(rows):
                element = vsplat_word(a + i * a_row_stride)
                for v in range(vectors):
                    if format <= FLOAT_WORDS:
                        sums[i][v] = vfma(element, b_row[v], sums[i][v])
                    elif format == BFLOAT16_WORDS:
                        sums[i][v] = vdot_bfloat16(element, b_row[v], sums[i][v])
                    else:
                        sums[i][v] = vdot_int8(element, b_row[v], sums[i][v])
            a += a_step
        b += b_step

    if format == INT8_WORDS:
        for i in range(rows):
            for v in range(vectors):
                sums[i][v] = vfrom_int32(sums[i][v])
    if tiles.accumulate:
        for i in range(rows):
            for v in range(vectors):
                sums[i][v] = vadd(sums[i][v], _load_columns(c + i * c_stride + v * LANES, v == vectors - 1, last))
    if format == INT8_WORDS and tiles.scales.row_scale != NULL:
        for v in range(vectors):
            for i in range(rows):
                element = vsplat(tiles.scales.row_offset[row + i])
                total = vfma(element, vload(tiles.scales.col_sum + col + v * LANES), sums[i][v])
                element = vmul(vsplat(tiles.scales.row_scale[row + i]), vload(tiles.scales.col_scale + col + v * LANES))
                sums[i][v] = vmul(total, element)
    if tiles.bias != NULL:
        for v in range(vectors):
            element = _load_columns(tiles.bias + col + v * LANES, v == vectors - 1, last)
            for i in range(rows):
                sums[i][v] = vadd(sums[i][v], element)
    if tiles.relu:
        for i in range(rows):
            for v in range(vectors):
                sums[i][v] = vmax(vzero(), sums[i][v])
    if format == BFLOAT16_WORDS and tiles.narrow_c != NULL:
        for i in range(rows):
            for v in range(vectors):
                vstore_part_as(tiles.narrow_c, (row + i) * tiles.narrow_stride + col + v * LANES, sums[i][v],
                               last if v == vectors - 1 else LANES, BFLOAT16)
        return
    for i in range(rows):
        for v in range(vectors - 1):
            vstore(c + i * c_stride + v * LANES, sums[i][v])
        if last == LANES:
            vstore(c + i * c_stride + (vectors - 1) * LANES, sums[i][vectors - 1])
        elif vectors == 1:
            vstore_end(c + i * c_stride, sums[i][0], last)
        else:
            vstore_part(c + i * c_stride + (vectors - 1) * LANES, sums[i][vectors - 1], last)


cdef inline void _row_of_tiles(Tiles* tiles, int64_t row, int64_t col, int rows, int format) noexcept nogil:
    """From `col` to the end."""
    cdef int64_t cols = tiles.cols - col
    cdef int wide = <int>BUSY_SUMS // rows
    while LANES < 16 and rows <= 2 and cols >= wide * LANES:  # wider vectors already read B as fast as it comes
        _tile(tiles, row, col, rows, wide, format)
        col += wide * LANES
        cols -= wide * LANES
    while cols > TILE_COLS - LANES:
        _tile(tiles, row, col, rows, TILE_VECTORS, format)
        col += TILE_COLS
        cols -= TILE_COLS
    if cols <= 0:
        return
    if cols <= LANES:
        _tile(tiles, row, col, rows, 1, format)
    elif TILE_VECTORS > 2 and cols <= 2 * LANES:
        _tile(tiles, row, col, rows, 2, format)
    elif TILE_VECTORS > 3:
        _tile(tiles, row, col, rows, 3, format)


cdef inline void _row_of_height(Tiles* tiles, int64_t row, int64_t col, int rows, int format) noexcept nogil:
    if rows == 6:
        _row_of_tiles(tiles, row, col, 6, format)
    elif rows == 5:
        _row_of_tiles(tiles, row, col, 5, format)
    elif rows == 4:
        _row_of_tiles(tiles, row, col, 4, format)
    elif rows == 3:
        _row_of_tiles(tiles, row, col, 3, format)
    elif rows == 2:
        _row_of_tiles(tiles, row, col, 2, format)
    else:
        _row_of_tiles(tiles, row, col, 1, format)


cdef inline void _float_row(Tiles* tiles, int64_t row, int64_t col, int rows) noexcept nogil:
    _row_of_height(tiles, row, col, rows, FLOAT_WORDS)


cdef inline void _bfloat16_row(Tiles* tiles, int64_t row, int64_t col, int rows) noexcept nogil:
    _row_of_height(tiles, row, col, rows, BFLOAT16_WORDS)


cdef inline void _int8_row(Tiles* tiles, int64_t row, int64_t col, int rows) noexcept nogil:
    _row_of_height(tiles, row, col, rows, INT8_WORDS)


cdef inline void _shallow_rows(Tiles tiles, int64_t panels, int depth) noexcept nogil:
    cdef vec elements[SHALLOW_DEPTH]
    cdef vec total
    cdef int64_t row, panel
    cdef const float* b
    cdef int k, v
    for row in range(tiles.rows):
        for k in range(depth):
            elements[k] = vsplat(tiles.a[row * tiles.a_row_stride + k * tiles.a_step])
        for panel in range(panels):
            b = tiles.b + panel * tiles.panel_stride
            for v in range(TILE_VECTORS):
                total = vzero()
                for k in range(depth):
                    total = vfma(elements[k], vload(b + k * tiles.b_step + v * LANES), total)
                vstore(tiles.c + row * tiles.c_stride + panel * TILE_COLS + v * LANES, total)


cdef inline bint _is_shallow(const Tiles* tiles) noexcept nogil:
    cdef bint only_stores = not (tiles.accumulate or tiles.bias != NULL or tiles.relu)
    return 0 < tiles.depth <= SHALLOW_DEPTH and tiles.format == FLOAT_WORDS and only_stores


cdef inline int64_t _multiply_if_shallow(const Tiles* tiles) noexcept nogil:
    """Returns how many panels it did. A product only a few steps deep is all stores, which are fastest along whole
    rows. The bits are those of the tiles."""
    cdef int64_t panels = tiles.cols // TILE_COLS
    if not panels or not _is_shallow(tiles):
        return 0
    if tiles.depth == 1:
        _shallow_rows(tiles[0], panels, 1)
    elif tiles.depth == 2:
        _shallow_rows(tiles[0], panels, 2)
    elif tiles.depth == 3:
        _shallow_rows(tiles[0], panels, 3)
    else:
        _shallow_rows(tiles[0], panels, SHALLOW_DEPTH)
    return panels


cdef inline void _multiply_skipping_zeros(Tiles tiles) noexcept nogil:
    cdef int32_t steps[MOST_LISTED_STEPS + LISTED_AHEAD]
    cdef int64_t k, count = 0
    for k in range(tiles.depth):
        steps[count] = k
        count += (<const int32_t*>tiles.a)[k * tiles.a_step] != 0
    for k in range(LISTED_AHEAD):
        steps[count + k] = 0
    tiles.listed_steps, tiles.depth = steps, count
    _row_of_tiles(&tiles, 0, 0, 1, LISTED_WORDS)


cdef inline void multiply(Tiles* tiles) noexcept nogil:
    if tiles.skips_zeros and tiles.rows == 1 and tiles.format == FLOAT_WORDS and tiles.depth <= MOST_LISTED_STEPS:
        _multiply_skipping_zeros(tiles[0])
        return
    if tiles.depth == tiles.a_row_stride == 1 and tiles.cols == tiles.c_stride < LANES <= tiles.rows:
        if _is_shallow(tiles):
            write_narrow_outer_product(tiles[0])
            return
    # Called through a pointer: inlined into this loop too, the tiles run out of address registers.
    cdef void (*tile)(Tiles*, int64_t, int64_t, int) noexcept nogil
    tile = _float_row
    if tiles.format == BFLOAT16_WORDS:
        tile = _bfloat16_row
    elif tiles.format == INT8_WORDS:
        tile = _int8_row
    cdef int64_t row = 0, left, rows, first_panel = _multiply_if_shallow(tiles)
    while row < tiles.rows:
        # Fewer than four rows leave the FMA pipes waiting, so the last rows are shared evenly: 7 is 4 + 3, not 6 + 1.
        left = tiles.rows - row
        rows = TILE_ROWS if left > 3 * TILE_ROWS else (left + 2) // 3 if left > 2 * TILE_ROWS else (
            (left + 1) // 2 if left > TILE_ROWS else left
        )
        tile(tiles, row, first_panel * TILE_COLS, rows)
        row += rows
