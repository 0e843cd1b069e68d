"""Searching and ranking the sets of the row cache.

A probe is two dependent reads from memory: the set's tags, then the one slot that they point to. So a span is probed in
three stages, BURST ids at a time, each of which prefetches what the next one reads. Prefetches come in bursts because
one that misses the TLB holds up the instructions behind it, and only those that are close together wait together.

Until the cache is full, nearly every row is in its preferred group of slots. A first pass looks only there, with one
read, and leaves few ids for the tags.

Atomic locking is put off and done for several slots together, because it waits for the memory accesses around it.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from hotrow.cpu.cache.slots cimport (ALREADY_MINE, COST_OF_LOCKED, FIRST_LOCK, GROUP_WAYS, MOST_WAYS, SLOT_READY,
                                     SPAN_IDS, Bank, Finding, Probing, Slot, Span, cache_tag, fetch_soon,
                                     is_locked_by, line_of, lock_slot, lock_slot_undisturbed, ranked_way, slot_cost,
                                     slot_rank, slots_of, spot_in, spot_set, spot_way, tags_of, word_load)


cdef extern from "hotrow/cpu/kernels/simd_sets.h" nogil:
    uint32_t equal_tags(const uint16_t* tags, uint16_t tag)
    int lowest_bit "__builtin_ctzll"(uint64_t mask)
    int bits_set "__builtin_popcountll"(uint64_t mask)

cdef enum:
    BURST = 16
    LOCKED_AT_ONCE = 32

cdef struct Probe:
    # A span's probe. These copies stay in registers across the atomic operations.
    Bank bank
    uint64_t first_key
    const int64_t* ids
    int64_t* places
    const uint64_t* spots
    uint32_t now
    uint64_t use
    Finding* hits
    int64_t hit_count
    int64_t newly_locked
    Slot** found  # and not yet locked
    int64_t found_count


cdef inline uint64_t candidates(const Bank* bank, int64_t set_number, uint16_t tag) noexcept nogil:
    return equal_tags(tags_of(bank, set_number), tag) & ((<uint64_t>1 << bank.ways) - 1)


cdef int find_way(const Bank* bank, int64_t set_number, uint64_t key) noexcept nogil:
    cdef uint64_t ways = candidates(bank, set_number, cache_tag(key))
    while ways:
        if slots_of(bank, set_number)[lowest_bit(ways)].key == key:
            return lowest_bit(ways)
        ways &= ways - 1
    return -1


cdef int used_ways(const Bank* bank, int64_t set_number) noexcept nogil:
    return bank.ways - bits_set(candidates(bank, set_number, 0))


cdef int cheapest_way(const Slot* slots, int ways, uint32_t clock, int patience, int preferred) noexcept nogil:
    cdef uint64_t best = COST_OF_LOCKED * MOST_WAYS
    cdef int way
    for way in range(preferred, min(ways, preferred + GROUP_WAYS)):
        if slot_cost(slots[way].state, clock, patience) == 0:  # so the others need no reading
            return way
    for way in range(ways):
        best = min(best, slot_rank(slots[way].state, clock, patience, way, preferred))
    return ranked_way(best, preferred)


cdef inline void _lock_found(Probe* probe) noexcept nogil:
    cdef int64_t i
    cdef int locked
    for i in range(probe.found_count):
        locked = lock_slot(probe.found[i], probe.now, probe.use)
        probe.hits[probe.hit_count].hit = probe.found[i]
        probe.hit_count += locked != ALREADY_MINE
        probe.newly_locked += locked == FIRST_LOCK
    probe.found_count = 0


cdef inline void _hit(Probe* probe, int64_t i, Slot* slot, uint64_t state, bint undisturbed) noexcept nogil:
    probe.places[i] = <int64_t>line_of(&probe.bank, spot_set(probe.spots[i]), state)
    if undisturbed:
        probe.newly_locked += lock_slot_undisturbed(slot, probe.now, probe.use) == FIRST_LOCK
        probe.hits[probe.hit_count].hit = slot
        probe.hit_count += 1
    else:
        probe.found[probe.found_count] = slot
        probe.found_count += not is_locked_by(state, probe.now)
        if probe.found_count == LOCKED_AT_ONCE:
            _lock_found(probe)


cdef inline int64_t _probe_groups(Probe* probe, int64_t count, uint16_t* left, bint undisturbed) noexcept nogil:
    """Lists in `left` the ids that are not hits in their preferred groups, and returns their number."""
    cdef Slot* groups[SPAN_IDS]
    cdef int64_t i, first = 0, left_count = 0
    cdef uint64_t key, state
    cdef Slot* slot
    for i in range(count):
        groups[i] = slots_of(&probe.bank, spot_set(probe.spots[i])) + spot_way(probe.spots[i], MOST_WAYS)
    while first < count + BURST:
        for i in range(first, min(first + BURST, count)):
            fetch_soon(groups[i])
        for i in range(max(first - BURST, 0), min(first, count)):
            key, slot = probe.first_key + <uint64_t>probe.ids[i], groups[i]
            slot += (slot[1].key == key) | 2 * (slot[2].key == key) | 3 * (slot[3].key == key)
            state = word_load(&slot.state)
            if slot.key == key and state & SLOT_READY and probe.ids[i] >= 0:
                _hit(probe, i, slot, state, undisturbed)
            else:
                left[left_count] = i
                left_count += 1
        first += BURST
    return left_count


cdef inline int64_t _probe_tags(Probe* probe, const Bank* bank, int64_t count, uint16_t* left,
                                bint undisturbed) noexcept nogil:
    """Leaves in `left` those of its ids that miss, and returns their number."""
    cdef uint8_t ways[SPAN_IDS]
    cdef int64_t i, turn, set_number, first = 0, misses = 0
    cdef uint64_t key, state
    cdef int way
    cdef Slot* slots
    while first < count + 2 * BURST:
        for turn in range(first, min(first + BURST, count)):
            fetch_soon(tags_of(&probe.bank, spot_set(probe.spots[left[turn]])))
        for turn in range(max(first - BURST, 0), min(first, count)):
            i = left[turn]
            key, set_number = probe.first_key + <uint64_t>probe.ids[i], spot_set(probe.spots[i])
            ways[i] = lowest_bit(candidates(&probe.bank, set_number, cache_tag(key)) | <uint64_t>1 << MOST_WAYS)
            fetch_soon(slots_of(&probe.bank, set_number) + (ways[i] & (MOST_WAYS - 1)))
        for turn in range(max(first - 2 * BURST, 0), min(first - BURST, count)):
            i = left[turn]
            if probe.ids[i] < 0:
                probe.places[i] = -1
                continue
            key, set_number = probe.first_key + <uint64_t>probe.ids[i], spot_set(probe.spots[i])
            slots, way = slots_of(&probe.bank, set_number), ways[i]
            if way == MOST_WAYS:
                way = -1
            elif slots[way].key != key:
                way = find_way(bank, set_number, key)
            state = word_load(&slots[way].state) if way >= 0 else 0
            if state & SLOT_READY:
                _hit(probe, i, slots + way, state, undisturbed)
            else:
                left[misses] = i
                misses += 1
        first += BURST
    return misses


cdef inline void _lock_hits(const Probing* probing, const Bank* bank, uint64_t first_key, Span* span,
                            bint undisturbed) noexcept nogil:
    cdef uint64_t spots[SPAN_IDS]
    cdef uint16_t left[SPAN_IDS]
    cdef Slot* found[LOCKED_AT_ONCE]
    cdef Probe probe = Probe(bank[0], first_key, probing.ids + span.start, probing.places + span.start, &spots[0],
                             probing.now, probing.use, probing.findings + span.start, 0, 0, &found[0], 0)
    cdef int64_t i, count = span.stop - span.start, samples = 0
    for i in range(count):
        spots[i] = spot_in(&probe.bank, first_key + <uint64_t>probe.ids[i])
        if spot_set(spots[i]) < probe.bank.sampled_sets and probe.ids[i] >= 0:
            probing.sampled[span.start + samples] = i
            samples += 1
    if probing.guesses and bank.ways == MOST_WAYS:
        count = _probe_groups(&probe, count, left, undisturbed)
    else:
        for i in range(count):
            left[i] = i
    count = _probe_tags(&probe, bank, count, left, undisturbed)
    _lock_found(&probe)
    for i in range(count):
        probing.findings[span.stop - 1 - i].missed_position = span.start + left[i]
    span.hits, span.misses, span.newly_locked, span.samples = probe.hit_count, count, probe.newly_locked, samples


cdef void lock_hits(const Probing* probing, const Bank* bank, uint64_t first_key, Span* span) noexcept nogil:
    if probing.undisturbed:
        _lock_hits(probing, bank, first_key, span, True)
    else:
        _lock_hits(probing, bank, first_key, span, False)


cdef Kernels kernels = Kernels(lock_hits, find_way, cheapest_way, used_ways)
table = PyCapsule_New(&kernels, NULL, NULL)
