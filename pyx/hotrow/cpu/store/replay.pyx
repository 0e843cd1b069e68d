"""Builds the index from the keys of segments, on several threads and in little more memory than it will take.

Blocks of keys are taken in *waves*. First the threads read a wave's blocks, and sort each by the part of the index that
its keys belong to. Then they take whole parts, sort each by page, and apply a page's keys together and in order.
The loops are kept apart, because a store whose address is slow to come holds up the loads behind it.
"""

from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from hotrow.cpu.runtime.pool cimport give_back, map_huge_pages, take, unmap_huge_pages
from hotrow.cpu.runtime.rounding cimport clamp
from hotrow.cpu.runtime.threads cimport for_each
from hotrow.cpu.store.checksum cimport prefetch_record
from hotrow.cpu.store.index cimport ABSENT, Probe, exchange_part, hash_of, make_room, page_key, part_of, settle
from hotrow.cpu.store.keys cimport Key, Keys, free_keys, key_bytes, load_block, take_key
from hotrow.cpu.store.log cimport Slot, place_of, slot_of, stored_bytes
from hotrow.cpu.store.segment cimport Segment
from hotrow.cpu.store.system cimport atomic_add
from hotrow.cpu.store.types cimport DAMAGED_KEYS, OUT_OF_MEMORY, fail


cdef enum:
    PART_BITS = 9
    PARTS = 1 << PART_BITS
    PARTS_PER_THREAD = 16  # between settlings
    BUCKETS = 4096
    WAVES = 16
    SHORTEST_WAVE = 1 << 18  # in keys
    LONGEST_WAVE = 1 << 24
    MOST_BLOCKS = 4096  # in a wave
    DELETED = 1 << 30  # added to a table's number

cdef struct Item:
    uint64_t hash
    uint32_t offset
    uint32_t table

cdef struct Sorted:
    # One block.
    int64_t block
    int slot
    Item* items
    uint32_t starts[PARTS + 1]
    Slot added  # what it adds to its slot

cdef struct Tally:
    # One thread's, for one table.
    int64_t keys
    uint64_t greatest_hash
    int64_t new_rows

cdef struct Wave:
    void* log
    const char* chosen
    Sorted* blocks
    int64_t count
    Tally* tallies  # for each thread, `stride` apart, as are the next
    int64_t* superseded  # bytes, by slot
    int64_t stride
    int64_t greatest_place  # of all waves, or each would widen every page again
    int64_t first_part
    int64_t faults
    Fault* fault


cdef void _report(Wave* wave, const Fault* fault) noexcept nogil:
    if atomic_add(&wave.faults, 1) == 1:
        wave.fault[0] = fault[0]


cdef int _sort(RowLog log, Wave* wave, Sorted* block, Keys keys, Item* items, uint16_t* parts,
               Tally* tallies) noexcept nogil:
    cdef Segment segment = log.slots[block.slot].segment[0]  # copies, which stores cannot alias
    cdef uint32_t ends[PARTS]
    cdef Slot added = Slot(NULL, 0, 0, 0, 0)
    cdef int64_t i, table, count = 0
    cdef uint64_t hash
    cdef int status
    cdef Key key
    memset(ends, 0, sizeof(ends))
    while True:
        status = take_key(&segment, &keys, &key)
        if status <= 0 or (key.table >= log.table_count and not log.read_only):  # a reader may know fewer tables
            break
        if key.table < log.table_count and wave.chosen[log.table_of[key.table]]:
            items[count] = Item(key.id, key.offset, log.table_of[key.table] + (DELETED if key.offset < 0 else 0))
            count += 1
    for i in range(count):
        hash = items[i].hash = hash_of(&log.index, items[i].hash)
        parts[i] = part_of(&log.index, items[i].table % DELETED, hash, PART_BITS)
    for i in range(count):
        table, hash = items[i].table % DELETED, items[i].hash
        ends[parts[i]] += 1
        if items[i].table >= DELETED:
            added.deletions += 1
            added.deletion_bytes += key_bytes(log.tables[table].number, hash)
        else:
            added.live += stored_bytes(&segment, log.tables + table, hash)
            tallies[table].keys += 1
            if hash > tallies[table].greatest_hash:
                tallies[table].greatest_hash = hash
    block.added, block.starts[0] = added, 0
    for i in range(PARTS):
        block.starts[i + 1], ends[i] = block.starts[i] + ends[i], block.starts[i]
    for i in range(count):
        block.items[ends[parts[i]]] = items[i]
        ends[parts[i]] += 1
    return status


