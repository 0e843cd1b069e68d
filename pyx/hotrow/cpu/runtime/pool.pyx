"""The pool behind every output and scratch buffer.

Touching fresh pages costs more than most kernels, so large blocks are kept when their last view dies and handed
out again, most recent first. The idle ones are bounded in number and in bytes; the oldest leave first.

Linux grants memory that it does not have, and kills the process that touches it. So a request is refused here unless it
fits beside what the process already holds.
"""

cimport cython
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memmove
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap, munmap

from hotrow.cpu.runtime.rounding cimport round_up, round_up_pow2

from hotrow.cpu.runtime.memory import memory_bytes, swap_bytes


cdef extern from * nogil:
    """
    #include <fcntl.h>
    #include <pthread.h>
    #include <stdio.h>
    #include <sys/mman.h>
    #include <unistd.h>
    #ifndef MADV_HUGEPAGE
    #define MADV_HUGEPAGE MADV_NORMAL
    #endif
    #ifdef __SANITIZE_ADDRESS__
    #include <sanitizer/asan_interface.h>
    #else
    #define ASAN_POISON_MEMORY_REGION(start, size)
    #define ASAN_UNPOISON_MEMORY_REGION(start, size)
    #endif
    /* Resident pages that no file backs, and that the system therefore cannot drop. */
    static int64_t held_bytes(void) {
        char text[128] = "";
        long resident = 0, shared = 0;
        int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
        if (file < 0) return 0;
        if (read(file, text, sizeof text - 1) > 0) sscanf(text, "%*s %ld %ld", &resident, &shared);
        close(file);
        return (resident - shared) * sysconf(_SC_PAGESIZE);
    }
    static pthread_mutex_t pool_mutex = PTHREAD_MUTEX_INITIALIZER;
    static void lock_pool(void) { pthread_mutex_lock(&pool_mutex); }
    static void unlock_pool(void) { pthread_mutex_unlock(&pool_mutex); }
    """
    int MADV_HUGEPAGE
    # AddressSanitizer is told which bytes of a block are not the caller's. In other builds these do nothing.
    void forbid "ASAN_POISON_MEMORY_REGION" (const void* start, size_t size)
    void allow "ASAN_UNPOISON_MEMORY_REGION" (const void* start, size_t size)
    int64_t held_bytes()
    void lock_pool()
    void unlock_pool()
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil,
                       void (*child)() noexcept nogil)


cdef enum:
    ALIGNMENT = 64
    HUGE_PAGE = 2 << 20
    SMALLEST_POOLED = 32 << 10  # below this, malloc reuses memory as well as we would
    HEADROOM = 2 * ALIGNMENT
    MOST_IDLE_BLOCKS = 256

cdef struct Header:
    # Stands just before the memory that the caller gets.
    char* start
    int64_t capacity

cdef Header _idle[MOST_IDLE_BLOCKS]  # oldest first
cdef int _idle_count = 0
cdef int64_t _idle_bytes = 0
cdef int64_t _most_idle_bytes, _most_bytes


