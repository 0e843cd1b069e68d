from libc.stdint cimport int64_t

from hotrow.cpu.store.system cimport Piece, atomic_load


cdef enum:
    MOST_PIECES = 128  # in one copy

    # The states of a file. From LOADING on it is *kept*: it counts against the budget, and its writes are buffered.
    UNCACHED = 0
    LEAVING = 1
    LOADING = 2
    RESIDENT = 3

cdef struct Mapping:
    # A segment's file, as the page cache holds it. All zeros is one that is not listed.
    int64_t state
    char* address  # or NULL. It stays once it is set, whatever the state
    int64_t capacity  # the most bytes that the file will have
    int64_t size  # written so far
    int64_t done  # bytes, of the loading or leaving
    int64_t credit  # bytes that reads from the disk have earned towards loading it
    int fd
    Mapping* newer
    Mapping* older

# Lists a file of `size` bytes, or a new one, which is kept if there is memory for its `capacity` and it is `wanted`.
cdef void open_mapping(Mapping* mapping, int fd, int64_t size, int64_t capacity, bint wanted) noexcept nogil
cdef void close_mapping(Mapping* mapping) noexcept nogil
cdef void note_write(Mapping* mapping, int64_t offset, int64_t size) noexcept nogil
# Comes before so many records are read from a sealed file. Once reads make it worth it, the file is kept.
cdef void note_reads(Mapping* mapping, int64_t count) noexcept nogil
# Follows the memory that is to spare, if it has not looked lately.
cdef void watch_memory() noexcept nogil

# Copies pieces of resident files end to end, or returns False: then the files must be read, to find out what is wrong.
# `faults` carries the thread's count of major faults from one copy to the next, and is -1 at first.
cdef bint copy_resident(const Piece* pieces, int count, char* to, int64_t size, int64_t* faults) noexcept nogil


cdef inline bint is_resident(const Mapping* mapping) noexcept nogil:
    return atomic_load(&mapping.state) == RESIDENT


cdef inline bint is_kept(const Mapping* mapping) noexcept nogil:
    return atomic_load(&mapping.state) >= LOADING
