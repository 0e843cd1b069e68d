"""Locks a batch's rows in the directory, and chooses those that make way for its misses. It does no I/O.

A batch first locks its hits, side by side with any other batches. Only if it has misses does it take the directory
for itself, and divide their sets among the threads. A miss takes the cheapest slot of its set or, when all are locked,
a place in the pad; either way it is left to be loaded. A dirty row that makes way moves to the pad, where it can still
be found until the store has it.

Locking and unlocking are atomic operations, which cost as much as the rest of a hit. A training step that finds nobody
else at work on the slots takes them all for a moment instead, and uses plain stores.
"""

from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.cache.directory cimport STRIPES, Counts, Member, member_at
from hotrow.cpu.cache.gate cimport lock_exclusive, lock_shared, try_exclusive, unlock
from hotrow.cpu.cache.pad cimport pad_add, pad_find, pad_record
from hotrow.cpu.cache.sampler cimport Sample
from hotrow.cpu.cache.slots cimport (ALREADY_MINE, FIRST_LOCK, SLOT_ABSENT, SLOT_DIRTY, SLOT_IN_PAD, SLOT_LOCKS,
                                     SLOT_ONE_LINE, SLOT_ONE_LOCK, SLOT_ONE_USE, SLOT_READY, Bank, Probing, cache_tag,
                                     fetch_soon, forgotten_uses, halves_uses, line_of, lock_slot, slot_line, slot_used,
                                     slots_of, spot_in, spot_set, spot_way, tags_of, unlock_slot, word_add, word_load)
from hotrow.cpu.kernels.sets cimport Kernels
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport give_back, take
from hotrow.cpu.runtime.threads cimport for_each, for_each_static


cdef enum:
    AHEAD = 4  # misses whose sets are prefetched
    UNLOCK_AHEAD = 96

cdef struct Job:
    void* directory
    LeasedRows* leased
    const char* changed_tables
    int64_t* stripe_starts
    bint undisturbed
    bint out_of_memory
    Probing* probing

cdef const Kernels* kernels = <const Kernels*>load_kernels("sets")


cdef void _probe_span(void* argument, int64_t item, int worker) noexcept nogil:
    cdef Job* job = <Job*>argument
    cdef Span* span = &job.leased.spans[item]
    cdef const Member* member = &(<Directory>job.directory).members[span.table]
    kernels.lock_hits(job.probing, member.bank, member.first_key, span)


cdef inline bint _guesses(Directory directory) noexcept nogil:
    """Whether most rows are in their preferred group of slots. One that evicts another is there only by chance."""
    return <int64_t>word_load(&directory.counts.evictions) <= directory.lines // 4


cdef void _note_samples(Directory directory, const LeasedRows* leased, uint64_t clock) noexcept nogil:
    cdef const Member* member
    cdef const Span* span
    cdef int64_t number, i, count = 0
    for number in range(leased.span_count):
        count += leased.spans[number].samples
    cdef Sample* samples = <Sample*>take(count * sizeof(Sample)) if count else NULL
    count = 0
    for number in range(leased.span_count if samples else 0):
        span = leased.spans + number
        member = directory.members + span.table
        for i in range(span.samples):
            samples[count].key = member.first_key + leased.ids[span.start + leased.sampled[span.start + i]]
            samples[count].bank = member.bank - directory.banks
            count += 1
    directory.sampler.note(samples, count, clock)
    give_back(samples)


cdef inline Miss _miss_in(Directory directory, const LeasedRows* leased, const Span* span,
                          int64_t number) noexcept nogil:
    cdef const Member* member = &directory.members[span.table]
    cdef int64_t position = leased.findings[span.stop - 1 - number].missed_position
    cdef uint64_t key = member.first_key + leased.ids[position]
    return Miss(NULL, NULL, position, spot_set(spot_in(member.bank, key)), span.table)


