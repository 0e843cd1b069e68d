from libc.stdint cimport int64_t

from hotrow.cpu.attention.runs cimport Runs
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.tile_runner cimport TileRunner
from hotrow.cpu.jagged.offsets cimport Offsets, Parts
from hotrow.cpu.kernels.attention_rules cimport (
    AttentionOptions, Lengths, Span, history_seen_by, queries_seeing, query_position,
)
from hotrow.cpu.kernels.gemm_types cimport block_of
from hotrow.cpu.runtime.pool cimport Block
from hotrow.cpu.runtime.views cimport Matrix


cdef struct Heads:
    # An array [total, heads, dim] whose last stride is 1.
    Matrix first
    int64_t head_bytes

cdef struct Problem:
    Heads q
    Heads k
    Heads v
    int64_t heads
    int64_t total  # of queries
    AttentionOptions options
    # No mask but the causal one, over keys that are the queries' own rows. Then it is simple to tell which product
    # is the first of each sum, and sums need not be cleared.
    bint square
    int format  # of the products' words
    int64_t key_width  # the head sizes, rounded up to whole vectors
    int64_t value_width
    int64_t slice_rows  # whole blocks; no cell has more queries or keys

cdef struct Cell:
    # Some queries of one head of a sequence against some of its keys. The ranges count from the sequence's start.
    int64_t query_start
    int64_t key_start
    Lengths lengths
    int64_t head
    Range queries
    Range keys
    # If the sequence is cut, the numbers of those two slices among all the slices of all heads; otherwise -1.
    int64_t query_slot
    int64_t key_slot

# `following` is the worker's next cell if that is worth fetching, or NULL. `runner` is the worker's, and wants nothing.
ctypedef void (*CellTask)(const void* job, const Cell* cell, const Cell* following, TileRunner* runner,
                          int worker) noexcept nogil


cdef class Plan:
    cdef Problem problem
    cdef int dtype
    cdef int team
    cdef int64_t slots
    cdef int64_t most_slices  # of any one sequence
    cdef Offsets query_offsets
    cdef Offsets key_offsets
    cdef const int64_t* targets  # how many each sequence has, or NULL
    cdef Parts parts
    cdef Runs runs
    cdef Block workers
    cdef double heavy_cost
    cdef list owners

    # Describes an array of the call, and keeps its memory alive. Raises unless its heads and dtype are the
    # problem's, and it has `rows` rows and the head size `cols`.
    cdef Heads describe(self, object array, int64_t rows, int64_t cols)
    # A new array of the dtype of `like` and the shape of `heads`, which is changed to describe it.
    cdef object empty_like(self, object like, Heads* heads)
    # Runs, side by side, the cells whose slice of queries lies `diagonal` slices after their slice of keys.
    # `whole_rows` says that the task takes in all of `keys_seen`, and so costs more.
    cdef void run_diagonal(self, int64_t diagonal, bint whole_rows, CellTask task, const void* job) noexcept


# `options` is empty, or has the fields of `hotrow.spec.attention.AttentionOptions`.
cdef Plan new_plan(object q, object k, object v, object offsets, bint causal, str activation, float scale,
                   tuple options)


cdef inline Matrix _head_rows(const Heads* heads, int64_t head, int64_t start, Range rows) noexcept nogil:
    cdef Matrix block = block_of(&heads.first, start + rows.start, rows.stop - rows.start, 0, heads.first.cols)
    block.data += head * heads.head_bytes
    return block


cdef inline Matrix query_rows(const Heads* heads, const Cell* cell, Range queries) noexcept nogil:
    return _head_rows(heads, cell.head, cell.query_start, queries)


cdef inline Matrix key_rows(const Heads* heads, const Cell* cell, Range keys) noexcept nogil:
    return _head_rows(heads, cell.head, cell.key_start, keys)


cdef inline Range nth_range(int64_t index, int64_t size, int64_t end) noexcept nogil:
    return Range(index * size, min((index + 1) * size, end))


cdef inline bint is_empty(Range rows) noexcept nogil:
    return rows.start >= rows.stop


cdef inline Range overlap(Range rows, int64_t start, int64_t stop) noexcept nogil:
    return Range(max(rows.start, start), min(rows.stop, stop))


cdef inline Range keys_seen(const Problem* problem, const Cell* cell, Range queries) noexcept nogil:
    """From the first key that any of `queries` sees to the last."""
    cdef int64_t start = history_seen_by(&problem.options, cell.lengths, queries.start).start
    cdef int64_t stop = history_seen_by(&problem.options, cell.lengths, queries.stop - 1).stop
    return Range(max(start, 0), max(stop, query_position(cell.lengths, queries.stop), 0))


cdef inline Range queries_that_see(const Problem* problem, const Cell* cell, Range queries, Range keys) noexcept nogil:
    """From the first of `queries` that sees any of `keys` to the last."""
    if problem.square:
        return overlap(queries, keys.start if problem.options.causal else 0, queries.stop)
    cdef Range of_history = _seeing_run(problem, cell, queries, overlap(keys, 0, cell.lengths.history))
    cdef Range of_targets = _seeing_run(problem, cell, queries, overlap(keys, cell.lengths.history, keys.stop))
    if is_empty(of_targets):
        return of_history
    if is_empty(of_history):
        return of_targets
    return Range(min(of_history.start, of_targets.start), max(of_history.stop, of_targets.stop))


cdef inline Range _seeing_run(const Problem* problem, const Cell* cell, Range queries, Range keys) noexcept nogil:
    """Within the history, and within the targets, a later key is seen by later queries."""
    if is_empty(keys):
        return keys
    return overlap(queries, queries_seeing(&problem.options, cell.lengths, keys.start).start,
                   queries_seeing(&problem.options, cell.lengths, keys.stop - 1).stop)


cdef inline double scores_in(const Problem* problem, const Cell* cell, Range keys) noexcept nogil:
    """About how many scores of the cell's queries with `keys` are not masked."""
    cdef Span seen = history_seen_by(&problem.options, cell.lengths, (cell.queries.start + cell.queries.stop) // 2)
    keys = overlap(keys, seen.start, seen.stop)
    return <double>(cell.queries.stop - cell.queries.start) * max(keys.stop - keys.start, 0)
