from libc.stdint cimport int64_t

from hotrow.cpu.jagged.offsets cimport Part
from hotrow.cpu.runtime.pool cimport Block


cdef struct Piece:
    const Part* part
    int64_t index  # among the part's pieces

# `following` is what this worker does next; its part is NULL if that is not known.
ctypedef void (*PieceTask)(const void* job, Piece piece, Piece following, int worker) noexcept nogil


cdef class Runs:
    cdef Block memory
    cdef int64_t count
    cdef double cost

    # `cost` is positive, and counts multiply-adds of vectors.
    cdef void add(self, const Part* part, double cost) noexcept
    # Does `pieces` equal pieces of each part that was added, and then forgets the parts.
    cdef void run(self, PieceTask task, const void* job, int64_t pieces, int team) noexcept


cdef Runs new_runs(int64_t most_parts)