cdef void _sort_misses(Directory directory, LeasedRows* leased, int64_t* starts) noexcept nogil:
    """Lists the misses stripe by stripe, each stripe's in the order of the batch."""
    cdef int64_t cursors[STRIPES]
    cdef int64_t span, number, stripe
    cdef Miss miss
    memset(starts, 0, (STRIPES + 1) * sizeof(int64_t))
    for span in range(leased.span_count):
        for number in range(leased.spans[span].misses):
            starts[_miss_in(directory, leased, &leased.spans[span], number).set_number % STRIPES + 1] += 1
    for stripe in range(STRIPES):
        cursors[stripe] = starts[stripe]
        starts[stripe + 1] += starts[stripe]
    for span in range(leased.span_count):
        for number in range(leased.spans[span].misses):
            miss = _miss_in(directory, leased, &leased.spans[span], number)
            leased.misses[cursors[miss.set_number % STRIPES]] = miss
            cursors[miss.set_number % STRIPES] += 1


cdef inline PadRow* _add_to_pad(Directory directory, int64_t stripe, int64_t table, int64_t row_id, uint64_t state,
                                Counts* counts) noexcept nogil:
    cdef int64_t record_bytes = directory.record_bytes[table]
    cdef PadRow* row = pad_add(&directory.pad[stripe], directory.spares_of[table], table, row_id, record_bytes,
                               state | SLOT_IN_PAD)
    if row != NULL:
        counts.pad_rows += 1
        counts.pad_bytes += sizeof(PadRow) + record_bytes
    return row


cdef inline bint _make_way(Directory directory, const Bank* bank, Slot* slot, Miss* miss,
                           Counts* counts) noexcept nogil:
    cdef uint64_t state = word_load(&slot.state)
    cdef const Member* owner
    if state & SLOT_DIRTY:
        owner = member_at(directory, bank, slot.key)
        miss.evicted = _add_to_pad(directory, miss.set_number % STRIPES, owner.table, slot.key - owner.first_key, state,
                                   counts)
        if miss.evicted == NULL:
            return False
    counts.evictions += state & SLOT_READY != 0
    return True


cdef inline void _hold(LeasedRows* leased, Miss* miss, Slot* slot, char* record, Counts* counts) noexcept nogil:
    """Locks a row that turned out to have a place: in the pad, or in a line that it was given after the probe."""
    cdef int locked = lock_slot(slot, leased.now, SLOT_ONE_USE * leased.counts_hits)
    leased.places[miss.position] = <int64_t>record
    if locked != ALREADY_MINE:
        miss.slot = slot
        if locked == FIRST_LOCK and not word_load(&slot.state) & (SLOT_READY | SLOT_ABSENT):  # it was emptied
            counts.misses += 1
        else:
            counts.hits += leased.counts_hits
    if locked == FIRST_LOCK and word_load(&slot.state) & SLOT_IN_PAD:
        counts.locked_pad_rows += 1
    elif locked == FIRST_LOCK:
        counts.locked_lines += 1


cdef inline void _halve_uses(Slot* slots, int ways) noexcept nogil:
    cdef int way
    for way in range(ways):
        word_add(&slots[way].state, -forgotten_uses(word_load(&slots[way].state)))


cdef inline bint _assign(Directory directory, LeasedRows* leased, Miss* miss, Counts* counts) noexcept nogil:
    cdef const Member* member = &directory.members[miss.table]
    cdef const Bank* bank = member.bank
    cdef int64_t row_id = leased.ids[miss.position]
    cdef Slot* slots = slots_of(bank, miss.set_number)
    cdef uint64_t key = member.first_key + row_id, fresh = slot_used(SLOT_ONE_LOCK, leased.now, 0)
    cdef uint16_t* tags = tags_of(bank, miss.set_number)
    cdef int line, patience = directory.sampler.banks[bank - directory.banks].patience
    cdef int way = kernels.find_way(bank, miss.set_number, key)
    if way >= 0:
        _hold(leased, miss, slots + way, line_of(bank, miss.set_number, word_load(&slots[way].state)), counts)
        return True
    cdef PadRow* row = pad_find(&directory.pad[miss.set_number % STRIPES], miss.table, row_id)
    if row != NULL:
        _hold(leased, miss, &row.slot, pad_record(row), counts)
        return True
    way = kernels.cheapest_way(slots, bank.ways, <uint32_t>word_load(&directory.clock), patience,
                               spot_way(spot_in(bank, key), bank.ways))
    if way >= 0:
        if not _make_way(directory, bank, slots + way, miss, counts):
            return False
        if slots[way].state & SLOT_READY and halves_uses(key, leased.now, patience):
            _halve_uses(slots, bank.ways)
        line = slot_line(slots[way].state) if tags[way] else kernels.used_ways(bank, miss.set_number)
        tags[way] = cache_tag(key)
        miss.slot = slots + way
        miss.slot[0] = Slot(key, fresh + line * SLOT_ONE_LINE)
        leased.places[miss.position] = <int64_t>line_of(bank, miss.set_number, miss.slot.state)
        counts.locked_lines += 1
    else:
        row = _add_to_pad(directory, miss.set_number % STRIPES, miss.table, row_id, fresh, counts)
        if row == NULL:
            return False
        miss.slot = &row.slot
        leased.places[miss.position] = <int64_t>pad_record(row)
        counts.locked_pad_rows += 1
        counts.conflict_misses += 1
    counts.misses += 1
    return True


