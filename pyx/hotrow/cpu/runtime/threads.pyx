"""The thread-count policy, and the loops through which every driver divides its work.

A team waits for its last member, and libgomp's threads spin while they wait. So where other threads want the same
cores, each loop can cost a time slice. The loops measure these stalls, and teams shrink for as long as that is cheaper.
"""

import operator
import os
import threading

cimport cython
cimport openmp
from cpython.pythread cimport PyThread_get_thread_ident
from cython.parallel cimport parallel
from libc.stdint cimport int64_t, intptr_t
from posix.unistd cimport usleep

from hotrow.arrays import loaded_torch
from hotrow.cpu.runtime.parking import team_to_park
from hotrow.cpu.runtime.quota import counts_over_quota


cdef extern from * nogil:
    """
    #define add_atomically(total, amount) __atomic_fetch_add(total, amount, __ATOMIC_RELAXED)
    #define take_atomically(total) __atomic_exchange_n(total, 0, __ATOMIC_RELAXED)
    """
    # Both return the value from before.
    int64_t add_atomically(int64_t* total, int64_t amount)
    int64_t take_atomically(int64_t* total)


cdef extern from "<pthread.h>" nogil:
    """
    /* Cython's `parallel` asks Python about the GIL, which is not safe once the interpreter has ended. */
    static void start_idle_team(int size) {
        #pragma omp parallel num_threads(size)
        __asm__ volatile("");
    }
    """
    void start_idle_team(int size)
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t* thread, const void* attributes, void* (*run)(void*) noexcept nogil, void* argument)
    int pthread_detach(pthread_t thread)


cdef extern from "hotrow/cpu/runtime/stalls.h" nogil:
    const int64_t SHORTEST_STALL
    int64_t wall_time()
    bint is_new_thread()
    int64_t begin_work()
    int64_t end_work(int64_t began)


cdef enum:
    SLEEPING_TEAM_GRAINS = 32
    MOST_THREADS = 1024
    PARKED_MICROSECONDS = 500_000

# In nanoseconds.
cdef enum:
    LONGEST_STALL = 6_000_000  # more is not counted: one pause proves nothing, and long loops do not collapse
    BEARABLE_LOSS = 16_000_000
    SHORTEST_HOLD = 30_000_000
    LONGEST_HOLD = 1_000_000_000

MAX_THREADS = MOST_THREADS


