"""Searching and ranking the sets of the row cache.

A probe is two dependent reads from memory: the set's tags, then the one slot that they point to. So a span is probed in
passes over a block of ids, each of which prefetches what the next one reads. Atomic locking comes last, because
it waits for the memory accesses around it.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from hotrow.cpu.cache.slots cimport (ALREADY_MINE, COST_OF_LOCKED, FIRST_LOCK, MOST_WAYS, SLOT_READY, Bank, Finding,
                                     Slot, Span, cache_set, cache_tag, fetch_soon, line_at, lock_slot,
                                     lock_slot_undisturbed, slot_rank, slots_of, tags_of, word_load)


cdef extern from "hotrow/cpu/kernels/simd_sets.h" nogil:
    uint32_t equal_tags(const uint16_t* tags, uint16_t tag)
    int lowest_bit "__builtin_ctzll"(uint64_t mask)

cdef enum:
    BLOCK = 256


cdef inline uint64_t candidates(const Bank* bank, int64_t set_number, uint16_t tag) noexcept nogil:
    return equal_tags(tags_of(bank, set_number), tag) & ((<uint64_t>1 << bank.ways) - 1)


cdef int find_way(const Bank* bank, int64_t set_number, uint64_t key) noexcept nogil:
    cdef uint64_t ways = candidates(bank, set_number, cache_tag(key))
    while ways:
        if slots_of(bank, set_number)[lowest_bit(ways)].key == key:
            return lowest_bit(ways)
        ways &= ways - 1
    return -1


cdef int cheapest_way(const Slot* slots, int ways, uint32_t clock) noexcept nogil:
    cdef uint64_t locked = COST_OF_LOCKED * MOST_WAYS, best = locked
    cdef int way
    for way in range(ways):
        best = min(best, slot_rank(slots[way].state, clock, way))
    return -1 if best == locked else <int>(best % MOST_WAYS)


cdef void lock_hits(const Bank* shared_bank, uint64_t first_key, const int64_t* ids, uint32_t now, bint undisturbed,
                    Span* span, int64_t* places, Finding* findings) noexcept nogil:
    cdef Bank bank = shared_bank[0]  # a copy stays in registers across the atomic operations
    cdef int64_t sets[BLOCK]
    cdef int ways[BLOCK]
    cdef uint16_t tags[BLOCK]
    cdef Slot* found[BLOCK]
    cdef int64_t first = span.start, stop = span.stop, hit = first, miss = stop, newly_locked = 0, count, hits, i
    cdef uint64_t key
    cdef int way, locked
    cdef Slot* slot
    while first < stop:
        count, hits = min(<int64_t>BLOCK, stop - first), 0
        for i in range(count):
            key = first_key + <uint64_t>ids[first + i]
            sets[i] = cache_set(key, bank.sets, bank.window_bits)
            tags[i] = cache_tag(key)
            fetch_soon(tags_of(&bank, sets[i]))
        for i in range(count):
            ways[i] = lowest_bit(candidates(&bank, sets[i], tags[i]) | <uint64_t>1 << MOST_WAYS)
            fetch_soon(slots_of(&bank, sets[i]) + (ways[i] & (MOST_WAYS - 1)))
        for i in range(count):
            if ids[first + i] < 0:
                places[first + i] = -1
                continue
            key = first_key + <uint64_t>ids[first + i]
            way = ways[i]
            if way == MOST_WAYS:
                way = -1
            elif slots_of(&bank, sets[i])[way].key != key:
                way = find_way(shared_bank, sets[i], key)
            slot = slots_of(&bank, sets[i]) + way
            if way < 0 or not word_load(&slot.state) & SLOT_READY:
                miss -= 1
                findings[miss].missed_position = first + i
                continue
            places[first + i] = <int64_t>line_at(&bank, sets[i], way)
            if undisturbed:
                newly_locked += lock_slot_undisturbed(slot, now) == FIRST_LOCK
                findings[hit].hit = slot
                hit += 1
            else:
                found[hits] = slot
                hits += 1
        for i in range(hits):
            locked = lock_slot(found[i], now)
            findings[hit].hit = found[i]
            hit += locked != ALREADY_MINE
            newly_locked += locked == FIRST_LOCK
        first += count
    span.hits = hit - span.start
    span.misses = stop - miss
    span.newly_locked = newly_locked


cdef Kernels kernels = Kernels(lock_hits, find_way, cheapest_way)
table = PyCapsule_New(&kernels, NULL, NULL)