cdef void _read_block(void* argument, int64_t number, int worker) noexcept nogil:
    cdef Wave* wave = <Wave*>argument
    cdef Sorted* block = wave.blocks + number
    cdef const Segment* segment = (<RowLog>wave.log).slots[block.slot].segment
    cdef int64_t count = segment.blocks[block.block].count
    cdef Item* items = <Item*>take(count * (sizeof(Item) + sizeof(uint16_t)))
    cdef Fault fault
    cdef Keys keys
    memset(&keys, 0, sizeof(Keys))
    cdef int status = load_block(segment, block.block, &keys, &fault) if items else fail(&fault, OUT_OF_MEMORY)
    if status == 0 and _sort(<RowLog>wave.log, wave, block, keys, items, <uint16_t*>(items + count),
                             wave.tallies + worker * wave.stride):
        status = fail(&fault, DAMAGED_KEYS, segment.number)
    if status:
        _report(wave, &fault)
    free_keys(&keys)
    give_back(items)


cdef void _by_page(RowLog log, const Wave* wave, int part, Probe* probes, uint32_t* targets) noexcept nogil:
    cdef uint32_t ends[BUCKETS + 1]
    cdef const Sorted* block
    cdef const Item* item
    cdef int64_t number, i, bucket, place, count = 0
    for number in range(wave.count):
        block = wave.blocks + min(number + 2, wave.count - 1)
        prefetch_record(<const char*>(block.items + block.starts[part]), 512)
        block = wave.blocks + number
        for i in range(block.starts[part], block.starts[part + 1]):
            targets[count] = page_key(&log.index, block.items[i].table % DELETED, block.items[i].hash) % BUCKETS
            count += 1
    memset(ends, 0, sizeof(ends))
    for i in range(count):
        ends[targets[i] + 1] += 1
    for bucket in range(BUCKETS):
        ends[bucket + 1] += ends[bucket]
    for i in range(count):
        bucket = targets[i]
        targets[i] = ends[bucket]
        ends[bucket] += 1
    for number in range(wave.count):
        block = wave.blocks + number
        for i in range(block.starts[part], block.starts[part + 1]):
            item = block.items + i
            place = ABSENT if item.table >= DELETED else place_of(log.slots, block.slot, item.offset)
            probes[targets[0]] = Probe(item.hash, place, item.table % DELETED)
            targets += 1


cdef bint _apply(RowLog log, const Wave* wave, int part, Tally* tallies, int64_t* superseded) noexcept nogil:
    cdef int64_t i, count = 0
    cdef int slot
    for i in range(wave.count):
        count += wave.blocks[i].starts[part + 1] - wave.blocks[i].starts[part]
    if count == 0:
        return True
    cdef Probe* probes = <Probe*>take(count * (sizeof(Probe) + sizeof(uint32_t)))
    if probes == NULL:
        return False
    _by_page(log, wave, part, probes, <uint32_t*>(probes + count))
    cdef bint applied = exchange_part(&log.index, probes, count)
    for i in range(count if applied else 0):
        if probes[i].value != ABSENT:
            slot = slot_of(probes[i].value)
            superseded[slot] += stored_bytes(log.slots[slot].segment, log.tables + probes[i].table, probes[i].hash)
            tallies[probes[i].table].new_rows -= 1
    give_back(probes)
    return applied


cdef void _apply_part(void* argument, int64_t part, int worker) noexcept nogil:
    cdef Wave* wave = <Wave*>argument
    cdef Fault fault = Fault(OUT_OF_MEMORY, 0, 0)
    cdef int64_t own = worker * wave.stride
    if not _apply(<RowLog>wave.log, wave, wave.first_part + part, wave.tallies + own, wave.superseded + own):
        _report(wave, &fault)


