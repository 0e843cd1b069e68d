"""Runs the GEMM's packing and tiles directly, for products small enough to need no cache blocking.

Their operands are used too few times to hide the wait for memory, so the next ones are fetched between the tiles.

With BFLOAT16_WORDS a word holds two steps of a product's sum, so a matrix is laid out one way to sum along its rows and
another to sum down its columns. With FLOAT_WORDS one copy serves both.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport BFLOAT16_WORDS, FLOAT_WORDS, Panels, Tiles, transposed
from hotrow.cpu.runtime.dtypes cimport BFLOAT16
from hotrow.cpu.runtime.views cimport Matrix


cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void* address, int for_writing, int locality)


cdef enum:
    CPU_LINE = 64
    MOST_REGIONS = 8
    FEWEST_FETCHED_BYTES = 1536  # smaller blocks lie close together, and the hardware's prefetching keeps up

cdef struct Words:
    # An operand. The word for its row or column i, at word k of the sum, is data[i * stride + k * step].
    const float* data
    int64_t stride
    int64_t step

cdef struct Region:
    const char* row
    int64_t rows
    int64_t row_bytes
    int64_t stride

cdef struct TileRunner:
    const GemmKernels* gemm
    Tiles tiles
    # What is yet to be fetched: the regions from `region` on, less `fetched` bytes of the first row.
    Region regions[MOST_REGIONS]
    int region
    int region_count
    int64_t fetched
    int64_t wanted_bytes
    float bytes_per_step


cdef inline int word_format(const GemmKernels* gemm, int dtype) noexcept nogil:
    return BFLOAT16_WORDS if gemm.native_dot and dtype == BFLOAT16 else FLOAT_WORDS


cdef inline void forget_wants(TileRunner* runner) noexcept nogil:
    runner.region = runner.region_count = runner.fetched = runner.wanted_bytes = 0


cdef inline void start_runner(TileRunner* runner, const GemmKernels* gemm, int format) noexcept nogil:
    memset(&runner.tiles, 0, sizeof(Tiles))
    runner.gemm, runner.tiles.format, runner.tiles.panel_stride = gemm, format, gemm.tile_cols
    forget_wants(runner)


cdef inline void want(TileRunner* runner, Matrix block) noexcept nogil:
    """Queues `block` to be fetched during the products that follow."""
    if block.rows * block.cols * block.itemsize < FEWEST_FETCHED_BYTES:
        return
    if block.col_stride != 1:
        block = transposed(block)
    if block.col_stride != 1:
        return
    cdef Region region = Region(block.data, block.rows, block.cols * block.itemsize, block.row_stride * block.itemsize)
    if 0 < region.stride < region.row_bytes + CPU_LINE:
        region.rows, region.row_bytes = 1, (region.rows - 1) * region.stride + region.row_bytes
    if (<int64_t>region.row | region.stride) % CPU_LINE:
        region.row_bytes += CPU_LINE - 1  # a row may end in one more CPU cache line
    runner.regions[runner.region_count] = region
    runner.region_count += 1
    runner.wanted_bytes += region.rows * region.row_bytes


cdef inline void pace_fetching(TileRunner* runner, float steps) noexcept nogil:
    """Spreads what is wanted over about that many multiply-adds of single elements."""
    runner.bytes_per_step = runner.wanted_bytes / (steps + 1)


cdef inline void _fetch(TileRunner* runner, int64_t size) noexcept nogil:
    cdef Region* region
    cdef int64_t at = runner.fetched, stop
    while size > 0 and runner.region < runner.region_count:
        region = runner.regions + runner.region
        stop = min(region.row_bytes, at + size)
        size -= stop - at
        while at < stop:
            prefetch(region.row + at, 0, 2)
            at += CPU_LINE
        if at >= region.row_bytes:
            at = 0
            region.row += region.stride
            region.rows -= 1
            runner.region += region.rows == 0
    runner.fetched = at


cdef inline Words pack_columns(const TileRunner* runner, Matrix source, float* room, int64_t width) noexcept nogil:
    """`source` for sums down its columns, on either side of a product."""
    if runner.tiles.format == FLOAT_WORDS:
        runner.gemm.pack(&source, Panels(room, width, 0))
    else:
        runner.gemm.pack_pairs(&source, Panels(room, width, 0))
    return Words(room, 1, width)


cdef inline Words pack_rows(const TileRunner* runner, Matrix source, float* room, int64_t width) noexcept nogil:
    """`source`, of unit column stride, for sums along its rows, on the left of a product."""
    if runner.tiles.format == FLOAT_WORDS:
        runner.gemm.pack(&source, Panels(room, width, 0))
        return Words(room, width, 1)
    runner.gemm.narrow_rows(&source, room, width // 2)
    return Words(room, width // 2, 1)


cdef inline Words from_index(Words words, int64_t index) noexcept nogil:
    return Words(words.data + index * words.stride, words.stride, words.step)


cdef inline int64_t _words_for(const TileRunner* runner, int64_t steps) noexcept nogil:
    return steps if runner.tiles.format == FLOAT_WORDS else (steps + 1) // 2


cdef inline Words from_step(const TileRunner* runner, Words words, int64_t step) noexcept nogil:
    return Words(words.data + _words_for(runner, step) * words.step, words.stride, words.step)


cdef inline void multiply(TileRunner* runner, Words a, int64_t rows, Words b, int64_t cols, int64_t depth, float* c,
                          int64_t c_stride, bint accumulate) noexcept nogil:
    cdef Tiles* tiles = &runner.tiles
    tiles.cols, tiles.depth = cols, _words_for(runner, depth)
    tiles.a, tiles.a_row_stride, tiles.a_step, tiles.b, tiles.b_step = a.data, a.stride, a.step, b.data, b.step
    tiles.c, tiles.c_stride, tiles.accumulate = c, c_stride, accumulate
    while rows:
        tiles.rows = rows
        if runner.region < runner.region_count:
            if rows > 2 * runner.gemm.tile_rows:
                tiles.rows = runner.gemm.tile_rows
            _fetch(runner, <int64_t>(tiles.rows * cols * depth * runner.bytes_per_step))
        runner.gemm.multiply(tiles)
        rows -= tiles.rows
        tiles.a += tiles.rows * a.stride
        tiles.c += tiles.rows * c_stride
        if tiles.narrow_c:
            tiles.narrow_c += 2 * tiles.rows * tiles.narrow_stride
