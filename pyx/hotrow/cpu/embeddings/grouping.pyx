"""Groups a query's ids by row, with hash tables, so that the cost is the same for ids of any size.

The work is done in *parts* whose hash tables fit in L2. A part is all of one table's ids, or, for a table that is
shared or has many, those with the same leading hash bits; an id that dominates such a table is a part by itself. A part
finds the first occurrence of each id and sorts its positions by that, in short loops with no branch to mispredict.
Every step is stable, so a row's positions are in the same order however the parts were cut.
"""

from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.embeddings.portions cimport for_each_in_portions
from hotrow.cpu.embeddings.queries cimport QueryView, first_position, id_count, new_vector, spec_of, view_query
from hotrow.cpu.runtime.dtypes cimport INT32, INT64
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp, round_up, round_up_pow2
from hotrow.cpu.runtime.threads cimport team_size


cdef extern from * nogil:
    int __builtin_ctzll(uint64_t value)

cdef enum:
    IDS_PER_THREAD = 1024
    SMALLEST_CUT = 8192  # a table with fewer ids is not cut into parts, and one with more than LARGEST_PART always is
    LARGEST_PART = 65536
    LARGEST_SERIAL_PART = 262144  # in its place for one thread, to which scattering costs more than outgrowing L2
    # Of a thread, in one table. Scattering costs as much as grouping, and parts rows from the core that looked them up.
    PORTIONS_WORTH_CUTTING = 3
    MOST_PARTS = 256
    FEWEST_ROWS_BY_CPU_LINE = 2048
    CHUNK = 8192
    SLOTS_PER_ID = 8
    SLOTS_IN_L2 = 65536
    SAMPLES = 32
    NO_ID = -2

cdef struct Part:
    int64_t table
    const int64_t* ids
    int64_t count
    int64_t first_position  # from which its positions count up; -1 if they were scattered
    int64_t dominant  # its only id, or NO_ID
    int64_t space  # where it stands in the job's arrays
    int64_t rows
    int64_t entries  # ids that are not -1
    int64_t first_row
    int64_t first_entry

cdef struct Chunk:
    # Consecutive ids of a table that is being scattered to parts.
    int64_t begin
    int64_t end
    int64_t parts  # a power of two; the dominant id has one more
    int64_t dominant
    int shift  # in a large table, rows whose state shares a CPU cache line go to one part, and so to one thread
    int32_t* cursors  # for each part: first a count, then where this chunk's ids go
    int64_t others  # how many are not the dominant id
    const Part* dominant_part

cdef struct Job:
    const QueryView* query
    Part* parts
    int64_t part_count
    int64_t* task_starts  # small parts share a task
    int64_t tasks
    int team
    int64_t largest_part
    int32_t* scratch
    int64_t scratch_stride
    Chunk* chunks
    int64_t chunk_count
    int64_t* scattered_ids  # these four have room for every id
    int32_t* scattered_positions
    int32_t* firsts
    int32_t* sifted
    int64_t* ids  # the results
    int32_t* starts
    int32_t* positions


cdef inline int64_t _part_of(const Chunk* chunk, int64_t id) noexcept nogil:
    return (<uint64_t>(id >> chunk.shift) * 0xbf58476d1ce4e5b9ULL >> 56) * chunk.parts >> 8


cdef int64_t _sift(const int64_t* ids, Chunk chunk, int32_t* sifted) noexcept nogil:
    """Lists the dominant id's positions from the chunk's start, and the others back from its end; counts the others."""
    cdef int64_t position, front = chunk.begin, back = chunk.end - 1
    for position in range(chunk.begin, chunk.end):
        sifted[front] = sifted[back] = position
        front += ids[position] == chunk.dominant
        back = chunk.end - 2 - position + front
    return chunk.end - front


cdef inline int64_t _other_position(const Job* job, const Chunk* chunk, int64_t index) noexcept nogil:
    return chunk.begin + index if chunk.dominant == NO_ID else job.sifted[chunk.end - 1 - index]


cdef void _count_chunk(void* given, int64_t item, int worker) noexcept nogil:
    cdef Job job = (<Job*>given)[0]
    cdef const int64_t* ids = job.query.indices
    cdef Chunk chunk = job.chunks[item]
    cdef int32_t counts[4][MOST_PARTS]  # four sets, so that a repeated id does not wait for its own last count
    cdef int64_t index, part
    cdef int64_t others = chunk.end - chunk.begin if chunk.dominant == NO_ID else _sift(ids, chunk, job.sifted)
    memset(counts, 0, sizeof(counts))
    for index in range(others):
        counts[index & 3][_part_of(&chunk, ids[_other_position(&job, &chunk, index)])] += 1
    for part in range(chunk.parts):
        chunk.cursors[part] = counts[0][part] + counts[1][part] + counts[2][part] + counts[3][part]
    chunk.cursors[chunk.parts] = chunk.end - chunk.begin - others
    job.chunks[item].others = others


