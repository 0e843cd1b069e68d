"""Searching and ranking the sets of the row cache.

A probe is two dependent reads from memory: the set's tags, then the one slot that they point to. So a span is probed in
three stages, AHEAD ids apart, each of which prefetches what the next one reads. Atomic locking is put off and done for
several slots together, because it waits for the memory accesses around it.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from hotrow.cpu.cache.slots cimport (ALREADY_MINE, COST_OF_LOCKED, FIRST_LOCK, MOST_WAYS, SLOT_READY, SPAN_IDS, Bank,
                                     Finding, Slot, Span, cache_set, cache_tag, fetch_soon, is_locked_by, line_at,
                                     lock_slot, lock_slot_undisturbed, slot_rank, slots_of, tags_of, word_load)


cdef extern from "hotrow/cpu/kernels/simd_sets.h" nogil:
    uint32_t equal_tags(const uint16_t* tags, uint16_t tag)
    int lowest_bit "__builtin_ctzll"(uint64_t mask)

cdef enum:
    LOW_WAYS = 4
    AHEAD = 48
    LOCKED_AT_ONCE = 32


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
    for way in range(min(ways, LOW_WAYS)):
        if slot_rank(slots[way].state, clock, way) < MOST_WAYS:  # it costs nothing, so the others need no reading
            return way
    for way in range(ways):
        best = min(best, slot_rank(slots[way].state, clock, way))
    return -1 if best == locked else <int>(best % MOST_WAYS)


cdef inline void _lock_found(Slot** found, int64_t count, uint32_t now, Span* span, Finding* findings) noexcept nogil:
    cdef int64_t i, hit = span.start + span.hits, newly_locked = 0
    cdef int locked
    for i in range(count):
        locked = lock_slot(found[i], now)
        findings[hit].hit = found[i]
        hit += locked != ALREADY_MINE
        newly_locked += locked == FIRST_LOCK
    span.hits = hit - span.start
    span.newly_locked += newly_locked


cdef inline void _lock_hits(const Bank* shared_bank, uint64_t first_key, const int64_t* ids, uint32_t now,
                            bint undisturbed, Span* given, int64_t* places, Finding* findings) noexcept nogil:
    cdef Bank bank = shared_bank[0]  # copies stay in registers across the atomic operations
    cdef Span span = Span(given.start, given.stop, 0, 0, 0, given.table)
    cdef uint32_t sets[SPAN_IDS]
    cdef uint16_t tags[SPAN_IDS]
    cdef uint8_t ways[SPAN_IDS]
    cdef Slot* found[LOCKED_AT_ONCE]
    cdef int64_t count = span.stop - span.start, waiting = 0, i, turn
    cdef uint64_t state
    cdef int way
    cdef Slot* slot
    ids, places = ids + span.start, places + span.start
    for i in range(count):
        sets[i] = cache_set(first_key + <uint64_t>ids[i], bank.sets, bank.window_bits)
        tags[i] = cache_tag(first_key + <uint64_t>ids[i])
    for turn in range(count + 2 * AHEAD):
        if turn < count:
            fetch_soon(tags_of(&bank, sets[turn]))
        i = turn - AHEAD
        if 0 <= i < count:
            ways[i] = lowest_bit(candidates(&bank, sets[i], tags[i]) | <uint64_t>1 << MOST_WAYS)
            fetch_soon(slots_of(&bank, sets[i]) + (ways[i] & (MOST_WAYS - 1)))
        i -= AHEAD
        if i < 0:
            continue
        if ids[i] < 0:
            places[i] = -1
            continue
        way = ways[i]
        if way == MOST_WAYS:
            way = -1
        elif slots_of(&bank, sets[i])[way].key != first_key + <uint64_t>ids[i]:
            way = find_way(shared_bank, sets[i], first_key + <uint64_t>ids[i])
        slot = slots_of(&bank, sets[i]) + way
        state = word_load(&slot.state) if way >= 0 else 0
        if not state & SLOT_READY:
            span.misses += 1
            findings[span.stop - span.misses].missed_position = span.start + i
            continue
        places[i] = <int64_t>line_at(&bank, sets[i], way)
        if undisturbed:
            span.newly_locked += lock_slot_undisturbed(slot, now) == FIRST_LOCK
            findings[span.start + span.hits].hit = slot
            span.hits += 1
            continue
        found[waiting] = slot
        waiting += not is_locked_by(state, now)
        if waiting == LOCKED_AT_ONCE:
            _lock_found(found, waiting, now, &span, findings)
            waiting = 0
    _lock_found(found, waiting, now, &span, findings)
    given[0] = span


cdef void lock_hits(const Bank* bank, uint64_t first_key, const int64_t* ids, uint32_t now, bint undisturbed,
                    Span* span, int64_t* places, Finding* findings) noexcept nogil:
    if undisturbed:
        _lock_hits(bank, first_key, ids, now, True, span, places, findings)
    else:
        _lock_hits(bank, first_key, ids, now, False, span, places, findings)


cdef Kernels kernels = Kernels(lock_hits, find_way, cheapest_way)
table = PyCapsule_New(&kernels, NULL, NULL)
