from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t


cdef enum:
    PAGE = 4096  # direct writes start and end on multiples of this, and so do files

cdef extern from "hotrow/cpu/store/system.h" nogil:
    int64_t atomic_add(int64_t* counter, int64_t amount)
    int64_t atomic_load(const int64_t* counter)
    void atomic_store(int64_t* counter, int64_t value)
    void prefetch(const void* address)
    int bit_length(uint64_t x)
    int lowest_bit "__builtin_ctzll"(uint64_t x)
    uint64_t equal_bytes(const char* data, uint8_t byte)

    bint has_crc_instruction()
    uint64_t crc_word(uint64_t crc, uint64_t word)
    uint32_t crc_byte(uint32_t crc, uint8_t byte)

    int O_CLOEXEC
    int openat(int directory, const char* name, int flags, int mode)
    int unlinkat(int directory, const char* name, int flags)
    int set_direct(int fd, bint direct)
    void expect_random_reads(int fd)
    int64_t direct_alignment(int fd)
    void keep_from_children(void* memory, int64_t size)

    cdef struct Piece "iovec":
        void* start "iov_base"
        size_t size "iov_len"
    bint copy_pieces(const Piece* pieces, int count, char* to, int64_t size)
    bint is_in_memory(char* page)
    int64_t major_faults()
    void expect_whole_reads(void* memory, int64_t size)
    void drop_pages(int fd, int64_t offset, int64_t size)

    ctypedef struct AioRequest:
        pass
    ctypedef struct AioEvent:
        uint64_t tag "data"
        int64_t result "res"
    void aio_prepare(AioRequest* request, int fd, char* buffer, int64_t size, int64_t offset, uint64_t tag)
    long aio_setup(int depth, unsigned long* context)
    long aio_submit(unsigned long context, int count, AioRequest** requests)
    long aio_wait(unsigned long context, int least, int most, AioEvent* events)
    void aio_destroy(unsigned long context)

    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    ctypedef struct pthread_rwlock_t:
        pass
    int pthread_create(pthread_t* thread, void* attributes, void* (*work)(void*) noexcept nogil, void* argument)
    int pthread_join(pthread_t thread, void** result)
    int pthread_detach(pthread_t thread)
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil,
                       void (*child)() noexcept nogil)
    int pthread_mutex_init(pthread_mutex_t* mutex, void* attributes)
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_trylock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)
    int pthread_cond_init(pthread_cond_t* condition, void* attributes)
    int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex)
    int pthread_cond_broadcast(pthread_cond_t* condition)
    int pthread_rwlock_init(pthread_rwlock_t* lock, void* attributes)
    int pthread_rwlock_rdlock(pthread_rwlock_t* lock)
    int pthread_rwlock_wrlock(pthread_rwlock_t* lock)
    int pthread_rwlock_unlock(pthread_rwlock_t* lock)
    void lock_briefly(pthread_rwlock_t* lock, bint exclusive)