cdef void _scatter_chunk(void* given, int64_t item, int worker) noexcept nogil:
    cdef Job job = (<Job*>given)[0]
    cdef const int64_t* ids = job.query.indices
    cdef Chunk chunk = job.chunks[item]
    cdef int32_t cursors[MOST_PARTS]  # neighbouring chunks' cursors share CPU cache lines
    cdef int32_t targets[CHUNK]  # a store whose address is slow to come holds up the loads behind it
    cdef int64_t index, part, position
    memcpy(cursors, chunk.cursors, chunk.parts * sizeof(int32_t))
    for index in range(chunk.others):
        targets[index] = _part_of(&chunk, ids[_other_position(&job, &chunk, index)])
    for index in range(chunk.others):
        part = targets[index]
        targets[index] = cursors[part]
        cursors[part] += 1
    for index in range(chunk.others):
        position = _other_position(&job, &chunk, index)
        job.scattered_ids[targets[index]], job.scattered_positions[targets[index]] = ids[position], position


cdef void _place_dominant(void* given, int64_t item, int worker) noexcept nogil:
    """The dominant id's positions are in order already, so they go straight to the result."""
    cdef const Job* job = <Job*>given
    cdef const Chunk* chunk = job.chunks + item
    cdef const Part* part = chunk.dominant_part
    if part.rows:
        memcpy(job.positions + part.first_entry + chunk.cursors[chunk.parts] - part.space, job.sifted + chunk.begin,
               (chunk.end - chunk.begin - chunk.others) * sizeof(int32_t))


cdef void _find_firsts(const int64_t* ids, int64_t count, bint direct, int32_t* slots, int bits, int32_t* firsts,
                       int32_t* unsettled) noexcept nogil:
    """firsts[i] becomes the least j with ids[j] == ids[i].

    Each id writes its index in its slot, from the back, and reads the slot again, so the slots need no clearing. Those
    that find another id there try again with another hash, and each such round settles at least one id for each slot.
    """
    cdef int64_t index, number, left = 0, still_left
    cdef uint64_t mixed, salt = 0
    if direct:
        for index in range(count):
            firsts[index] = ids[index] + 1
    else:
        for index in range(count):
            firsts[index] = <uint64_t>ids[index] * 0x9e3779b97f4a7c15ULL >> (64 - bits)
    for index in range(count - 1, -1, -1):
        slots[firsts[index]] = index
    for index in range(count):
        firsts[index] = slots[firsts[index]]
    for index in range(0 if direct else count):
        unsettled[left] = index
        left += ids[firsts[index]] != ids[index]
    while left:
        salt += 0x9e3779b97f4a7c15ULL
        for number in range(left - 1, -1, -1):
            index = unsettled[number]
            mixed = (ids[index] + salt) * 0xbf58476d1ce4e5b9ULL
            firsts[index] = (mixed ^ mixed >> 32) * 0x94d049bb133111ebULL >> (64 - bits)
            slots[firsts[index]] = index
        for number in range(left):
            firsts[unsettled[number]] = slots[firsts[unsettled[number]]]
        still_left = 0
        for number in range(left):
            index = unsettled[number]
            unsettled[still_left] = index
            still_left += ids[firsts[index]] != ids[index]
        left = still_left


cdef inline int64_t _slots_for(int64_t count) noexcept nogil:
    return round_up_pow2(2 * count if count > SLOTS_IN_L2 else min(SLOTS_PER_ID * count, <int64_t>SLOTS_IN_L2))


cdef inline int64_t _span_for(int64_t count) noexcept nogil:
    return round_up(count, 16) + 80  # so that arrays side by side fall in different cache sets


cdef void _survey_part(const Job* job, Part* part, int32_t* scratch) noexcept nogil:
    """Finds the first occurrences, and so how much of the result is this part's."""
    cdef int64_t index, count = part.count, slots = _slots_for(count)
    cdef const int64_t* ids = part.ids
    cdef int32_t* firsts = job.firsts + part.space
    cdef int32_t rows = 0
    cdef uint64_t absent = 0
    if part.dominant != NO_ID or not count:
        if part.dominant >= 0:
            part.rows, part.entries = 1, count
        return
    cdef bint direct = job.query.specs[part.table].rows < slots
    _find_firsts(ids, count, direct, scratch + _span_for(count), __builtin_ctzll(slots), firsts, scratch)
    for index in range(count):
        rows += firsts[index] == <int32_t>index
    for index in range(count):
        absent += <uint64_t>ids[index] >> 63
    part.rows, part.entries = rows - (absent > 0), count - absent


