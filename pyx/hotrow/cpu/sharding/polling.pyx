"""Waits briefly without sleeping. Before Python 3.13, `os.sched_yield` would keep the GIL from other threads."""

from time import perf_counter


cdef extern from "<sched.h>" nogil:
    int sched_yield()


def poll(is_done, double seconds):
    """Returns once `is_done()`, or after so many seconds. Meanwhile any other thread may have the core."""
    cdef double end = perf_counter() + seconds
    while not is_done() and perf_counter() < end:
        with nogil:
            sched_yield()
