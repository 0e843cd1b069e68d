"""A loop that is static while the threads keep pace, and dynamic when they do not.

A step passes over a batch several times. Giving a thread the same portion of it in each pass keeps the ids, the groups
and the popular rows in that thread's cache, and keeps neighbours from writing to the same CPU cache lines.
"""

from libc.stdint cimport int64_t

from hotrow.cpu.runtime.rounding cimport portion_start
from hotrow.cpu.runtime.threads cimport Task, for_each_static


cdef extern from * nogil:
    int __ATOMIC_RELAXED
    int64_t __atomic_fetch_add(int64_t* counter, int64_t amount, int order)
    int64_t __atomic_load_n(int64_t* counter, int order)

cdef enum:
    MOST_PORTIONS = 256

cdef struct Portion:
    int64_t next
    int64_t end
    char apart[48]  # a CPU cache line each

cdef struct Loop:
    Task task
    void* job
    int team
    Portion* portions


cdef inline void _work_then_help(void* given, int64_t own, int worker) noexcept nogil:
    cdef Loop loop = (<Loop*>given)[0]
    cdef Portion* portion
    cdef int64_t turn, item
    for turn in range(loop.team):
        portion = loop.portions + (own + turn) % loop.team
        while __atomic_load_n(&portion.next, __ATOMIC_RELAXED) < portion.end:
            item = __atomic_fetch_add(&portion.next, 1, __ATOMIC_RELAXED)
            if item < portion.end:
                loop.task(loop.job, item, worker)


cdef inline void for_each_in_portions(Task task, void* job, int64_t items, int team) noexcept nogil:
    cdef Portion portions[MOST_PORTIONS]
    cdef Loop loop = Loop(task, job, min(team, <int>MOST_PORTIONS) if items > 1 else 1, &portions[0])
    cdef int portion
    for portion in range(loop.team):
        portions[portion].next = portion_start(items, loop.team, portion)
        portions[portion].end = portion_start(items, loop.team, portion + 1)
    for_each_static(_work_then_help, &loop, loop.team, loop.team)
