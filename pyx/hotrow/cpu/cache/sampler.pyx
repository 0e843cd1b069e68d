"""Learns from the rows of a few sets what suits the traffic. Both back ends feed it, and so decide alike.

No one patience suits all traffic: use counts save a fifth of the misses on steady Zipf ids, and can triple them on ids
that come and go. So each sampled set is simulated once for each of a few patiences, and the bank adopts the best.

It also counts how long each sampled row goes unused. `cache_planning.py` works out from that what lines a bank needs.
"""

cimport cython
from libc.math cimport exp2, log2
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, qsort

from hotrow.cpu.cache.gate cimport make_rwlock, try_exclusive, unlock
from hotrow.cpu.cache.slots cimport (SLOT_ONE_USE, SLOT_READY, cache_spot, cache_window_bits, forgotten_uses,
                                     halves_uses, is_stamped, slot_used, spot_set)
from hotrow.cpu.kernels.sets cimport Kernels
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.rounding cimport clamp

import numpy as np


cdef enum:
    FEWEST_SETS = 8  # in a smaller bank, even one set would be too much of the traffic to simulate
    SETS_PER_SAMPLED = 32
    MOST_SAMPLED_SETS = 16
    HALF_LIFE = 2048  # of the trials' results, in misses
    SIGHTINGS_PER_LINE = 8  # so that few are overwritten while the row could still be in the largest possible bank
    MOST_SIGHTING_BITS = 16
    INTERVALS_PER_DOUBLING = 4

cdef int[PATIENCES] patiences = [0, 64, 1024]
cdef const Kernels* kernels = <const Kernels*>load_kernels("sets")

FEWEST_SAMPLED_SETS = FEWEST_SETS
# The middle of each class of intervals, in batches.
INTERVAL_LENGTHS = 2 ** ((np.arange(INTERVALS - 1) + 0.5) / INTERVALS_PER_DOUBLING)


cdef int _compare(const void* first, const void* second) noexcept nogil:
    cdef const Sample* one = <const Sample*>first
    cdef const Sample* other = <const Sample*>second
    return <int>(one.bank - other.bank) or (one.key > other.key) - (one.key < other.key)


cdef inline bint _hits(Slot* slots, int ways, uint64_t key, uint32_t now) noexcept nogil:
    cdef int way
    for way in range(ways):
        if slots[way].key == key and slots[way].state:
            if not is_stamped(slots[way].state, now):
                slots[way].state = slot_used(slots[way].state, now, SLOT_ONE_USE)
            return True
    return False


cdef inline void _evict_for(Slot* slots, int ways, uint64_t key, uint32_t now, int patience) noexcept nogil:
    cdef int way, cheapest = kernels.cheapest_way(slots, ways, now, patience, 0)
    for way in range(ways if slots[cheapest].state and halves_uses(key, now, patience) else 0):
        slots[way].state -= forgotten_uses(slots[way].state)
    slots[cheapest] = Slot(key, slot_used(SLOT_READY, now, 0))


cdef int64_t _try_patiences(SampledBank* bank, const Sample* samples, int64_t count, uint32_t now) noexcept nogil:
    """Returns the misses of the patience in force. As in the cache, hits come first."""
    cdef int64_t misses[PATIENCES]
    cdef int64_t i, in_force = 0
    cdef int trial, evicting, best = 0
    cdef Slot* slots
    for trial in range(PATIENCES):
        misses[trial] = 0
        for evicting in range(2):
            for i in range(count):
                slots = bank.trials + bank.ways * (
                    spot_set(cache_spot(samples[i].key, bank.sets, bank.window_bits)) * PATIENCES + trial
                )
                if not _hits(slots, bank.ways, samples[i].key, now) and evicting:
                    _evict_for(slots, bank.ways, samples[i].key, now, patiences[trial])
                    misses[trial] += 1
        in_force = misses[trial] if patiences[trial] == bank.patience else in_force
    cdef double kept = exp2(-<double>misses[0] / HALF_LIFE)
    for trial in range(PATIENCES):
        bank.misses[trial] = bank.misses[trial] * kept + misses[trial]
        best = trial if bank.misses[trial] < bank.misses[best] else best
    bank.patience = patiences[best]
    return in_force


