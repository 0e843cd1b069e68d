"""The thread-count policy, and the `prange` loops through which every driver divides its work."""

import operator
import os
import threading

cimport openmp
from cpython.pythread cimport PyThread_get_thread_ident
from cython.parallel cimport prange, threadid
from libc.stdint cimport int64_t

from hotrow.arrays import loaded_torch


cdef extern from * nogil:
    """
    static int busy_threads;
    #define add_busy(count) __atomic_add_fetch(&busy_threads, count, __ATOMIC_RELAXED)
    """
    int add_busy(int count)


cdef enum:
    SLEEPING_TEAM_GRAINS = 32

MAX_THREADS = 1024

cdef int _chosen = 0
cdef bint _forked = False
cdef unsigned long _main_thread = threading.main_thread().ident
cdef object _torch = None


def _after_fork():
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_after_fork)


cpdef int get_num_threads() except -1:
    """The most threads that one call uses. Unless set, it is torch's count when torch is loaded, else OpenMP's.

    In a forked child it is 1, because libgomp hangs there when it starts a team.
    """
    global _torch
    if _forked:
        return 1
    if _chosen:
        return _chosen
    _torch = _torch or loaded_torch()
    return openmp.omp_get_max_threads() if _torch is None else _torch.get_num_threads()


def set_num_threads(n):
    """Sets the most threads that one call uses, for the whole process; None returns to the default."""
    global _chosen
    if n is not None and not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    _chosen = n or 0


cdef int team_size(double work, double grain) except -1:
    # Each calling thread has a team of its own. Once teams outnumber the cores, libgomp's idle threads sleep where they
    # would spin, and waking them takes tens of microseconds: so other threads than the main one do short work serially.
    if <unsigned long>PyThread_get_thread_ident() != _main_thread:
        grain *= SLEEPING_TEAM_GRAINS
    if work < 2 * grain:
        return 1
    # Calls from several Python threads share the limit, or each would start a whole team on the same cores.
    return <int>max(min(work / grain, <double>(get_num_threads() - add_busy(0))), 1.0)


cdef inline void _run_loop(Task task, void* job, int64_t items, int team, bint dynamic) noexcept nogil:
    cdef int64_t item
    add_busy(team)
    if team <= 1 or items <= 1:  # even a team of one costs an allocation
        for item in range(items):
            task(job, item, 0)
    elif dynamic:
        for item in prange(items, num_threads=team, schedule="dynamic"):
            task(job, item, threadid())
    else:
        for item in prange(items, num_threads=team, schedule="static"):
            task(job, item, threadid())
    add_busy(-team)


cdef void for_each(Task task, void* job, int64_t items, int team) noexcept nogil:
    _run_loop(task, job, items, team, True)


cdef void for_each_static(Task task, void* job, int64_t items, int team) noexcept nogil:
    _run_loop(task, job, items, team, False)