cdef inline void _fetch_range(const void* start, int64_t size) noexcept nogil:
    cdef int64_t offset = 0
    while offset < size:
        fetch_soon(<const char*>start + offset)
        offset += 64


cdef inline Slot* _preferred_slot(const Member* member, int64_t row_id) noexcept nogil:
    cdef uint64_t spot = spot_in(member.bank, member.first_key + row_id)
    return slots_of(member.bank, spot_set(spot)) + spot_way(spot, member.bank.ways)


cdef inline void _add_counts(Counts* total, const Counts* counts) noexcept nogil:
    cdef size_t i
    for i in range(sizeof(Counts) // sizeof(uint64_t)):
        if (<const uint64_t*>counts)[i]:
            word_add(<uint64_t*>total + i, (<const uint64_t*>counts)[i])


cdef void _assign_stripe(void* argument, int64_t stripe, int worker) noexcept nogil:
    cdef Job* job = <Job*>argument
    cdef LeasedRows* leased = job.leased
    cdef const int64_t* record_bytes = (<Directory>job.directory).record_bytes
    cdef int64_t start = job.stripe_starts[stripe], stop = job.stripe_starts[stripe + 1], i
    cdef const Member* member
    cdef Miss* miss
    cdef bint evicts = word_load(&(<Directory>job.directory).counts.evictions) != 0
    cdef Counts counts
    memset(&counts, 0, sizeof(Counts))
    for i in range(start, stop):
        if i + AHEAD < stop:
            miss = &leased.misses[i + AHEAD]
            member = (<Directory>job.directory).members + miss.table
            _fetch_range(tags_of(member.bank, miss.set_number), member.bank.set_bytes if evicts else 1)
            if not evicts:
                fetch_soon(_preferred_slot(member, leased.ids[miss.position]))
        if not _assign(<Directory>job.directory, leased, &leased.misses[i], &counts):
            job.out_of_memory = True
            break
    for i in range(start, stop):
        if i + AHEAD < stop and leased.misses[i + AHEAD].evicted != NULL:
            miss = &leased.misses[i + AHEAD]
            _fetch_range(<char*>leased.places[miss.position], min(record_bytes[miss.table], 512))
        miss = &leased.misses[i]
        if miss.evicted != NULL:
            memcpy(pad_record(miss.evicted), <char*>leased.places[miss.position], record_bytes[miss.table])
    if counts.misses:
        word_add(&leased.new_rows, counts.misses)
    _add_counts(&(<Directory>job.directory).counts, &counts)


cdef inline void _unlock(Slot* slot, bint changed, bint undisturbed, Counts* counts) noexcept nogil:
    cdef uint64_t state = unlock_slot(slot, changed, undisturbed) & (SLOT_LOCKS | SLOT_IN_PAD)
    counts.locked_lines -= state == 0
    counts.locked_pad_rows -= state == SLOT_IN_PAD


cdef void _unlock_span(void* argument, int64_t item, int worker) noexcept nogil:
    """Unlocks a span's hits, and a portion of the misses."""
    cdef Job* job = <Job*>argument
    cdef const LeasedRows* leased = job.leased
    cdef const Span* span = &leased.spans[item]
    cdef const Finding* hits = leased.findings + span.start
    cdef const Miss* misses = leased.misses
    cdef const char* changed = job.changed_tables
    cdef bint span_changed = changed != NULL and changed[span.table], undisturbed = job.undisturbed
    cdef int64_t count = span.hits, i
    cdef Counts counts
    memset(&counts, 0, sizeof(Counts))
    for i in range(min(count, <int64_t>UNLOCK_AHEAD)):
        fetch_soon(hits[i].hit)
    for i in range(count):
        fetch_soon(hits[min(i + UNLOCK_AHEAD, count - 1)].hit)
        _unlock(hits[i].hit, span_changed, undisturbed, &counts)
    count = leased.miss_count * (item + 1) // leased.span_count
    for i in range(leased.miss_count * item // leased.span_count, count):
        fetch_soon(misses[min(i + UNLOCK_AHEAD, count - 1)].slot)
        if misses[i].slot != NULL:
            span_changed = changed != NULL and changed[misses[i].table]
            _unlock(misses[i].slot, span_changed and not word_load(&misses[i].slot.state) & SLOT_ABSENT, False, &counts)
    _add_counts(&(<Directory>job.directory).counts, &counts)


cdef inline bint _enter_states(Directory directory, const LeasedRows* leased) noexcept nogil:
    """Whether the batch has the slots to itself."""
    if leased.may_hog and not try_exclusive(&directory.states):
        return True
    lock_shared(&directory.states)
    return False


cdef void prefetch_probes(Directory directory, const LeasedRows* leased) noexcept nogil:
    cdef const Member* member
    cdef int64_t span, position, row_id
    cdef bint guesses = _guesses(directory)
    for span in range(leased.span_count):
        member = directory.members + leased.spans[span].table
        for position in range(leased.spans[span].start, leased.spans[span].stop):
            row_id = leased.ids[position]
            if guesses:
                fetch_soon(_preferred_slot(member, row_id))
            else:
                fetch_soon(tags_of(member.bank, spot_set(spot_in(member.bank, member.first_key + row_id))))


cdef void lock_hits(Directory directory, LeasedRows* leased, int team) noexcept nogil:
    cdef bint undisturbed = _enter_states(directory, leased)
    cdef Probing probing = Probing(leased.ids, leased.places, leased.findings, leased.sampled,
                                   SLOT_ONE_USE * leased.counts_hits, 0, undisturbed, _guesses(directory))
    cdef Job job = Job(<void*>directory, leased, NULL, NULL, False, False, &probing)
    cdef uint64_t clock = word_add(&directory.clock, 1)
    cdef Counts counts
    cdef int64_t span
    memset(&counts, 0, sizeof(Counts))
    leased.now = probing.now = <uint32_t>clock
    counts.leases = 1
    lock_shared(&directory.lock)
    for_each_static(_probe_span, &job, leased.span_count, team)
    unlock(&directory.lock)
    unlock(&directory.states)
    for span in range(leased.span_count):
        counts.hits += leased.spans[span].hits * leased.counts_hits
        counts.locked_lines += leased.spans[span].newly_locked
    _add_counts(&directory.counts, &counts)
    if leased.counts_hits:
        _note_samples(directory, leased, clock)


cdef bint assign_misses(Directory directory, LeasedRows* leased, int team) noexcept nogil:
    cdef int64_t starts[STRIPES + 1]
    cdef Job job = Job(<void*>directory, leased, NULL, &starts[0], False, False, NULL)
    cdef int64_t count = count_misses(leased)
    leased.misses = <Miss*>take(count * sizeof(Miss))
    if leased.misses == NULL:
        return False
    leased.miss_count = count
    _sort_misses(directory, leased, starts)
    lock_shared(&directory.states)
    lock_exclusive(&directory.lock)
    for_each(_assign_stripe, &job, STRIPES, 1 if directory.spares else team)  # the stripes share the spares
    unlock(&directory.lock)
    unlock(&directory.states)
    return not job.out_of_memory


cdef void unlock_rows(Directory directory, LeasedRows* leased, const char* changed_tables, int team) noexcept nogil:
    cdef Job job = Job(<void*>directory, leased, changed_tables, NULL, _enter_states(directory, leased), False, NULL)
    for_each_static(_unlock_span, &job, leased.span_count, team)
    unlock(&directory.states)
    word_add(&directory.counts.leases, -1)
