"""Lets request threads pass the GIL to each other without sleeping.

A thread that finds the GIL taken sleeps, and waking it takes longer than a small request. Between two requests a thread
holds the GIL only briefly, so one that has just seen another go back to Python spins until that one returns. This is
only a hint: the GIL is taken as ever, and a wait ends by itself.
"""

from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from * nogil:
    """
    static int64_t turn_began __attribute__((aligned(64)));
    #define load_turn() __atomic_load_n(&turn_began, __ATOMIC_RELAXED)
    #define swap_turn(time) __atomic_exchange_n(&turn_began, time, __ATOMIC_RELAXED)
    """
    int64_t load_turn()
    int64_t swap_turn(int64_t time)

cdef enum:
    LONGEST_TURN = 15_000  # nanoseconds; about what sleeping would cost


cdef inline int64_t _now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * <int64_t>1_000_000_000 + time.tv_nsec


cdef inline void end_turn() noexcept nogil:
    """Just after releasing the GIL."""
    swap_turn(0)


cdef inline void await_turn() noexcept nogil:
    """Just before taking it again."""
    cdef int64_t now = _now(), deadline = now + LONGEST_TURN
    while now < min(load_turn() + LONGEST_TURN, deadline):
        now = _now()
    swap_turn(now)