cdef void _count_intervals(SampledBank* bank, const Sample* samples, int64_t count, uint64_t clock) noexcept nogil:
    cdef Sighting* last
    cdef uint64_t mixed
    cdef int64_t i
    for i in range(count):
        mixed = samples[i].key * 0xbf58476d1ce4e5b9ULL
        last = bank.sightings + ((mixed ^ mixed >> 32) * 0x94d049bb133111ebULL >> (64 - bank.sighting_bits))
        if last.key != samples[i].key or not last.clock:
            bank.intervals[INTERVALS - 1] += 1
        elif last.clock < clock:
            bank.intervals[min(<int>(INTERVALS_PER_DOUBLING * log2(clock - last.clock)), INTERVALS - 2)] += 1
        last[0] = Sighting(samples[i].key, clock)


@cython.final
cdef class Sampler:
    """For the banks of a `CachePlan`. It is `due` for a look at its intervals once the cache has turned over."""

    def __cinit__(self, plan):
        make_rwlock(&self.lock)
        self.banks = <SampledBank*>calloc(len(plan.banks), sizeof(SampledBank))
        if self.banks == NULL:
            raise MemoryError
        self.bank_count, self.lines = len(plan.banks), sum([planned.lines for planned in plan.banks])
        cdef bint competes = sum([planned.sets >= FEWEST_SETS for planned in plan.banks]) > 1
        cdef bint evicts = any([planned.lines < planned.keys for planned in plan.banks])
        cdef SampledBank* bank = self.banks
        for planned in plan.banks:
            bank.sets, bank.ways, bank.window_bits = planned.sets, planned.ways, cache_window_bits(planned.sets)
            if evicts and bank.sets >= FEWEST_SETS and bank.ways:
                bank.sampled_sets = clamp(bank.sets // SETS_PER_SAMPLED, 1, MOST_SAMPLED_SETS)
                bank.trials = <Slot*>calloc(bank.sampled_sets * PATIENCES * bank.ways, sizeof(Slot))
                most_lines = min(plan.bytes // planned.line_bytes, planned.keys) * bank.sampled_sets // bank.sets
                bank.sighting_bits = min((SIGHTINGS_PER_LINE * most_lines + 1).bit_length(), MOST_SIGHTING_BITS)
                bank.sightings = <Sighting*>calloc(1 << bank.sighting_bits, sizeof(Sighting)) if competes else NULL
                if bank.trials == NULL or (competes and bank.sightings == NULL):
                    raise MemoryError
            bank += 1

    def __dealloc__(self):
        for number in range(self.bank_count):
            free(self.banks[number].trials)
            free(self.banks[number].sightings)
        free(self.banks)

    cdef void note(self, Sample* samples, int64_t count, uint64_t clock) noexcept nogil:
        cdef int64_t i, misses, first = 0, distinct = 0
        cdef SampledBank* bank
        if not count or try_exclusive(&self.lock):  # no lookup waits for a statistic
            return
        qsort(samples, count, sizeof(Sample), _compare)
        for i in range(count):
            if not distinct or _compare(samples + distinct - 1, samples + i):
                samples[distinct] = samples[i]
                distinct += 1
        for i in range(1, distinct + 1):
            if i == distinct or samples[i].bank != samples[first].bank:
                bank = self.banks + samples[first].bank
                misses = _try_patiences(bank, samples + first, i - first, <uint32_t>clock)
                if bank.sightings:
                    _count_intervals(bank, samples + first, i - first, clock)
                    self.turnovers += <double>misses * bank.sets / bank.sampled_sets / self.lines
                first = i
        if clock > self.clock:
            self.batches += clock - self.clock
            self.clock = clock
        self.due = self.turnovers >= 1
        unlock(&self.lock)

    @property
    def patiences(self):
        """Each bank's."""
        return [self.banks[number].patience for number in range(self.bank_count)]

    def intervals(self):
        """The number of batches, and for each bank how many uses followed an interval of each of `INTERVAL_LENGTHS`.

        A last entry counts the rows never seen before. None stands for a bank that is too small to sample.
        """
        cdef SampledBank* bank
        cdef int64_t number
        self.turnovers, self.due, uses = 0, False, []
        for number in range(self.bank_count):
            bank = self.banks + number
            uses.append(np.array(bank.intervals) * (<double>bank.sets / bank.sampled_sets) if bank.sightings else None)
        return self.batches, uses

    def fade(self):
        """Halves the weight of the intervals so far."""
        cdef int64_t number, interval
        self.batches /= 2
        for number in range(self.bank_count):
            for interval in range(INTERVALS):
                self.banks[number].intervals[interval] /= 2
