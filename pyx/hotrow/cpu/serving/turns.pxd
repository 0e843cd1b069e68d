"""Lets request threads pass the GIL to each other without sleeping.

A thread that finds the GIL taken sleeps, and waking it takes as long as a small request. Between two requests a thread
holds the GIL only briefly, so one that has just seen another go back to Python spins until that one returns. This is
only a hint: the GIL is taken as ever, and a wait ends by itself.
"""

from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from * nogil:
    """
    static int64_t turn_began __attribute__((aligned(64)));
    #define load_turn() __atomic_load_n(&turn_began, __ATOMIC_RELAXED)
    #define replace_turn(seen, time) __sync_bool_compare_and_swap(&turn_began, seen, time)
    #define end_turn() __atomic_store_n(&turn_began, 0, __ATOMIC_RELAXED)
    """
    int64_t load_turn()
    bint replace_turn(int64_t seen, int64_t time)
    void end_turn()  # just after releasing the GIL

cdef enum:
    LONGEST_TURN = 30_000  # nanoseconds; about what sleeping would cost


cdef inline int64_t _now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * <int64_t>1_000_000_000 + time.tv_nsec


cdef inline void await_turn() noexcept nogil:
    """Just before taking the GIL again."""
    cdef int64_t began, now = _now(), deadline = now + LONGEST_TURN
    while now < deadline:
        began = load_turn()
        if now >= began + LONGEST_TURN and replace_turn(began, now):
            return
        now = _now()
