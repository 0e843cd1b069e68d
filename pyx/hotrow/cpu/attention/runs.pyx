"""Divides a list of parts among threads in runs of falling cost.

In a long run a thread knows what it will do next, and can fetch that behind its arithmetic. The short runs at the end
even out whatever the estimated costs got wrong.
"""

cimport cython
from libc.stdint cimport int64_t

from hotrow.cpu.jagged.offsets cimport Part
from hotrow.cpu.runtime.pool cimport new_block
from hotrow.cpu.runtime.threads cimport for_each


cdef enum:
    MOST_ROUNDS = 6  # each has a run for every thread, and takes half of what is left; the last takes all
    LEAST_RUN_COST = 10_000

cdef struct Entry:
    const Part* part
    double cost_before
    double cost

cdef struct Schedule:
    const Entry* entries
    int64_t count
    int64_t pieces
    double cost
    int team
    int rounds
    PieceTask task
    const void* job


cdef int64_t _first_piece(const Schedule* schedule, int64_t run) noexcept nogil:
    cdef int64_t round = run // schedule.team, low = 0, high = schedule.count, middle
    if round == schedule.rounds:
        return schedule.count * schedule.pieces
    cdef double left = schedule.cost / (1 << round), taken = left if round == schedule.rounds - 1 else left / 2
    cdef double start = schedule.cost - left + taken * (run % schedule.team) / schedule.team
    while high - low > 1:
        middle = (low + high) // 2
        if schedule.entries[middle].cost_before <= start:
            low = middle
        else:
            high = middle
    cdef double fraction = min((start - schedule.entries[low].cost_before) / schedule.entries[low].cost, 1.0)
    return low * schedule.pieces + <int64_t>(fraction * schedule.pieces + 0.5)


cdef void _do_run(void* context, int64_t run, int worker) noexcept nogil:
    cdef const Schedule* schedule = <Schedule*>context
    cdef int64_t first = _first_piece(schedule, run), left = _first_piece(schedule, run + 1) - first
    if not left:
        return
    cdef const Entry* entry = schedule.entries + first // schedule.pieces
    cdef Piece piece, following = Piece(entry.part, first % schedule.pieces)
    while left:
        piece = following
        left -= 1
        following.index += 1
        if not left:
            following.part = NULL
        elif following.index == schedule.pieces:
            entry += 1
            following = Piece(entry.part, 0)
        schedule.task(schedule.job, piece, following, worker)


@cython.final
@cython.no_gc
cdef class Runs:
    cdef void add(self, const Part* part, double cost) noexcept:
        (<Entry*>self.memory.data)[self.count] = Entry(part, self.cost, cost)
        self.count += 1
        self.cost += cost

    cdef void run(self, PieceTask task, const void* job, int64_t pieces, int team) noexcept:
        cdef Schedule schedule = Schedule(<Entry*>self.memory.data, self.count, pieces, self.cost, team, 1, task, job)
        while team > 1 and schedule.rounds < MOST_ROUNDS and schedule.cost / team > LEAST_RUN_COST << schedule.rounds:
            schedule.rounds += 1
        if schedule.count and pieces:
            with nogil:
                for_each(_do_run, &schedule, schedule.rounds * team, team)
        self.count, self.cost = 0, 0


cdef Runs new_runs(int64_t most_parts):
    cdef Runs runs = Runs.__new__(Runs)
    runs.memory = new_block(most_parts * sizeof(Entry))
    return runs