@cython.final
cdef class TeamLimit:
    """Falls when stalls have cost more than the threads gained, and rises again after a hold.

    Only trying shows whether the cores are free again. So a try that fails ends early, and doubles the next hold.
    """

    cdef int limit
    cdef int64_t loss, hold, hold_ends, last_stall
    cdef bint holding  # the limit's last move was a fall

    def __cinit__(self):
        self.limit, self.hold = MOST_THREADS, SHORTEST_HOLD

    cpdef int allowed(self, int most, int64_t now) noexcept:
        if self.limit < most and now >= self.hold_ends:
            self.limit = MOST_THREADS if 2 * self.limit >= most else 2 * self.limit
            self.loss, self.last_stall, self.hold_ends = BEARABLE_LOSS, now, now + SHORTEST_HOLD
            self.holding = False
        return min(self.limit, most)

    cpdef void note_stalls(self, int most, int64_t now, int64_t stalled, int64_t worked, double late_fraction) noexcept:
        """Since the last call, teams have `worked` and `stalled` that long, and `late_fraction` of a team was late."""
        cdef int current = min(self.limit, most)
        # Half the threads would have taken at least half as long again. Rare stalls are forgotten.
        self.loss = max(self.loss - worked // 2 - (now - self.last_stall) // 100, 0) + stalled
        self.last_stall = now
        if self.loss < BEARABLE_LOSS or current == 1:
            return
        if not self.holding:
            self.hold = min(2 * self.hold, LONGEST_HOLD) if now < self.hold_ends + 4 * SHORTEST_HOLD else SHORTEST_HOLD
        self.limit = max(<int>(current * (1 - late_fraction)), (current + 1) // 2)
        self.loss, self.hold_ends, self.holding = BEARABLE_LOSS // 2, now + self.hold, True


cdef struct Loop:
    Task task
    void* job
    int64_t items, started
    bint dynamic
    char[64] apart  # what is written has another CPU cache line
    int64_t next_item, stalled, late_members, new_members


# What the loops of all threads have added up. `team_size` takes the rest once there is a stall.
cdef int64_t _busy_threads = 0, _worked = 0, _stalled = 0, _late_members = 0, _members = 0

cdef TeamLimit _limit = TeamLimit()
cdef dict _over_quota = counts_over_quota()
cdef int _chosen = 0
cdef bint _forked = False
cdef unsigned long _main_thread = threading.main_thread().ident
cdef object _torch = None
cdef int64_t _parked = 0  # 1 while a team is parked, or is being started
cdef int64_t _shrunk_calls = 0  # since the parked team last looked
cdef int64_t _next_parking = 0  # no team is started before this time


def _after_fork():
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_after_fork)


cpdef int get_num_threads() except -1:
    """Returns the most threads that one call uses.

    Unless `set_num_threads` has set it, that is torch's count when torch is loaded, and otherwise OpenMP's. Where that
    count is only their default, a CPU quota caps it. In a forked child it is 1, because OpenMP would hang there.
    """
    global _torch
    if _forked:
        return 1
    if _chosen:
        return _chosen
    _torch = _torch or loaded_torch()
    count = openmp.omp_get_max_threads() if _torch is None else _torch.get_num_threads()
    return _over_quota.get(count, count)


def set_num_threads(n):
    """Sets the most threads that one call uses, for the whole process.

    By default hotrow uses fewer threads while other work needs the cores, but a count that you set holds even then.
    None returns to the default, and reads the CPU quota again.
    """
    global _chosen, _limit, _over_quota
    if n is None:
        _limit, _over_quota = TeamLimit(), counts_over_quota()
        take_atomically(&_stalled)
    elif not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    _chosen = n or 0


cdef void* _stay_parked(void* team) noexcept nogil:
    """This thread's team sleeps until the thread ends. See parking.py."""
    start_idle_team(<intptr_t>team)
    while take_atomically(&_shrunk_calls):
        usleep(PARKED_MICROSECONDS)
    take_atomically(&_parked)
    return NULL


cdef int _park_a_team(int64_t now) except -1:
    """Only the parked thread runs without the GIL, and it only clears flags. It is unknown to Python, even at exit."""
    global _next_parking, _parked
    add_atomically(&_shrunk_calls, 1)
    if now < _next_parking or add_atomically(&_parked, 0):
        return 0
    _next_parking = now + LONGEST_HOLD
    cdef intptr_t team = team_to_park(_torch.get_num_threads(), openmp.omp_get_num_procs())
    cdef pthread_t thread
    if team and not _parked:
        _parked = 1
        if pthread_create(&thread, NULL, _stay_parked, <void*>team) == 0:
            pthread_detach(thread)
        else:
            _parked = 0
    return 0


cpdef int usable_threads() except -1:
    """`get_num_threads`, or fewer while teams have been kept waiting for cores."""
    cdef int most = get_num_threads()
    if _chosen or most == 1:
        return most
    cdef int64_t now = wall_time()
    cdef double late_members
    if _stalled:
        late_members = max(take_atomically(&_late_members), 1)
        _limit.note_stalls(most, now, take_atomically(&_stalled), take_atomically(&_worked),
                           late_members / max(take_atomically(&_members), late_members))
    cdef int allowed = _limit.allowed(most, now)
    if allowed < most and _torch is not None:
        _park_a_team(now)
    return allowed


cdef int team_size(double work, double grain) except -1:
    # Each calling thread has a team of its own. Once teams outnumber the cores, libgomp's idle threads sleep where they
    # would spin, and waking them takes tens of microseconds: so other threads than the main one do short work serially.
    if <unsigned long>PyThread_get_thread_ident() != _main_thread:
        grain *= SLEEPING_TEAM_GRAINS
    if work < 2 * grain:
        return 1
    # Calls from several Python threads share the limit, or each would start a whole team on the same cores.
    return <int>max(min(work / grain, <double>(usable_threads() - add_atomically(&_busy_threads, 0))), 1.0)


cdef void _take_part(Loop* loop) noexcept nogil:
    cdef int worker = openmp.omp_get_thread_num(), team = openmp.omp_get_num_threads()
    cdef int64_t item, each = loop.items // team, spare = loop.items % team
    if is_new_thread():
        add_atomically(&loop.new_members, 1)
    cdef int64_t began = begin_work()
    if loop.dynamic:
        item = add_atomically(&loop.next_item, 1)
        while item < loop.items:
            loop.task(loop.job, item, worker)
            item = add_atomically(&loop.next_item, 1)
    else:
        for item in range(worker * each + min(worker, spare), (worker + 1) * each + min(worker + 1, spare)):
            loop.task(loop.job, item, worker)
    cdef int64_t stalled = began - loop.started + end_work(began)
    if stalled >= SHORTEST_STALL:
        add_atomically(&loop.stalled, stalled)
        add_atomically(&loop.late_members, 1)


cdef void _run_on_team(Task task, void* job, int64_t items, int team, bint dynamic) noexcept nogil:
    cdef Loop loop
    loop.task, loop.job, loop.items, loop.dynamic, loop.started = task, job, items, dynamic, wall_time()
    loop.next_item = loop.stalled = loop.late_members = loop.new_members = 0
    with parallel(num_threads=team):
        _take_part(&loop)
    cdef int64_t stalled = loop.stalled // max(loop.late_members, 1)
    add_atomically(&_worked, wall_time() - loop.started - stalled)
    if stalled and not loop.new_members:  # starting threads takes as long as a stall
        add_atomically(&_late_members, loop.late_members)
        add_atomically(&_members, team)
        add_atomically(&_stalled, min(stalled, LONGEST_STALL))


cdef inline void _run_loop(Task task, void* job, int64_t items, int team, bint dynamic) noexcept nogil:
    cdef int64_t item
    add_atomically(&_busy_threads, team)
    if team <= 1 or items <= 1:  # even a team of one costs an allocation
        for item in range(items):
            task(job, item, 0)
    else:
        _run_on_team(task, job, items, team, dynamic)
    add_atomically(&_busy_threads, -team)


cdef void for_each(Task task, void* job, int64_t items, int team) noexcept nogil:
    _run_loop(task, job, items, team, True)


cdef void for_each_static(Task task, void* job, int64_t items, int team) noexcept nogil:
    _run_loop(task, job, items, team, False)