def set_memory_bytes(int64_t memory, int64_t swap):
    """Tells the pool how large the machine is."""
    global _most_idle_bytes, _most_bytes
    _most_idle_bytes, _most_bytes = min(memory // 8, <int64_t>2 << 30), memory + swap


set_memory_bytes(memory_bytes(), swap_bytes())
pthread_atfork(lock_pool, unlock_pool, unlock_pool)


cdef bint _make_room(int64_t size) noexcept nogil:
    """Whether the process can hold `size` more bytes, if need be without the idle blocks."""
    if size < 0 or size > _most_bytes:
        return False
    if size > _most_bytes - held_bytes():
        _free_idle()
        return size <= _most_bytes - held_bytes()
    return True


def require_room(size, what="an array", advice=""):
    """Raises MemoryError unless `size` more bytes fit. It is for memory that does not come from the pool."""
    if size >= HUGE_PAGE and not (size <= _most_bytes and _make_room(size)):
        raise MemoryError(
            f"cannot allocate {size:,} bytes for {what}: the process may hold {_most_bytes:,}, "
            f"and holds {held_bytes():,}{advice and '; '}{advice}"
        )


cdef void* map_huge_pages(int64_t size) noexcept nogil:
    if not _make_room(size):
        return NULL
    size = round_up(size, HUGE_PAGE)
    cdef char* mapped = <char*>mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if mapped == MAP_FAILED:
        return NULL
    cdef int64_t lead = -<uintptr_t>mapped % HUGE_PAGE
    if lead:
        munmap(mapped, lead)
    munmap(mapped + lead + size, HUGE_PAGE - lead)
    madvise(mapped + lead, size, MADV_HUGEPAGE)
    return mapped + lead


cdef void unmap_huge_pages(void* memory, int64_t size) noexcept nogil:
    munmap(memory, round_up(size, HUGE_PAGE))


cdef inline bint _is_pooled(int64_t size) noexcept nogil:
    return size >= SMALLEST_POOLED


cdef inline bint _is_huge(int64_t capacity) noexcept nogil:
    return capacity >= HUGE_PAGE


cdef int64_t _capacity_for(int64_t size) noexcept nogil:
    """Four capacities to a doubling, so that shapes which vary from batch to batch reuse each other's blocks."""
    if not _is_pooled(size):
        return size
    size = round_up(size, round_up_pow2(size) // 8)
    return round_up(size, HUGE_PAGE) if size > HUGE_PAGE // 2 else size


cdef Header _remove_idle(int position) noexcept nogil:
    global _idle_count, _idle_bytes
    cdef Header block = _idle[position]
    _idle_count -= 1
    _idle_bytes -= block.capacity
    memmove(&_idle[position], &_idle[position + 1], (_idle_count - position) * sizeof(Header))
    return block


cdef void _free(Header block) noexcept nogil:
    if _is_huge(block.capacity):
        allow(block.start, block.capacity)  # for whoever maps these addresses next
        unmap_huge_pages(block.start, block.capacity)
    else:
        free(block.start)


cdef void _free_idle() noexcept nogil:
    lock_pool()
    while _idle_count:
        _free(_remove_idle(_idle_count - 1))
    unlock_pool()


cdef void* take(int64_t size) noexcept nogil:
    if size < 0 or size > _most_bytes:
        return NULL
    cdef Header block = Header(NULL, _capacity_for(size + HEADROOM))
    cdef int position
    if _is_pooled(block.capacity):
        lock_pool()
        for position in range(_idle_count - 1, -1, -1):
            if block.capacity <= _idle[position].capacity <= block.capacity + block.capacity // 2:
                block = _remove_idle(position)
                break
        unlock_pool()
    if block.start == NULL:
        block.start = <char*>(map_huge_pages(block.capacity) if _is_huge(block.capacity) else malloc(block.capacity))
        if block.start == NULL:
            return NULL
    cdef Header* memory = <Header*>round_up(<int64_t>block.start + sizeof(Header), ALIGNMENT)
    allow(memory - 1, sizeof(Header) + size)
    (memory - 1)[0] = block
    forbid(block.start, <char*>memory - block.start)
    forbid(<char*>memory + size, block.start + block.capacity - (<char*>memory + size))
    return memory


cdef void give_back(void* memory) noexcept nogil:
    global _idle_count, _idle_bytes
    if memory == NULL:
        return
    allow(<Header*>memory - 1, sizeof(Header))
    cdef Header block = (<Header*>memory - 1)[0]
    if not _is_pooled(block.capacity) or block.capacity > _most_idle_bytes:
        _free(block)
        return
    forbid(block.start, block.capacity)
    lock_pool()
    while _idle_count == MOST_IDLE_BLOCKS or _idle_bytes + block.capacity > _most_idle_bytes:
        _free(_remove_idle(0))
    _idle[_idle_count] = block
    _idle_count += 1
    _idle_bytes += block.capacity
    unlock_pool()


cdef void* allocate(int64_t size) except NULL:
    cdef void* memory = take(size)
    if memory == NULL:
        raise MemoryError(f"cannot allocate {size:,} bytes")
    return memory


@cython.final
@cython.freelist(16)
cdef class Block:
    def __dealloc__(self):
        give_back(self.data)


cdef Block new_block(int64_t size):
    cdef Block block = Block.__new__(Block)
    block.data = <char*>allocate(size)
    return block


def idle_bytes():
    """The bytes that the pool holds for reuse."""
    return _idle_bytes


def empty_cache():
    """Gives the idle memory that hotrow keeps for later results back to the system.

    Arrays in use and the tables' row caches are not affected.
    """
    with nogil:
        _free_idle()
