"""What both passes do with a block of scores: walk it in strips that skip what is masked, and multiply by it."""

from libc.stdint cimport int64_t

from hotrow.cpu.attention.plan cimport Cell, Problem, is_empty, queries_that_see
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.tile_runner cimport TileRunner, Words, pack_columns, pack_rows
from hotrow.cpu.kernels.attention_rules cimport Span, queries_seeing, weights_mask_row
from hotrow.cpu.kernels.attention_types cimport BLOCK, Columns, Scores, WeightsMask
from hotrow.cpu.kernels.gemm_types cimport FLOAT_WORDS, float_matrix
from hotrow.cpu.runtime.rounding cimport clamp, round_up


cdef enum:
    STRIP = 32  # keys at a time along the diagonal; narrower strips skip more, but in slower tiles
    QUERY_STEP = 16  # a whole number of vectors, and of bfloat16 pairs, on every instruction set

cdef struct Strip:
    # It starts and stops at multiples of STRIP keys and of QUERY_STEP queries, or at the end of the sequence.
    Range keys
    Range queries
    bint irregular  # whether its mask is more than a `shift` of `Scores` can say


cdef inline Words score_columns(const TileRunner* runner, Scores scores, float* block, float* room) noexcept nogil:
    """A block laid out like `scores`, for sums over its keys."""
    if runner.tiles.format == FLOAT_WORDS:
        return Words(block, 1, BLOCK)
    return pack_columns(runner, float_matrix(block, scores.keys, scores.queries, BLOCK), room, BLOCK)


cdef inline Words score_rows(const TileRunner* runner, Scores scores, float* block, float* room) noexcept nogil:
    """A block laid out like `scores`, for sums over its queries."""
    if runner.tiles.format == FLOAT_WORDS:
        return Words(block, BLOCK, 1)
    return pack_rows(runner, float_matrix(block, scores.keys, scores.queries, BLOCK), room, BLOCK)


cdef inline Strip _narrow_strip(const Problem* problem, const Cell* cell, Range queries, Range keys) noexcept nogil:
    """The first STRIP of `keys`, against those of `queries` that see any of it."""
    keys.stop = min(keys.stop, keys.start + STRIP)
    cdef Range seeing = queries_that_see(problem, cell, queries, keys)
    if is_empty(seeing):
        return Strip(keys, Range(0, 0), False)
    queries = Range(seeing.start - seeing.start % QUERY_STEP, min(round_up(seeing.stop, QUERY_STEP), queries.stop))
    cdef Span of_first = queries_seeing(&problem.options, cell.lengths, keys.start)
    cdef bint all_see_first = of_first.start <= queries.start and queries.stop <= of_first.stop
    return Strip(keys, queries, keys.stop > cell.lengths.history or not all_see_first)


cdef inline bint take_strip(const Problem* problem, const Cell* cell, Range queries, Range* left,
                            Strip* strip) noexcept nogil:
    """Takes from the keys that are `left` the next strip that `queries` see, as wide as it can be, if there is one."""
    cdef Strip narrow
    cdef int64_t first = max(queries.start, left.start) if problem.options.causal else queries.start
    if problem.square:  # the same strips, without the search that would show in short sequences
        strip.keys = Range(left.start, min(left.stop, first + STRIP) if problem.options.causal else left.stop)
        strip.queries, strip.irregular, left.start = Range(first, queries.stop), False, strip.keys.stop
        return not is_empty(strip.keys) and not is_empty(strip.queries)
    strip[0] = Strip(Range(0, 0), Range(0, 0), False)
    while left.start < left.stop:
        narrow = _narrow_strip(problem, cell, queries, left[0])
        if is_empty(strip.queries):
            strip[0] = narrow
        elif narrow.queries.start != strip.queries.start or narrow.queries.stop != strip.queries.stop:
            break
        elif narrow.irregular != strip.irregular:
            break
        left.start = strip.keys.stop = narrow.keys.stop
    return not is_empty(strip.queries)


cdef inline Scores scores_of(const Problem* problem, const Cell* cell, const Strip* strip, float* room,
                             Columns* seen_by) noexcept nogil:
    """`seen_by` has room for the strip's keys."""
    cdef int64_t first = strip.queries.start, queries = strip.queries.stop - first
    cdef int64_t keys = strip.keys.stop - strip.keys.start, key
    cdef Span seeing = queries_seeing(&problem.options, cell.lengths, strip.keys.start)
    cdef int64_t shift = clamp(first - seeing.start, 0, keys)
    if not strip.irregular:
        return Scores(room, keys, queries, shift, NULL, problem.options.scale)
    for key in range(keys):
        seeing = queries_seeing(&problem.options, cell.lengths, strip.keys.start + key)
        seen_by[key] = Columns(clamp(seeing.start - first, 0, queries), clamp(seeing.stop - first, 0, queries))
    return Scores(room, keys, queries, shift, seen_by, problem.options.scale)


cdef inline WeightsMask dropout_mask(const Problem* problem, const Cell* cell, const Strip* strip) noexcept nogil:
    cdef int64_t row = weights_mask_row(cell.key_start + strip.keys.start, problem.heads, cell.head)
    return WeightsMask(problem.options.dropout, problem.options.seed, row, problem.heads, strip.queries.start)
