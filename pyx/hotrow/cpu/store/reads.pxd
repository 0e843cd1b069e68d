from libc.stdint cimport int64_t

from hotrow.cpu.store.segment cimport Segment
from hotrow.cpu.store.types cimport Fault


cdef struct Extent:
    const Segment* segment
    int64_t offset  # aligned as the segment requires, like the size
    int64_t size
    int64_t first  # these two are the caller's own
    int64_t end

# Takes an extent's bytes, which last only for the call. Calls come in any order, and perhaps on several threads.
ctypedef void (*Deliver)(void* job, const Extent* extent, const char* data) noexcept nogil

cdef int read_extents(const Extent* extents, int64_t count, Deliver deliver, void* job, Fault* fault) noexcept nogil
