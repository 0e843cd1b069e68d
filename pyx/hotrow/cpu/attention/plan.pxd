from libc.stdint cimport int64_t

from hotrow.cpu.attention.runs cimport Runs
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.jagged.offsets cimport Offsets, Parts
from hotrow.cpu.kernels.gemm_types cimport block_of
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
    int64_t total
    bint causal
    bint softmax
    float scale
    int format  # of the products' words
    int64_t key_width  # the head sizes, rounded up to whole vectors
    int64_t value_width
    int64_t slice_rows  # whole blocks; no cell has more queries or keys

cdef struct Cell:
    # Some queries of one head of a sequence against some of its keys. The ranges count from the sequence's start.
    int64_t start
    int64_t length
    int64_t head
    Range queries
    Range keys
    # If the sequence is cut, the numbers of those two slices among all the slices of all heads; otherwise -1.
    int64_t query_slot
    int64_t key_slot

# `following` is the worker's next cell, or NULL.
ctypedef void (*CellTask)(const void* job, const Cell* cell, const Cell* following, int worker) noexcept nogil


cdef class Plan:
    cdef Problem problem
    cdef int dtype
    cdef int team
    cdef int64_t slots
    cdef int64_t most_slices  # of any one sequence
    cdef Offsets offsets
    cdef Parts parts
    cdef Runs runs
    cdef double heavy_cost
    cdef list owners

    # Describes an array of the call, and keeps its memory alive. Raises unless its rows, heads and dtype are the
    # problem's, and its head size is `cols`.
    cdef Heads describe(self, object array, int64_t cols)
    # A new array of the shape and dtype of `like`, which `heads` describes and is changed to describe the new one.
    cdef object empty_like(self, object like, Heads* heads)
    # Runs, side by side, the cells whose slice of queries lies `diagonal` slices after their slice of keys.
    # `whole_rows` says that the task takes in all of `keys_seen`, and so costs more.
    cdef void run_diagonal(self, int64_t diagonal, bint whole_rows, CellTask task, const void* job) noexcept


cdef Plan new_plan(object q, object k, object v, object offsets, bint causal, str activation, float scale)


cdef inline Matrix head_rows(const Heads* heads, const Cell* cell, Range rows) noexcept nogil:
    cdef Matrix block = block_of(&heads.first, cell.start + rows.start, rows.stop - rows.start, 0, heads.first.cols)
    block.data += cell.head * heads.head_bytes
    return block


cdef inline Range nth_range(int64_t index, int64_t size, int64_t end) noexcept nogil:
    return Range(index * size, min((index + 1) * size, end))


cdef inline Range keys_seen(const Problem* problem, const Cell* cell) noexcept nogil:
    return Range(0, cell.queries.stop if problem.causal else cell.length)


cdef inline double scores_in(const Problem* problem, Range queries, Range keys) noexcept nogil:
    """About how many scores are not masked. With `causal`, no key comes after the last query."""
    cdef double rows = queries.stop - queries.start
    return rows * (keys.stop - keys.start - (rows / 2 if problem.causal and keys.stop > queries.start else 0))
