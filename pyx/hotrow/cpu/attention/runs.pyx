"""Deals a list of parts out to threads in runs of falling cost.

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

cdef struct Deal:
    const Entry* entries
    int64_t count
    int64_t pieces
    double cost
    int team
    int rounds
    PieceTask task
    const void* job


cdef int64_t _first_piece(const Deal* deal, int64_t run) noexcept nogil:
    cdef int64_t round = run // deal.team, low = 0, high = deal.count, middle
    if round == deal.rounds:
        return deal.count * deal.pieces
    cdef double left = deal.cost / (1 << round), taken = left if round == deal.rounds - 1 else left / 2
    cdef double start = deal.cost - left + taken * (run % deal.team) / deal.team
    while high - low > 1:
        middle = (low + high) // 2
        if deal.entries[middle].cost_before <= start:
            low = middle
        else:
            high = middle
    cdef double fraction = min((start - deal.entries[low].cost_before) / deal.entries[low].cost, 1.0)
    return low * deal.pieces + <int64_t>(fraction * deal.pieces + 0.5)


cdef void _do_run(void* context, int64_t run, int worker) noexcept nogil:
    cdef const Deal* deal = <Deal*>context
    cdef int64_t first = _first_piece(deal, run), left = _first_piece(deal, run + 1) - first
    if not left:
        return
    cdef const Entry* entry = deal.entries + first // deal.pieces
    cdef Piece piece, following = Piece(entry.part, first % deal.pieces)
    while left:
        piece = following
        left -= 1
        following.index += 1
        if not left:
            following.part = NULL
        elif following.index == deal.pieces:
            entry += 1
            following = Piece(entry.part, 0)
        deal.task(deal.job, piece, following, worker)


@cython.final
@cython.no_gc
cdef class Runs:
    cdef void add(self, const Part* part, double cost) noexcept:
        (<Entry*>self.memory.data)[self.count] = Entry(part, self.cost, cost)
        self.count += 1
        self.cost += cost

    cdef void run(self, PieceTask task, const void* job, int64_t pieces, int team) noexcept:
        cdef Deal deal = Deal(<Entry*>self.memory.data, self.count, pieces, self.cost, team, 1, task, job)
        while team > 1 and deal.rounds < MOST_ROUNDS and deal.cost / team > LEAST_RUN_COST << deal.rounds:
            deal.rounds += 1
        if deal.count and pieces:
            with nogil:
                for_each(_do_run, &deal, deal.rounds * team, team)
        self.count, self.cost = 0, 0


cdef Runs new_runs(int64_t most_parts):
    cdef Runs runs = Runs.__new__(Runs)
    runs.memory = new_block(most_parts * sizeof(Entry))
    return runs