cdef void _sort_part(const Job* job, Part part, int32_t* ranks) noexcept nogil:
    """A counting sort by first occurrence, into the result."""
    cdef const int32_t* firsts = job.firsts + part.space
    cdef const int32_t* scattered = job.scattered_positions + part.space
    cdef int32_t* counts = ranks + _span_for(part.count)
    cdef int32_t* starts = job.starts + part.first_row
    cdef int32_t* positions = job.positions
    cdef int64_t* distinct = job.ids + part.first_row
    cdef int64_t index, size, row = 0, entry = part.first_entry
    if part.dominant != NO_ID:
        distinct[0], starts[0] = part.dominant, entry
        return
    memset(counts, 0, part.count * sizeof(int32_t))
    for index in range(part.count):
        ranks[index] = counts[firsts[index]]
        counts[firsts[index]] += 1
    index = 0
    while row < part.rows:
        size = counts[index] if part.ids[index] >= 0 else 0
        counts[index] = starts[row] = entry
        distinct[row] = part.ids[index]
        entry += size
        row += size != 0
        index += 1
    for index in range(part.count):
        ranks[index] += counts[firsts[index]]
    for index in range(part.count):
        if part.entries == part.count or part.ids[index] >= 0:
            positions[ranks[index]] = scattered[index] if part.first_position < 0 else part.first_position + index


