cimport cython


cdef extern from * nogil:
    """
    #include <pthread.h>
    #ifndef __GLIBC__
    #define pthread_rwlockattr_setkind_np(attributes, kind)
    #endif
    static inline void make_rwlock(pthread_rwlock_t* lock) {
        pthread_rwlockattr_t attributes;
        pthread_rwlockattr_init(&attributes);
        pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
        pthread_rwlock_init(lock, &attributes);
        pthread_rwlockattr_destroy(&attributes);
    }
    """
    ctypedef struct RWLock "pthread_rwlock_t":
        pass
    # A waiting writer keeps new readers out, so that a stream of lookups cannot starve it.
    void make_rwlock(RWLock* lock)
    int lock_shared "pthread_rwlock_rdlock"(RWLock* lock)
    int lock_exclusive "pthread_rwlock_wrlock"(RWLock* lock)
    int try_shared "pthread_rwlock_tryrdlock"(RWLock* lock)
    int try_exclusive "pthread_rwlock_trywrlock"(RWLock* lock)
    int unlock "pthread_rwlock_unlock"(RWLock* lock)


@cython.final
cdef class Gate:
    cdef RWLock lock
    cdef unsigned long writer  # the thread that is inside, if `depth`
    cdef int depth

    cdef inline bint _is_mine(self) noexcept
    # What this thread must take, shared, in order to read; NULL if it is inside already.
    cdef RWLock* lock_for_reading(self) noexcept
