"""Plans a product at run time: K slices from its shape, thread blocks from the factors of the thread count, and cache
blocks from the machine's L1 and L2."""

from libc.stdint cimport int64_t

from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport word_depth
cimport hotrow.cpu.runtime.machine as machine
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp, portion_start, round_up, safe_div


cdef extern from * nogil:
    """
    enum { MOST_FACTORS = 32, CACHED_COUNTS = 16 }; /* no thread count up to MAX_THREADS has more factors */
    typedef struct { int number, count, values[MOST_FACTORS]; } Factors;
    static __thread Factors factor_cache[CACHED_COUNTS];
    """
    enum:
        MOST_FACTORS
        CACHED_COUNTS
    ctypedef struct Factors:
        int number
        int count
        int values[MOST_FACTORS]
    Factors factor_cache[CACHED_COUNTS]


cdef enum:
    TILES_TO_FEED_THREADS = 256
    SHALLOWEST_SLICE = 512  # below this, writing and adding up the slices shows
    SMALLEST_SLICE = 16384  # multiplications, below which setting it up shows
    SLICE_MULTIPLE = 64  # whole words and vectors in every format
    BLOCK_ROW_TILES = 192  # enough rows that fetching a block of B costs under 1% of using it
    FEW_ROW_TILES = 12
    WIDEST_TILE = 64  # columns; with one or two rows it spans several panels

cdef const GemmKernels* kernels = <const GemmKernels*>machine.load_kernels("gemm")


cdef Factors _factors(int number) noexcept nogil:
    """The divisors of `number`, from a cache that is local to the thread and so needs no lock."""
    cdef Factors* entry = &factor_cache[number % CACHED_COUNTS]
    cdef int divisor
    if entry.number != number:
        entry.number, entry.count = number, 0
        for divisor in range(1, number + 1):
            if number % divisor == 0 and entry.count < MOST_FACTORS:
                entry.values[entry.count] = divisor
                entry.count += 1
    return entry[0]


cdef int64_t count_slices(int64_t batch, int64_t m, int64_t n, int64_t k) noexcept nogil:
    if k < 2 * SHALLOWEST_SLICE:
        return 1
    cdef int64_t tiles = batch * ceil_div(m, kernels.tile_rows) * ceil_div(n, kernels.tile_cols)
    cdef int64_t shallowest = max(<int64_t>(<int>SMALLEST_SLICE / max(<double>m * n, 1.0)), <int64_t>SHALLOWEST_SLICE)
    cdef int64_t wanted = min(safe_div(TILES_TO_FEED_THREADS, max(tiles, 1)), k // shallowest), slices = 1
    while 2 * slices <= wanted:  # a power of two divides evenly among the usual thread counts
        slices *= 2
    return slices


cdef Range run_of(int64_t length, int64_t unit, int64_t runs, int64_t index) noexcept nogil:
    if runs == 1:
        return Range(0, length)
    cdef int64_t units = ceil_div(length, unit)
    return Range(min(portion_start(units, runs, index) * unit, length),
                 min(portion_start(units, runs, index + 1) * unit, length))


cdef Range slice_of(int64_t k, int64_t slices, int64_t index) noexcept nogil:
    return run_of(k, SLICE_MULTIPLE, slices, index)


cdef Portion portion_of(int64_t m, int64_t n, int64_t slices, Split split, int thread) noexcept nogil:
    return Portion(
        run_of(m, 1, split.m, thread // (split.k * split.n)),
        run_of(n, kernels.tile_cols, split.n, thread // split.k % split.n),
        run_of(slices, 1, split.k, thread % split.k),
    )


cdef double _cost(int64_t m, int64_t n, int64_t k, int64_t slices, Split split) noexcept nogil:
    """The time of the first thread, whose portion is the largest. Fetching B costs about as much as 12 more rows of
    arithmetic, and fetching A as much as half a vector of columns. Where two threads write one row, each one's
    prefetcher takes CPU cache lines from the other, which costs about 200 vector steps."""
    cdef Portion portion = portion_of(m, n, slices, split, 0)
    cdef double depth = <double>max(k, 1) * portion.slices.stop / slices
    cdef double seams = 200.0 * kernels.lanes * portion.rows.stop if split.n > 1 else 0
    return (portion.rows.stop + 12.0) * (portion.cols.stop + kernels.lanes / 2.0) * depth + seams


cdef Split split_threads(int64_t m, int64_t n, int64_t k, int64_t slices, int threads) noexcept nogil:
    cdef Split best = Split(threads, 1, 1), split
    if threads == 1:
        return best
    cdef Factors factors = _factors(threads)
    cdef double cost, least = _cost(m, n, k, slices, best)
    cdef int i, j
    for i in range(factors.count):
        for j in range(factors.count):
            split = Split(threads // (factors.values[i] * factors.values[j]), factors.values[j], factors.values[i])
            if split.m * split.n * split.k == threads:
                cost = _cost(m, n, k, slices, split)
                if cost < least:
                    best, least = split, cost
    return best


cdef int64_t _even_blocks(int64_t length, int64_t most, int64_t multiple) noexcept nogil:
    """A block size of about `most` at the most, that leaves no small remainder."""
    return round_up(max(length, 1) if length <= most else ceil_div(length, ceil_div(length, most)), multiple)


cdef CacheBlocks cache_blocks(int64_t m, int64_t n, int64_t k, int format, bint packs_a) noexcept nogil:
    # A tile's rows of A take half of L1, and a block of B takes half of L2, from where it streams past them.
    # Packing A is cheaper in shallow blocks, since B's then get wider and the packed A is read fewer times.
    cdef int64_t most_words = machine.l1_bytes // (4 if packs_a else 2) // (4 * kernels.tile_rows)
    cdef int64_t depth = _even_blocks(k, most_words * word_depth(format), kernels.lanes * word_depth(format))
    cdef int64_t panel_bytes = 4 * kernels.tile_cols * depth // word_depth(format)
    # With few rows, B is hardly reused: small blocks let the next one be fetched behind the arithmetic.
    cdef int64_t budget = machine.l2_bytes // 2 if m > FEW_ROW_TILES * kernels.tile_rows else machine.l1_bytes
    cdef int64_t fewest_panels = <int>WIDEST_TILE // kernels.tile_cols if m <= 2 else 1
    cdef int64_t panels = clamp(budget // panel_bytes, fewest_panels, 1024 // kernels.tile_cols)
    return CacheBlocks(
        _even_blocks(m, BLOCK_ROW_TILES * kernels.tile_rows, kernels.tile_rows),
        _even_blocks(n, panels * kernels.tile_cols, kernels.tile_cols),
        depth,
    )