cdef void _survey_parts(void* given, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>given
    cdef int64_t number
    for number in range(job.task_starts[task], job.task_starts[task + 1]):
        _survey_part(job, job.parts + number, job.scratch + worker * job.scratch_stride)


cdef void _sort_parts(void* given, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>given
    cdef int64_t number
    for number in range(job.task_starts[task], job.task_starts[task + 1]):
        if job.parts[number].rows:
            _sort_part(job, job.parts[number], job.scratch + worker * job.scratch_stride)


cdef struct TableCut:
    # One table's features, [first, last), and how its ids are cut.
    int64_t first
    int64_t last
    int64_t ids
    int64_t parts  # not counting the dominant id's
    int64_t chunks  # none if the ids are grouped where they lie
    int64_t dominant


cdef int64_t _dominant_id(const QueryView* query, int64_t feature) noexcept nogil:
    """An id that is a quarter of a sample of the feature, if there is one."""
    cdef const int64_t* ids = query.indices + first_position(query, feature)
    cdef int64_t one, other, alike, stride = id_count(query, feature) // SAMPLES
    for one in range(SAMPLES if stride else 0):
        alike = 0
        for other in range(one, SAMPLES):
            alike += ids[other * stride] == ids[one * stride]
        if alike >= SAMPLES // 4:
            return ids[one * stride]
    return NO_ID


cdef TableCut _cut_from(const QueryView* query, int64_t first, int64_t largest) noexcept nogil:
    cdef TableCut cut = TableCut(first, first, 0, 1, 0, NO_ID)
    while cut.last < query.feature_count and query.features[cut.last].table == query.features[first].table:
        cut.ids += id_count(query, cut.last)
        cut.chunks += ceil_div(id_count(query, cut.last), CHUNK)
        cut.last += 1
    cut.dominant = _dominant_id(query, first) if cut.ids > min(largest, <int64_t>LARGEST_PART) else NO_ID
    if cut.ids > largest or cut.dominant != NO_ID:
        largest = min(largest, <int64_t>LARGEST_PART // 2)
        cut.parts = min(round_up_pow2(ceil_div(2 * cut.ids, largest)), <int64_t>MOST_PARTS)
    elif cut.last == first + 1:
        cut.chunks = 0
    return cut


cdef void _cut_chunks(Job* job, const TableCut* cuts, int64_t count, int32_t* cursors) noexcept nogil:
    cdef int64_t number, feature, begin, end
    cdef int shift
    for number in range(count):
        shift = 4 if spec_of(job.query, cuts[number].first).rows > FEWEST_ROWS_BY_CPU_LINE else 0
        for feature in range(cuts[number].first, cuts[number].last if cuts[number].chunks else 0):
            begin = first_position(job.query, feature)
            end = begin + id_count(job.query, feature)
            while begin < end:
                job.chunks[job.chunk_count] = Chunk(
                    begin, min(begin + CHUNK, end), cuts[number].parts, cuts[number].dominant, shift, cursors, 0,
                    NULL,
                )
                job.chunk_count += 1
                cursors += cuts[number].parts + 1
                begin += CHUNK


cdef void _cut_parts(Job* job, const TableCut* cuts, int64_t count) noexcept nogil:
    """Lays the parts out one after another, and turns the chunks' counts into cursors."""
    cdef Chunk* chunks = job.chunks
    cdef int64_t number, digit, chunk, size, used = 0, task_began = 0
    cdef Part* part
    for number in range(count):
        for digit in range(cuts[number].parts + (cuts[number].chunks > 0)):
            if job.tasks == 0 or used - task_began >= IDS_PER_THREAD // 2:
                job.task_starts[job.tasks], task_began = job.part_count, used
                job.tasks += 1
            part = job.parts + job.part_count
            job.part_count += 1
            memset(part, 0, sizeof(Part))
            part.table = job.query.features[cuts[number].first].table
            part.space, part.dominant = used, chunks.dominant if digit == cuts[number].parts else NO_ID
            if cuts[number].chunks:
                part.ids, part.first_position = job.scattered_ids + used, -1
            else:
                part.first_position = first_position(job.query, cuts[number].first)
                part.ids, part.count = job.query.indices + part.first_position, cuts[number].ids
            for chunk in range(cuts[number].chunks):
                size = chunks[chunk].cursors[digit]
                chunks[chunk].cursors[digit] = used + part.count
                chunks[chunk].dominant_part = part  # the last one
                part.count += size
            used += part.count
            job.largest_part = max(job.largest_part, part.count if part.dominant == NO_ID else 0)
        chunks += cuts[number].chunks
    job.task_starts[job.tasks] = job.part_count


cdef tuple _collect(Job* job):
    cdef int64_t* table_starts
    cdef int64_t number, table = 0, rows = 0, entries = 0
    table_starts_array = new_vector(job.query.table_count + 1, INT64, &table_starts)
    for number in range(job.part_count + 1):
        while table <= (job.parts[number].table if number < job.part_count else job.query.table_count):
            table_starts[table] = rows
            table += 1
        if number < job.part_count:
            job.parts[number].first_row, job.parts[number].first_entry = rows, entries
            rows += job.parts[number].rows
            entries += job.parts[number].entries
    groups = (
        table_starts_array, new_vector(rows, INT64, &job.ids), new_vector(rows + 1, INT32, &job.starts),
        new_vector(entries, INT32, &job.positions),
    )
    job.starts[rows] = entries
    with nogil:
        for_each_in_portions(_sort_parts, job, job.tasks, job.team)
        for_each_in_portions(_place_dominant, job, job.chunk_count, job.team)
    return groups


def group_by_row(query, bint background):
    cdef QueryView seen = view_query(query)
    if seen.size > INT32_MAX:
        raise ValueError(f"a batch may hold at most {INT32_MAX:,} ids, not {seen.size:,}")
    cdef int team = 1 if background else team_size(seen.size, IDS_PER_THREAD)
    cdef int64_t largest = LARGEST_SERIAL_PART
    if team > 1:
        largest = clamp(PORTIONS_WORTH_CUTTING * seen.size // team, SMALLEST_CUT, LARGEST_PART)
    cdef Block cut_memory = new_block(seen.feature_count * sizeof(TableCut))
    cdef TableCut* cuts = <TableCut*>cut_memory.data
    cdef int64_t feature = 0, count = 0, parts = 0, chunks = 0, cursors = 0
    while feature < seen.feature_count:
        cuts[count] = _cut_from(&seen, feature, largest)
        feature = cuts[count].last
        parts += cuts[count].parts + 1
        chunks += cuts[count].chunks
        cursors += (cuts[count].parts + 1) * cuts[count].chunks
        count += 1
    cdef Block memory = new_block(
        parts * sizeof(Part) + chunks * sizeof(Chunk) + 8 * (parts + 1) + 20 * seen.size + 4 * cursors
    )
    cdef Job job
    memset(&job, 0, sizeof(Job))
    job.query, job.team = &seen, team
    job.parts = <Part*>memory.data
    job.chunks = <Chunk*>(job.parts + parts)
    job.task_starts = <int64_t*>(job.chunks + chunks)
    job.scattered_ids = job.task_starts + parts + 1
    job.scattered_positions = <int32_t*>(job.scattered_ids + seen.size)
    job.firsts = job.scattered_positions + seen.size
    job.sifted = job.firsts + seen.size
    with nogil:
        _cut_chunks(&job, cuts, count, job.sifted + seen.size)
        for_each_in_portions(_count_chunk, &job, chunks, team)
        _cut_parts(&job, cuts, count)
        for_each_in_portions(_scatter_chunk, &job, chunks, team)
    job.scratch_stride = _slots_for(job.largest_part) + _span_for(job.largest_part) + 1024
    cdef Block scratch = new_block(team * job.scratch_stride * sizeof(int32_t))
    job.scratch = <int32_t*>scratch.data
    with nogil:
        for_each_in_portions(_survey_parts, &job, job.tasks, team)
    return _collect(&job)
