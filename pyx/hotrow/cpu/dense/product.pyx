"""One thread's part of a matrix product: the cache-blocked loops around the register tiles.

A block of B is packed into panels that stay in L2, while A streams past it in strips. An operand that already has the
layout that the tiles read is used where it lies. Packing reads any strides, so a transposed operand costs no more.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs
from libc.string cimport memset

from hotrow.cpu.dense.blocking cimport CacheBlocks, Range, cache_blocks
from hotrow.cpu.kernels.activation cimport RELU, ActivationKernels
from hotrow.cpu.kernels.gemm cimport (
    BFLOAT16_WORDS, FLOAT_WORDS, INT8_WORDS, GemmKernels, Panels, Scales, Tiles, block_of, transposed, word_depth,
)
from hotrow.cpu.runtime cimport machine
from hotrow.cpu.runtime.arrays cimport Matrix
from hotrow.cpu.runtime.dtypes cimport BFLOAT16, FLOAT32
from hotrow.cpu.runtime.rounding cimport ceil_div, round_up


cdef enum:
    STRIP_ROWS = 48  # whole tiles, whole vectors and whole cache lines
    MOST_DOT_ROWS = 8
    MOST_ROWS_FOR_B_IN_PLACE = 12
    STREAMED_DEPTH = 32  # rows of an unpacked B that the hardware can prefetch side by side

cdef struct Scratch:
    float* a
    float* b
    float* sums

cdef const GemmKernels* kernels = <const GemmKernels*>machine.load_kernels("gemm")
cdef const ActivationKernels* activations = <const ActivationKernels*>machine.load_kernels("activation")


cdef Product _plain_product(Matrix a, Matrix b, Matrix out) noexcept nogil:
    cdef Product product
    memset(&product, 0, sizeof(Product))
    product.a, product.b, product.out = a, b, out
    return product


cdef Product new_product(Matrix a, Matrix b, Matrix out) noexcept nogil:
    cdef Product product = _plain_product(a, b, out)
    cdef int64_t m = a.rows, n = b.cols, k = a.cols, thin = min(m, n)
    product.by_rows = (
        a.col_stride == 1 and b.row_stride == 1 and thin <= MOST_DOT_ROWS and k >= kernels.lanes * thin
        and (b.col_stride != 1 or n == 1)
    )
    if kernels.native_dot and a.dtype == BFLOAT16 and b.dtype == BFLOAT16 and m > MOST_ROWS_FOR_B_IN_PLACE:
        product.format = BFLOAT16_WORDS
    product.blocks = cache_blocks(m, n, k, product.format)
    if b.dtype == FLOAT32 and b.col_stride == 1 and n >= kernels.lanes:
        if 0 <= b.row_stride <= kernels.tile_cols or 4 * k * llabs(b.row_stride) <= machine.l1_bytes // 2:
            product.b_in_place = True
        elif m <= MOST_ROWS_FOR_B_IN_PLACE:
            product.b_in_place = True
            product.blocks.depth = STREAMED_DEPTH
            product.blocks.cols = min(round_up(n, kernels.tile_cols), 1024)
    return product


cdef Product packed_product(Matrix a, const float* packed, int format, Matrix out) noexcept nogil:
    cdef Product product = _plain_product(a, Matrix(NULL, FLOAT32, 4, a.cols, out.cols, 0, 0), out)
    product.packed, product.format = packed, format
    product.blocks = cache_blocks(a.rows, out.cols, a.cols, format)
    return product


cdef int64_t panel_width(int64_t n) noexcept nogil:
    return min(round_up(n, kernels.lanes), kernels.tile_cols)


cdef inline bint _pairs_a(const Product* product) noexcept nogil:
    return product.format == BFLOAT16_WORDS and kernels.native_dot


cdef bint _a_in_place(const Product* product) noexcept nogil:
    cdef const Matrix* a = &product.a
    if product.format == INT8_WORDS:
        return True
    if product.format == BFLOAT16_WORDS and a.cols % 2:  # the last word would reach past the row
        return False
    if _pairs_a(product):
        return a.dtype == BFLOAT16 and a.col_stride == 1 and a.row_stride % 2 == 0
    return a.dtype == FLOAT32 and (0 <= a.col_stride <= STRIP_ROWS or 4 * a.cols * llabs(a.col_stride) <= machine.l1_bytes)


cdef int64_t _lay_out(const Product* product, char* memory, Scratch* scratch) noexcept nogil:
    cdef CacheBlocks blocks = product.blocks
    cdef int64_t words = blocks.depth // word_depth(product.format)
    cdef int64_t a_size = 0 if _a_in_place(product) else STRIP_ROWS * blocks.depth
    cdef int64_t b_size = 0 if product.packed else words * (kernels.tile_cols if product.b_in_place else blocks.cols)
    scratch.a = <float*>memory
    scratch.b = scratch.a + a_size
    scratch.sums = scratch.b + b_size
    return 4 * (a_size + b_size + (0 if product.out.dtype == FLOAT32 else blocks.rows * blocks.cols))


cdef int64_t scratch_bytes(const Product* product) noexcept nogil:
    cdef Scratch unused
    return round_up(_lay_out(product, NULL, &unused), 64)


cdef int64_t most_scratch_bytes() noexcept nogil:
    cdef CacheBlocks deep = cache_blocks(1 << 30, 1 << 30, 1 << 30, BFLOAT16_WORDS)
    cdef CacheBlocks wide = cache_blocks(1 << 30, 1 << 30, 1, FLOAT_WORDS)
    return 4 * ((STRIP_ROWS + kernels.tile_cols) * deep.depth + wide.rows * wide.cols) + machine.l2_bytes


cdef void _point_at_a(const Product* product, Range rows, Range depth, float* scratch, Tiles* tiles) noexcept nogil:
    cdef int64_t steps = depth.stop - depth.start
    cdef Matrix strip = block_of(&product.a, rows.start, rows.stop - rows.start, depth.start, steps)
    if product.format == INT8_WORDS:
        tiles.a = <float*>product.a.data + rows.start * strip.row_stride + depth.start // (4 if kernels.native_dot else 2)
        tiles.a_row_stride, tiles.a_step = strip.row_stride, 1
    elif _a_in_place(product):
        tiles.a = <float*>strip.data
        tiles.a_row_stride, tiles.a_step = strip.row_stride * strip.itemsize // 4, strip.col_stride
    elif strip.col_stride == 1 or (product.format == BFLOAT16_WORDS and not kernels.native_dot):
        tiles.a, tiles.a_row_stride, tiles.a_step = scratch, round_up(steps, kernels.lanes), 1
        if _pairs_a(product):
            tiles.a_row_stride //= 2
            kernels.narrow_rows(&strip, scratch, tiles.a_row_stride)
        else:
            kernels.pack(&strip, Panels(scratch, tiles.a_row_stride, 0))
    else:
        tiles.a, tiles.a_row_stride, tiles.a_step = scratch, 1, STRIP_ROWS
        strip = transposed(strip)
        if _pairs_a(product):
            kernels.pack_pairs(&strip, Panels(scratch, STRIP_ROWS, 0))
        else:
            kernels.pack(&strip, Panels(scratch, STRIP_ROWS, 0))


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
    activations.finish(sums, stride, product.bias + cols.start if product.bias else NULL, product.activation, &out, before)


cdef void _compute_block(const Product* product, Range rows, Range cols, Range depth, Scratch scratch) noexcept nogil:
    cdef bint sums_in_out = product.out.dtype == FLOAT32
    cdef int64_t stride = product.out.row_stride if sums_in_out else product.blocks.cols
    cdef float* sums = <float*>product.out.data + rows.start * stride + cols.start if sums_in_out else scratch.sums
    cdef Matrix a, b
    if product.by_rows:
        a = block_of(&product.a, rows.start, rows.stop - rows.start, depth.start, depth.stop - depth.start)
        b = transposed(block_of(&product.b, depth.start, a.cols, cols.start, cols.stop - cols.start))
        kernels.multiply_rows(&a, &b, sums, stride)
        finish(product, rows, cols, sums, stride)
        return

    # Bias and ReLU fit in the tile's registers. Anything more follows each strip, while that is still in cache.
    cdef bint tile_finishes = sums_in_out and product.activation <= RELU and product.before_activation == NULL
    cdef int64_t strip_rows = rows.stop - rows.start if tile_finishes and _a_in_place(product) else STRIP_ROWS
    cdef Range steps = Range(depth.start, depth.start), strip
    cdef bint last = False
    cdef Tiles tiles
    memset(&tiles, 0, sizeof(Tiles))
    tiles.format, tiles.c_stride = product.format, stride
    while not last:
        steps = Range(steps.stop, min(steps.stop + product.blocks.depth, depth.stop))
        last = steps.stop == depth.stop
        _point_at_b(product, cols, steps, scratch.b, &tiles)
        tiles.accumulate = steps.start > depth.start
        if last and tile_finishes:
            tiles.bias = product.bias + cols.start if product.bias else NULL
            tiles.relu = product.activation == RELU
        strip.stop = rows.start
        while strip.stop < rows.stop:
            strip = Range(strip.stop, min(strip.stop + strip_rows, rows.stop))
            _point_at_a(product, strip, steps, scratch.a, &tiles)
            tiles.rows = strip.stop - strip.start
            tiles.c = sums + (strip.start - rows.start) * stride if sums_in_out or tiles.accumulate or not last else sums
            if last and product.format == INT8_WORDS:
                tiles.scales = Scales(product.scales.row_scale + strip.start, product.scales.row_offset + strip.start,
                                      product.scales.col_scale + cols.start, product.scales.col_sum + cols.start)
            kernels.multiply(&tiles)
            if last and not tile_finishes:
                finish(product, strip, cols, tiles.c, stride)


cdef void compute(const Product* product, Range rows, Range cols, Range depth, char* memory) noexcept nogil:
    cdef Scratch scratch
    _lay_out(product, memory, &scratch)
    cdef Range block_rows = Range(rows.start, rows.start), block_cols
    while block_rows.stop < rows.stop:
        block_rows = Range(block_rows.stop, min(block_rows.stop + product.blocks.rows, rows.stop))
        block_cols.stop = cols.start
        while block_cols.stop < cols.stop:
            block_cols = Range(block_cols.stop, min(block_cols.stop + product.blocks.cols, cols.stop))
            if product.by_rows and product.out.dtype == FLOAT32:
                block_cols.stop = cols.stop
            elif product.b_in_place and block_cols.stop % kernels.lanes:
                # Tiles read whole vectors, so a ragged last panel makes a block of its own, which is packed.
                block_cols.stop = max(block_cols.stop - block_cols.stop % kernels.tile_cols, block_cols.start)
                if block_cols.stop == block_cols.start:
                    block_cols.stop = cols.stop
            _compute_block(product, block_rows, block_cols, depth, scratch)
