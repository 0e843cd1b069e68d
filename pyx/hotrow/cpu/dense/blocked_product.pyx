"""One thread's portion of a matrix product: the cache-blocked loops around the register tiles.

A block of B is packed into panels that stay in L2, while A streams past it in strips. An operand that is already in the
order that the tiles read is used where it lies. Packing reads any strides, so a transposed operand costs no more.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs
from libc.string cimport memset

from hotrow.cpu.dense.blocking cimport CacheBlocks, Range, cache_blocks
from hotrow.cpu.kernels.activation cimport RELU, ActivationKernels
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport (
    BFLOAT16_WORDS, FLOAT_WORDS, INT8_WORDS, Panels, Scales, Tiles, block_of, float_matrix, transposed, word_depth,
)
cimport hotrow.cpu.runtime.machine as machine
from hotrow.cpu.runtime.dtypes cimport BFLOAT16, FLOAT32
from hotrow.cpu.runtime.rounding cimport ceil_div, round_up, safe_div
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    STRIP_ROWS = 48  # whole tiles, whole vectors and whole CPU cache lines
    SPAN_COLS = 1024  # that share one packing of A
    MOST_DOT_ROWS = 8
    MOST_DOT_VECTORS = 512  # that one float32 lane adds up; its rounding errors grow with their number
    LONG_DOTS_SIDE = 32  # of a square of results; no less than the lanes, so that narrow rows of B stay whole
    MOST_FLIPPED_ROWS = 112  # from here on, packing B costs less than the lanes that flipping leaves empty
    FLIPPED_SIDE = 384
    MOST_ROWS_FOR_STREAMED_B = 13
    STREAMED_DEPTH = 32  # rows of an unpacked B that the hardware can prefetch side by side

cdef struct Scratch:
    float* a
    float* b
    float* sums

cdef const GemmKernels* kernels = <const GemmKernels*>machine.load_kernels("gemm")
cdef const ActivationKernels* activations = <const ActivationKernels*>machine.load_kernels("activation")


cdef inline bint _pairs_a(const Product* product) noexcept nogil:
    return product.format == BFLOAT16_WORDS and kernels.native_dot


cdef bint _tiles_can_read_a(const Product* product) noexcept nogil:
    cdef const Matrix* a = &product.a
    if product.format == INT8_WORDS:
        return True
    if product.format == BFLOAT16_WORDS and a.cols % 2:  # the last word would reach past the row
        return False
    if _pairs_a(product):
        return a.dtype == BFLOAT16 and a.col_stride == 1 and a.row_stride % 2 == 0
    cdef int64_t step = llabs(a.col_stride)
    return a.dtype == FLOAT32 and (step <= STRIP_ROWS or 4 * a.cols * step <= machine.l1_bytes)


cdef Product _tiled_product(Matrix a, Matrix b, Matrix out, int format) noexcept nogil:
    cdef Product product
    memset(&product, 0, sizeof(Product))
    product.a, product.b, product.out, product.format = a, b, out, format
    product.a_in_place = _tiles_can_read_a(&product)
    product.blocks = cache_blocks(a.rows, b.cols, a.cols, format, a.col_stride != 1 and not product.a_in_place)
    return product


cdef Product _unflipped_product(Matrix a, Matrix b, Matrix out) noexcept nogil:
    cdef bint native = kernels.native_dot and a.dtype == BFLOAT16 and b.dtype == BFLOAT16
    cdef Product product = _tiled_product(a, b, out, BFLOAT16_WORDS if native else FLOAT_WORDS)
    if b.col_stride != 1 or b.cols < kernels.lanes:
        return product
    if 0 <= b.row_stride <= kernels.tile_cols or 4 * b.rows * llabs(b.row_stride) <= machine.l1_bytes // 2:
        product.b_in_place = b.dtype == FLOAT32
    elif a.rows <= MOST_ROWS_FOR_STREAMED_B:
        # Fetching B is most of the work, so it is read along its rows, a few at a time.
        product.b_in_place = b.dtype == FLOAT32
        product.blocks.depth = STREAMED_DEPTH
        product.blocks.cols = min(round_up(b.cols, kernels.tile_cols), <int64_t>SPAN_COLS)
    return product


cdef bint suits_dots(int64_t thin, int64_t k) noexcept nogil:
    return thin <= MOST_DOT_ROWS and k >= (1 if thin == 1 else kernels.lanes * thin)


cdef Product new_product(Matrix a, Matrix b, Matrix out) noexcept nogil:
    cdef Product product = _unflipped_product(a, b, out)
    cdef int64_t m = a.rows, n = b.cols, k = a.cols, thin = min(m, n)
    cdef bint b_runs_along_k = b.row_stride == 1 and (b.col_stride != 1 or n == 1)
    cdef bint sums_narrow_rows = m == 1 and b.col_stride == 1 and 1 < n == b.row_stride < kernels.lanes <= k // 4
    if a.col_stride == 1 and (sums_narrow_rows or (b_runs_along_k and suits_dots(thin, k))):
        product.by_rows = True
    elif k >= 4 * kernels.lanes:
        product.flipped = (
            (b_runs_along_k and m <= MOST_FLIPPED_ROWS and n >= 2 * m)
            or (a.row_stride == 1 and a.col_stride != 1 and n <= kernels.lanes and m >= 2 * n)
        )
    return product


cdef Product packed_product(Matrix a, const float* packed, int format, Matrix out) noexcept nogil:
    cdef Product product = _tiled_product(a, float_matrix(NULL, a.cols, out.cols, 0), out, format)
    product.packed = packed
    return product


cdef int64_t panel_width(int64_t n) noexcept nogil:
    return min(round_up(n, kernels.lanes), kernels.tile_cols)


cdef Product _flip(const Product* product) noexcept nogil:
    """The transposed product. Its `out` is one block of float32 sums, yet to be placed."""
    cdef int64_t rows = round_up(min(product.out.cols, <int64_t>FLIPPED_SIDE), kernels.lanes)
    cdef int64_t cols = round_up(min(product.out.rows, <int64_t>FLIPPED_SIDE), kernels.lanes)
    return _unflipped_product(transposed(product.b), transposed(product.a), float_matrix(NULL, rows, cols, cols))


cdef inline int64_t _span(const Product* product) noexcept nogil:
    cdef int64_t cols = product.blocks.cols
    return cols * min(safe_div(SPAN_COLS, cols), ceil_div(product.b.cols, cols))


cdef inline int64_t _strip_words(const Product* product) noexcept nogil:
    return STRIP_ROWS * product.blocks.depth // (2 if _pairs_a(product) else 1)


cdef int64_t _lay_out(const Product* product, char* memory, Scratch* scratch) noexcept nogil:
    cdef CacheBlocks blocks = product.blocks
    cdef int64_t words = blocks.depth // word_depth(product.format)
    cdef int64_t a_size = 0 if product.a_in_place else ceil_div(blocks.rows, STRIP_ROWS) * _strip_words(product)
    cdef int64_t b_size = 0 if product.packed else words * (kernels.tile_cols if product.b_in_place else blocks.cols)
    scratch.a = <float*>memory
    scratch.b = scratch.a + a_size
    scratch.sums = scratch.b + b_size
    return 4 * (a_size + b_size + (0 if product.out.dtype == FLOAT32 else blocks.rows * _span(product)))


cdef int64_t scratch_bytes(const Product* product) noexcept nogil:
    cdef Scratch unused
    cdef Product flip
    if product.flipped:
        flip = _flip(product)
        return 8 * flip.out.rows * flip.out.cols + scratch_bytes(&flip)
    return round_up(_lay_out(product, NULL, &unused), 64)


cdef int64_t most_scratch_bytes() noexcept nogil:
    cdef CacheBlocks most = cache_blocks(1 << 30, 1 << 30, 1 << 30, BFLOAT16_WORDS, False)
    cdef int64_t words = round_up(most.rows, STRIP_ROWS) * (most.depth + SPAN_COLS) + kernels.tile_cols * most.depth
    return 4 * (words + 2 * FLIPPED_SIDE * FLIPPED_SIDE) + machine.l2_bytes


cdef inline bint _packs_a_by_rows(const Product* product) noexcept nogil:
    return product.a.col_stride == 1


cdef void _pack_a(const Product* product, Range rows, Range depth, float* target) noexcept nogil:
    cdef Matrix block = block_of(&product.a, rows.start, rows.stop - rows.start, depth.start, depth.stop - depth.start)
    cdef Panels panels = Panels(target, STRIP_ROWS, _strip_words(product))
    if _packs_a_by_rows(product):
        panels.width = panels.stride // STRIP_ROWS
        if _pairs_a(product):
            kernels.narrow_rows(&block, target, panels.width)
        else:
            kernels.pack(&block, panels)
    else:
        block = transposed(block)
        if _pairs_a(product):
            kernels.pack_pairs(&block, panels)
        else:
            kernels.pack(&block, panels)


cdef void _point_at_a(const Product* product, int64_t row, int64_t k, const float* packed, Tiles* tiles) noexcept nogil:
    cdef const Matrix* a = &product.a
    if product.format == INT8_WORDS:
        tiles.a = <float*>a.data + row * a.row_stride + k // (4 if kernels.native_dot else 2)
        tiles.a_row_stride, tiles.a_step = a.row_stride, 1
    elif product.a_in_place:
        tiles.a = <float*>block_of(a, row, 0, k, 0).data
        tiles.a_row_stride, tiles.a_step = a.row_stride * a.itemsize // 4, a.col_stride
    elif _packs_a_by_rows(product):
        tiles.a, tiles.a_row_stride, tiles.a_step = packed, _strip_words(product) // STRIP_ROWS, 1
    else:
        tiles.a, tiles.a_row_stride, tiles.a_step = packed, 1, STRIP_ROWS


cdef void _point_at_b(const Product* product, Range cols, Range depth, float* scratch, Tiles* tiles) noexcept nogil:
    cdef int64_t per_word = word_depth(product.format)
    cdef Matrix block = block_of(&product.b, depth.start, depth.stop - depth.start, cols.start, cols.stop - cols.start)
    tiles.cols, tiles.depth = block.cols, ceil_div(block.rows, per_word)
    tiles.ahead = tiles.ahead_end = NULL
    if product.packed:
        tiles.b_step = panel_width(product.b.cols)
        tiles.panel_stride = ceil_div(product.b.rows, per_word) * tiles.b_step
        tiles.b = (product.packed + cols.start // kernels.tile_cols * tiles.panel_stride
                   + depth.start // per_word * tiles.b_step)
        tiles.ahead = <const char*>(tiles.b + (ceil_div(block.cols, kernels.tile_cols) - 1) * tiles.panel_stride
                                    + tiles.depth * tiles.b_step)
        tiles.ahead_end = tiles.ahead + 4 * tiles.depth * block.cols
    elif product.b_in_place and block.cols % kernels.lanes == 0:
        tiles.b, tiles.b_step, tiles.panel_stride = <float*>block.data, block.row_stride, kernels.tile_cols
    else:
        tiles.b, tiles.b_step = scratch, panel_width(block.cols)
        tiles.panel_stride = tiles.depth * tiles.b_step
        if product.format == BFLOAT16_WORDS:
            kernels.pack_pairs(&block, Panels(scratch, tiles.b_step, tiles.panel_stride))
        else:
            kernels.pack(&block, Panels(scratch, tiles.b_step, tiles.panel_stride))


cdef void finish(const Product* product, Range rows, Range cols, const float* sums, int64_t stride) noexcept nogil:
    cdef Matrix out = block_of(&product.out, rows.start, rows.stop - rows.start, cols.start, cols.stop - cols.start)
    cdef char* before = product.before_activation + (out.data - product.out.data) if product.before_activation else NULL
    cdef const float* bias = product.bias + cols.start if product.bias else NULL
    activations.finish(sums, stride, bias, product.activation, &out, before)


cdef inline bint _advance(Range* block, int64_t size, Range whole) noexcept nogil:
    """Moves on to the next block of `whole`, if there is one. Start from an empty block at its start."""
    block[0] = Range(block.stop, min(block.stop + size, whole.stop))
    return block.start < whole.stop


cdef inline Range _before(Range whole) noexcept nogil:
    return Range(whole.start, whole.start)


cdef void _compute_block(const Product* product, Range rows, Range cols, Range depth, bint first, bint last,
                         bint pack_a, Scratch scratch, int64_t stride) noexcept nogil:
    """One block of B against every strip of A. `scratch.sums` points at the sum of (rows.start, cols.start)."""
    cdef bint sums_in_out = product.out.dtype == FLOAT32
    # Bias and ReLU fit in the tile's registers. Anything more follows each strip, while that is still in cache.
    cdef bint narrows = product.format == BFLOAT16_WORDS and product.out.dtype == BFLOAT16
    cdef bint tile_finishes = (sums_in_out or narrows) and product.activation <= RELU and not product.before_activation
    cdef Tiles tiles
    memset(&tiles, 0, sizeof(Tiles))
    tiles.format, tiles.c_stride, tiles.accumulate = product.format, stride, not first
    tiles.skips_zeros = product.skips_zeros
    _point_at_b(product, cols, depth, scratch.b, &tiles)
    if last and tile_finishes:
        tiles.bias = product.bias + cols.start if product.bias else NULL
        tiles.relu = product.activation == RELU
    cdef Range strip = _before(rows)
    while _advance(&strip, rows.stop - rows.start if tile_finishes and product.a_in_place else STRIP_ROWS, rows):
        if pack_a:
            _pack_a(product, strip, depth, scratch.a)
        _point_at_a(product, strip.start, depth.start, scratch.a, &tiles)
        if not pack_a and not product.a_in_place and not product.packed:
            tiles.ahead = <char*>(scratch.a + _strip_words(product))
            tiles.ahead_end = tiles.ahead + 4 * _strip_words(product)
        tiles.rows = strip.stop - strip.start
        tiles.c = scratch.sums + (0 if first and last and not sums_in_out else (strip.start - rows.start) * stride)
        if last and tile_finishes and narrows:
            tiles.narrow_c = block_of(&product.out, strip.start, 0, cols.start, 0).data
            tiles.narrow_stride = product.out.row_stride
        if last and product.format == INT8_WORDS:
            tiles.scales = Scales(product.scales.row_scale + strip.start, product.scales.row_offset + strip.start,
                                  product.scales.col_scale + cols.start, product.scales.col_sum + cols.start)
        kernels.multiply(&tiles)
        if last and not tile_finishes:
            finish(product, strip, cols, tiles.c, stride)
        if not pack_a:
            scratch.a += _strip_words(product)


cdef void _sum_long_dots(Matrix a, Matrix b, float* c, int64_t c_stride) noexcept nogil:
    """Sums K in blocks, which depend only on its length, and adds those up in float64."""
    cdef float sums[LONG_DOTS_SIDE * LONG_DOTS_SIDE]
    cdef double totals[LONG_DOTS_SIDE * LONG_DOTS_SIDE]
    cdef Range depth = Range(0, a.cols), steps = _before(depth)
    cdef Matrix a_block, b_block
    cdef int64_t i, j
    memset(totals, 0, a.rows * b.rows * sizeof(double))
    while _advance(&steps, MOST_DOT_VECTORS * kernels.lanes, depth):
        a_block = block_of(&a, 0, a.rows, steps.start, steps.stop - steps.start)
        b_block = block_of(&b, 0, b.rows, steps.start, steps.stop - steps.start)
        kernels.multiply_rows(&a_block, &b_block, sums, b.rows)
        for i in range(a.rows * b.rows):
            totals[i] += sums[i]
    for i in range(a.rows):
        for j in range(b.rows):
            c[i * c_stride + j] = <float>totals[i * b.rows + j]


cdef void _multiply_long_rows(const Matrix* a, const Matrix* b, float* c, int64_t c_stride) noexcept nogil:
    """`kernels.multiply_rows` for sums so long that they would drift."""
    cdef Range rows = Range(0, 0), cols
    while _advance(&rows, LONG_DOTS_SIDE, Range(0, a.rows)):
        cols = Range(0, 0)
        while _advance(&cols, LONG_DOTS_SIDE, Range(0, b.rows)):
            _sum_long_dots(block_of(a, rows.start, rows.stop - rows.start, 0, a.cols),
                           block_of(b, cols.start, cols.stop - cols.start, 0, b.cols),
                           c + rows.start * c_stride + cols.start, c_stride)


cdef void _compute_span(const Product* product, Range rows, Range span, Range depth, Scratch scratch) noexcept nogil:
    cdef int64_t stride = _span(product) if product.out.cols >= kernels.lanes else product.out.cols, ragged
    cdef float* sums = scratch.sums
    if product.out.dtype == FLOAT32:
        stride = product.out.row_stride
        sums = <float*>product.out.data + rows.start * stride + span.start
    cdef Matrix a, b
    if product.by_rows:
        a = block_of(&product.a, rows.start, rows.stop - rows.start, depth.start, depth.stop - depth.start)
        b = transposed(block_of(&product.b, depth.start, a.cols, span.start, span.stop - span.start))
        if a.cols <= MOST_DOT_VECTORS * kernels.lanes:
            kernels.multiply_rows(&a, &b, sums, stride)
        else:
            _multiply_long_rows(&a, &b, sums, stride)
        finish(product, rows, span, sums, stride)
        return

    # Rows of A that are used once are packed strip by strip, which keeps them in cache.
    cdef bint used_once = span.stop - span.start <= product.blocks.cols
    cdef bint by_strip = used_once and not product.a_in_place and _packs_a_by_rows(product)
    cdef Range steps = _before(depth), cols
    while True:  # at least once, for an empty sum still gets its bias
        _advance(&steps, product.blocks.depth, depth)
        if not product.a_in_place and not by_strip:
            _pack_a(product, rows, steps, scratch.a)
        cols = _before(span)
        while _advance(&cols, product.blocks.cols, span):
            ragged = cols.stop % kernels.tile_cols
            if product.b_in_place and ragged % kernels.lanes and cols.stop - ragged > cols.start:
                cols.stop -= ragged  # tiles read whole vectors, so the last panel is packed, as a block of its own
            scratch.sums = sums + cols.start - span.start
            _compute_block(product, rows, cols, steps, steps.start == depth.start, steps.stop == depth.stop, by_strip,
                           scratch, stride)
        if steps.stop == depth.stop:
            return


cdef void _compute_flipped(const Product* product, Range rows, Range cols, Range depth, char* memory) noexcept nogil:
    cdef Product flip = _flip(product)
    cdef Matrix a = flip.a, b = flip.b, sums = flip.out
    cdef float* turned = <float*>memory + sums.rows * sums.cols
    cdef char* scratch = <char*>(turned + sums.rows * sums.cols)
    cdef Range block_rows = _before(rows), block_cols
    flip.out.data = memory
    while _advance(&block_rows, FLIPPED_SIDE, rows):
        flip.b = block_of(&b, 0, b.rows, block_rows.start, block_rows.stop - block_rows.start)
        block_cols = _before(cols)
        while _advance(&block_cols, FLIPPED_SIDE, cols):
            flip.a = block_of(&a, block_cols.start, block_cols.stop - block_cols.start, 0, a.cols)
            compute(&flip, Range(0, flip.a.rows), Range(0, flip.b.cols), depth, scratch)
            sums = transposed(block_of(&flip.out, 0, flip.a.rows, 0, flip.b.cols))
            kernels.pack(&sums, Panels(turned, flip.out.rows, 0))
            finish(product, block_rows, block_cols, turned, flip.out.rows)


cdef void compute(const Product* product, Range rows, Range cols, Range depth, char* memory) noexcept nogil:
    if product.flipped:
        _compute_flipped(product, rows, cols, depth, memory)
        return
    cdef Scratch scratch
    _lay_out(product, memory, &scratch)
    cdef Range block_rows = _before(rows), span
    while _advance(&block_rows, product.blocks.rows, rows):
        span = _before(cols)
        while _advance(&span, _span(product), cols):
            _compute_span(product, block_rows, span, depth, scratch)
