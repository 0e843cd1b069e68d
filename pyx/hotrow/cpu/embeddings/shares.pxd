"""A loop that is static while the threads keep pace, and dynamic when they do not.

A step passes over a batch several times. Giving a thread the same share of it in each pass keeps the ids, the groups
and the popular rows in that thread's cache, and keeps neighbours from writing to the same lines.
"""

from libc.stdint cimport int64_t

from hotrow.cpu.runtime.rounding cimport share_start
from hotrow.cpu.runtime.threads cimport Task, for_each_static


cdef extern from * nogil:
    int __ATOMIC_RELAXED
    int64_t __atomic_fetch_add(int64_t* counter, int64_t amount, int order)
    int64_t __atomic_load_n(int64_t* counter, int order)

cdef enum:
    MOST_SHARES = 256

cdef struct ThreadShare:
    int64_t next
    int64_t end
    char apart[48]  # a cache line each

cdef struct SharedLoop:
    Task task
    void* job
    int team
    ThreadShare* shares


cdef inline void _work_then_help(void* given, int64_t own, int worker) noexcept nogil:
    cdef SharedLoop loop = (<SharedLoop*>given)[0]
    cdef ThreadShare* share
    cdef int64_t turn, item
    for turn in range(loop.team):
        share = loop.shares + (own + turn) % loop.team
        while __atomic_load_n(&share.next, __ATOMIC_RELAXED) < share.end:
            item = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED)
            if item < share.end:
                loop.task(loop.job, item, worker)


cdef inline void for_each_in_shares(Task task, void* job, int64_t items, int team) noexcept nogil:
    cdef ThreadShare shares[MOST_SHARES]
    cdef SharedLoop loop = SharedLoop(task, job, min(team, <int>MOST_SHARES) if items > 1 else 1, &shares[0])
    cdef int share
    for share in range(loop.team):
        shares[share].next = share_start(items, loop.team, share)
        shares[share].end = share_start(items, loop.team, share + 1)
    for_each_static(_work_then_help, &loop, loop.team, loop.team)
