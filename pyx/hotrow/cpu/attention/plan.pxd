from libc.stdint cimport int64_t

from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.jagged.offsets cimport Offsets, Parts
from hotrow.cpu.kernels.gemm cimport block_of
from hotrow.cpu.runtime.arrays cimport Matrix
from hotrow.cpu.runtime.pool cimport Block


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

ctypedef void (*CellTask)(const void* job, const Cell* cell, int worker) noexcept nogil


cdef class Plan:
    cdef Problem problem
    cdef int team
    cdef int64_t slots
    cdef int64_t most_slices  # of any one sequence
    cdef Offsets offsets
    cdef Parts parts
    cdef Block items
    cdef double heavy_cost
    cdef list owners

    # Describes another array of the call, and keeps its memory alive.
    cdef Heads describe(self, object array)
    # A new array of the shape and dtype of `like`, which `heads` describes and is changed to describe the new one.
    cdef object empty_like(self, object like, Heads* heads)
    # Runs, side by side, the cells whose slice of queries lies `diagonal` slices after their slice of keys.
    cdef void run_diagonal(self, int64_t diagonal, CellTask task, const void* job) noexcept


cdef Plan new_plan(object q, object k, object v, object offsets, bint causal, str activation, float scale)


cdef inline Matrix head_rows(const Heads* heads, const Cell* cell, int64_t row, int64_t rows) noexcept nogil:
    cdef Matrix block = block_of(&heads.first, cell.start + row, rows, 0, heads.first.cols)
    block.data += cell.head * heads.head_bytes
    return block
