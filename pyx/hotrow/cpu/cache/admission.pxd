"""Makes the rows of the ids that an update has brought to their table's threshold.

An id without a row is never ready in the cache, so it is always among its batch's misses, and hits cost nothing here.
"""

from libc.stdint cimport int32_t, int64_t

from hotrow.cpu.cache.gate cimport lock_shared, unlock
from hotrow.cpu.cache.locking cimport LeasedRows, Miss
from hotrow.cpu.cache.slots cimport SLOT_ABSENT, SLOT_READY, Slot, fetch_soon, word_add, word_load
from hotrow.cpu.cache.transfer cimport Mover
from hotrow.cpu.cache.waiting cimport COUNTED_AT_ONCE, ENOUGH, LANES, Occurrence, Waiting
from hotrow.cpu.embeddings.rows cimport initialize_record
from hotrow.cpu.runtime.threads cimport for_each


cdef enum:
    COUNTS_PER_THREAD = 256

cdef struct Admitting:
    void* mover
    void* waiting
    LeasedRows* leased
    const int32_t* starts
    const int64_t* repeats
    int64_t repeat_count
    bint out_of_memory


cdef inline bint _is_absent(const Slot* slot) noexcept nogil:
    return slot != NULL and word_load(&slot.state) & SLOT_ABSENT != 0


cdef inline bint _count_repeats(Mover mover, Waiting waiting, const int64_t* repeats, int64_t count,
                                int lane) noexcept nogil:
    """Their ids are leased too, and are admitted from there."""
    cdef Occurrence seen[COUNTED_AT_ONCE]
    cdef const int64_t* repeat
    cdef char* record
    cdef int64_t i, listed = 0
    cdef bint counted = True
    lock_shared(&mover.directory.lock)
    for i in range(count):
        repeat = repeats + 3 * i
        if repeat[0] % LANES == lane and _is_absent(mover.directory.slot_of(repeat[0], repeat[1], &record)):
            seen[listed] = Occurrence(repeat[0], repeat[1], repeat[2])
            listed += 1
        if listed == COUNTED_AT_ONCE or i == count - 1:
            counted &= waiting.count(seen, listed, False)
            listed = 0
    unlock(&mover.directory.lock)
    return counted


cdef inline bint _admit_misses(Mover mover, LeasedRows* leased, Waiting waiting, const int32_t* starts,
                               int lane) noexcept nogil:
    cdef Occurrence seen[COUNTED_AT_ONCE]
    cdef const Miss* missed[COUNTED_AT_ONCE]
    cdef const Miss* miss
    cdef int64_t i, j, at, listed = 0
    for i in range(leased.miss_count):
        miss = leased.misses + min(i + 32, leased.miss_count - 1)
        fetch_soon(miss.slot if miss.table % LANES == lane else NULL)
        miss, at = leased.misses + i, leased.misses[i].position
        if miss.table % LANES == lane and _is_absent(miss.slot) and (starts == NULL or mover.specs[miss.table].trains):
            seen[listed] = Occurrence(miss.table, leased.ids[at], starts[at + 1] - starts[at] if starts else ENOUGH)
            missed[listed] = miss
            listed += 1
        if listed < COUNTED_AT_ONCE and i < leased.miss_count - 1:
            continue
        if not waiting.count(seen, listed, True):
            return False
        for j in range(listed):
            if seen[j].count == ENOUGH:
                initialize_record(mover.specs + seen[j].table, seen[j].id, <char*>leased.places[missed[j].position])
                word_add(&missed[j].slot.state, SLOT_READY - SLOT_ABSENT)
            else:
                leased.places[missed[j].position] = -1
        listed = 0
    waiting.end_update(lane)
    return True


cdef inline void _admit_lane(void* argument, int64_t lane, int worker) noexcept nogil:
    cdef Admitting* job = <Admitting*>argument
    if job.repeat_count and not _count_repeats(<Mover>job.mover, <Waiting>job.waiting, job.repeats, job.repeat_count,
                                               lane):
        job.out_of_memory = True
    elif not _admit_misses(<Mover>job.mover, job.leased, <Waiting>job.waiting, job.starts, lane):
        job.out_of_memory = True


cdef inline bint admit(Mover mover, LeasedRows* leased, Waiting waiting, const int32_t* starts, const int64_t* repeats,
                       int64_t repeat_count, int team) noexcept nogil:
    """As `Lease.admit`. Returns False when memory runs out."""
    cdef Admitting job = Admitting(<void*>mover, <void*>waiting, leased, starts, repeats, repeat_count, False)
    for_each(_admit_lane, &job, waiting.lanes, min(team, waiting.lanes))
    return not job.out_of_memory
