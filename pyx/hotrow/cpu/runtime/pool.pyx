"""The pool behind every output and scratch buffer.

Touching fresh pages costs more than most kernels, so large blocks are kept when their last view dies and handed
out again, most recent first. The idle ones are bounded in number and in bytes; the oldest leave first.
"""

cimport cython
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memmove
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap, munmap

from hotrow.cpu.runtime.rounding cimport round_up, round_up_pow2


cdef extern from * nogil:
    """
    #include <pthread.h>
    #include <sys/mman.h>
    #include <unistd.h>
    #ifndef MADV_HUGEPAGE
    #define MADV_HUGEPAGE MADV_NORMAL
    #endif
    #ifdef __SANITIZE_ADDRESS__
    #include <sanitizer/asan_interface.h>
    #define SANITIZED 1
    #else
    #define SANITIZED 0
    #define ASAN_POISON_MEMORY_REGION(start, size)
    #endif
    #define PHYSICAL_BYTES ((int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE))
    static pthread_mutex_t pool_mutex = PTHREAD_MUTEX_INITIALIZER;
    static void lock_pool(void) { pthread_mutex_lock(&pool_mutex); }
    static void unlock_pool(void) { pthread_mutex_unlock(&pool_mutex); }
    """
    int MADV_HUGEPAGE
    bint SANITIZED
    int64_t PHYSICAL_BYTES
    void ASAN_POISON_MEMORY_REGION(const void* start, size_t size)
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
cdef int64_t _most_idle_bytes = min(PHYSICAL_BYTES // 8, <int64_t>2 << 30)
cdef int64_t _largest_request = <int64_t>1 << 56

pthread_atfork(lock_pool, unlock_pool, unlock_pool)


cdef void* map_huge_pages(int64_t size) noexcept nogil:
    if size < 0 or size > _largest_request:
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
    # AddressSanitizer sees an overrun only in memory from malloc.
    return size >= SMALLEST_POOLED and not SANITIZED


cdef inline bint _is_huge(int64_t capacity) noexcept nogil:
    return capacity >= HUGE_PAGE and not SANITIZED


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
        unmap_huge_pages(block.start, block.capacity)
    else:
        free(block.start)


cdef void* take(int64_t size) noexcept nogil:
    if size < 0 or size > _largest_request:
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
    (memory - 1)[0] = block
    # Or an overrun by a vector would hide in the headroom.
    ASAN_POISON_MEMORY_REGION(<char*>memory + size, block.start + block.capacity - (<char*>memory + size))
    return memory


cdef void give_back(void* memory) noexcept nogil:
    global _idle_count, _idle_bytes
    if memory == NULL:
        return
    cdef Header block = (<Header*>memory - 1)[0]
    if not _is_pooled(block.capacity) or block.capacity > _most_idle_bytes:
        _free(block)
        return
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
    """Returns the memory that hotrow holds for reuse to the system. Arrays in use are not affected."""
    with nogil:
        lock_pool()
        while _idle_count:
            _free(_remove_idle(_idle_count - 1))
        unlock_pool()