cdef int _run(RowLog log, Wave* wave, int team) noexcept nogil:
    cdef int64_t i, table, keys
    cdef uint64_t greatest_hash
    cdef Tally* tally
    cdef Sorted* block
    cdef Slot* slot
    cdef int worker
    memset(wave.tallies, 0, team * wave.stride * sizeof(Tally))
    for_each(_read_block, wave, wave.count, team)
    if wave.faults:
        return -1
    for i in range(wave.count):
        block, slot = wave.blocks + i, log.slots + wave.blocks[i].slot
        slot.live += block.added.live
        slot.deletions += block.added.deletions
        slot.deletion_bytes += block.added.deletion_bytes
        log.live_bytes += block.added.live
        log.deletions += block.added.deletions
    for table in range(log.table_count):
        keys = greatest_hash = 0
        for worker in range(team):
            tally = wave.tallies + worker * wave.stride + table
            keys, greatest_hash, tally.new_rows = keys + tally.keys, max(greatest_hash, tally.greatest_hash), tally.keys
        if not make_room(&log.index, table, keys, greatest_hash, wave.greatest_place):
            return fail(wave.fault, OUT_OF_MEMORY)
    wave.first_part = 0
    while wave.first_part < PARTS:
        for_each(_apply_part, wave, min(PARTS - wave.first_part, PARTS_PER_THREAD * team), team)
        settle(&log.index)
        wave.first_part += PARTS_PER_THREAD * team
    for worker in range(team):
        for table in range(log.table_count):
            log.index.tables[table].rows += wave.tallies[worker * wave.stride + table].new_rows
            log.row_bytes += wave.tallies[worker * wave.stride + table].new_rows * log.tables[table].record_bytes
    wave.count = 0
    return -1 if wave.faults else 0


cdef int _run_waves(RowLog log, Wave* wave, const int* slots, int64_t count, Item* items, int64_t room,
                    int team) noexcept nogil:
    cdef const Segment* segment
    cdef int64_t i, block, used = 0
    for i in range(count):
        segment = log.slots[slots[i]].segment
        for block in range(segment.block_count):
            if wave.count == MOST_BLOCKS or used + segment.blocks[block].count > room:
                if _run(log, wave, team):
                    return -1
                used = 0
            wave.blocks[wave.count].block, wave.blocks[wave.count].slot = block, slots[i]
            wave.blocks[wave.count].items = items + used
            wave.count += 1
            used += segment.blocks[block].count
    return _run(log, wave, team) if wave.count else 0


cdef int replay(RowLog log, const int* slots, int64_t count, const char* chosen, int team, Fault* fault) noexcept nogil:
    cdef const Segment* segment
    cdef int64_t i, block, blocks = 0, keys = 0, longest = 0, greatest_place = 0
    for i in range(count):
        segment = log.slots[slots[i]].segment
        blocks += segment.block_count
        greatest_place = max(greatest_place, place_of(log.slots, slots[i], segment.size))
        for block in range(segment.block_count):
            keys += segment.blocks[block].count
            longest = max(longest, <int64_t>segment.blocks[block].count)
    if not blocks:
        return 0
    cdef int64_t room = min(keys, max(clamp(keys // WAVES, SHORTEST_WAVE, LONGEST_WAVE), longest * min(team, 2)))
    cdef bint mapped = room > SHORTEST_WAVE  # the pool would keep the memory
    cdef Item* items = <Item*>(map_huge_pages(room * sizeof(Item)) if mapped else take(room * sizeof(Item)))
    team = clamp(keys // (SHORTEST_WAVE // 8), 1, team)
    cdef int64_t stride = max(log.table_count, log.slots_used) + 16
    cdef Wave wave = Wave(<void*>log, chosen, NULL, 0, NULL, NULL, stride, greatest_place, 0, 0, fault)
    wave.blocks = <Sorted*>calloc(min(blocks, <int64_t>MOST_BLOCKS), sizeof(Sorted))
    wave.tallies = <Tally*>calloc(team * wave.stride, sizeof(Tally))
    wave.superseded = <int64_t*>calloc(team * wave.stride, sizeof(int64_t))
    cdef int status = fail(fault, OUT_OF_MEMORY)
    if items and wave.blocks and wave.tallies and wave.superseded:
        status = _run_waves(log, &wave, slots, count, items, room, team)
    for i in range(0 if status else team * wave.stride):
        if wave.superseded[i]:
            log.slots[i % wave.stride].live -= wave.superseded[i]
            log.slots[i % wave.stride].dead += wave.superseded[i]
            log.live_bytes -= wave.superseded[i]
    free(wave.blocks)
    free(wave.tallies)
    free(wave.superseded)
    if mapped and items:
        unmap_huge_pages(items, room * sizeof(Item))
    else:
        give_back(items)
    return status
