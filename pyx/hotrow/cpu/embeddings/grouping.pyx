"""Groups a query's ids by row, with hash tables, so that the cost is the same for ids of any size.

The work is done in *parts* whose hash tables fit in L2. A part is all of one table's ids, or, for a table that is shared
or has many, those with the same leading hash bits. A part first numbers its rows as they appear, and then, once every
part knows where its rows go, sorts its positions by that number. Every step is stable, so a row's positions are in the
same order however the parts were cut.
"""

from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.embeddings.queries cimport QueryView, first_position, id_count, new_vector, view_query
from hotrow.cpu.runtime.dtypes cimport INT32, INT64
from hotrow.cpu.runtime.pool cimport Block, give_back, new_block, take
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp, round_up_pow2
from hotrow.cpu.runtime.threads cimport for_each, team_size


cdef enum:
    IDS_PER_THREAD = 1024
    SMALLEST_CUT = 8192  # a table with fewer ids is not cut into parts, and one with more than LARGEST_PART always is
    LARGEST_PART = 65536
    MOST_PARTS = 256
    CHUNK = 8192
    SLOTS_PER_ID = 8  # few collisions, for each is a mispredicted branch
    MOST_FIRST_SLOTS = 131072

cdef struct Part:
    int64_t table
    const int64_t* ids
    const int32_t* positions  # NULL if they count up from `first_position`
    int64_t first_position
    int64_t count
    int64_t* distinct  # its rows' ids
    int32_t* numbers  # for each id, 1 + its row's place in `distinct`; 0 for no item
    int64_t rows  # negative if memory ran out
    int64_t entries  # ids that are not -1
    int64_t first_row
    int64_t first_entry

cdef struct Chunk:
    # Consecutive ids of a table that is being dealt out to parts.
    int64_t begin
    int64_t end
    int64_t parts
    int32_t* cursors  # for each part: first a count, then where this chunk's ids go

cdef struct Job:
    const QueryView* query
    Part* parts
    int64_t part_count
    int64_t* task_starts  # small parts share a task
    int64_t tasks
    Chunk* chunks
    int64_t chunk_count
    int64_t* dealt_ids  # these three have room for every id; `distinct` overwrites the first
    int32_t* dealt_positions
    int32_t* numbers
    int64_t* ids  # the results
    int32_t* starts
    int32_t* positions


cdef inline uint64_t _hash(int64_t id) noexcept nogil:
    cdef uint64_t mixed = <uint64_t>id * 0x9e3779b97f4a7c15ULL
    return (mixed ^ mixed >> 32) * 0xbf58476d1ce4e5b9ULL


cdef inline int64_t _part_of(int64_t id, int64_t parts) noexcept nogil:
    return (_hash(id) >> 56) & (parts - 1)


cdef void _count_chunk(void* given, int64_t item, int worker) noexcept nogil:
    cdef const int64_t* ids = (<Job*>given).query.indices
    cdef Chunk chunk = (<Job*>given).chunks[item]
    cdef int32_t counts[MOST_PARTS]  # neighbouring chunks' cursors share cache lines
    cdef int64_t position
    memset(counts, 0, chunk.parts * sizeof(int32_t))
    for position in range(chunk.begin, chunk.end):
        counts[_part_of(ids[position], chunk.parts)] += 1
    memcpy(chunk.cursors, counts, chunk.parts * sizeof(int32_t))


cdef void _deal_chunk(void* given, int64_t item, int worker) noexcept nogil:
    cdef Job job = (<Job*>given)[0]
    cdef const int64_t* ids = job.query.indices
    cdef Chunk chunk = job.chunks[item]
    cdef int32_t cursors[MOST_PARTS]
    cdef int64_t position, part, target, id
    memcpy(cursors, chunk.cursors, chunk.parts * sizeof(int32_t))
    for position in range(chunk.begin, chunk.end):
        id = ids[position]
        part = _part_of(id, chunk.parts)
        target = cursors[part]
        cursors[part] = target + 1
        job.dealt_ids[target], job.dealt_positions[target] = id, position


cdef inline int64_t _find(const int32_t* slots, int64_t mask, const int64_t* distinct, int64_t id) noexcept nogil:
    """The slot that holds this id's number, or the empty one where it belongs."""
    cdef int64_t slot = (_hash(id) >> 22) & mask
    cdef int64_t number = slots[slot]
    # One branch, rarely taken, where "is it empty?" alone would be a coin toss.
    while (distinct[number - (number != 0)] ^ id) & -<int64_t>(number != 0):
        slot = (slot + 1) & mask
        number = slots[slot]
    return slot


cdef inline void _number_ids(Part* given, int64_t first, int64_t last, int32_t* slots, int64_t mask,
                             bint direct) noexcept nogil:
    cdef Part part = given[0]
    cdef int64_t index, id, slot, number, is_new
    for index in range(first, last):
        id = part.ids[index]
        if id < 0:
            part.numbers[index] = 0
            part.entries -= 1
            continue
        slot = id if direct else _find(slots, mask, part.distinct, id)
        number = slots[slot]
        is_new = number == 0
        part.distinct[part.rows] = id
        part.rows += is_new
        number |= part.rows & -is_new
        slots[slot] = part.numbers[index] = number
    given.rows, given.entries = part.rows, part.entries


cdef void _number_part(Part* part, int64_t table_rows) noexcept nogil:
    """The hash table grows with the rows found, so a part that is mostly one row needs only a small one."""
    cdef int64_t size = min(round_up_pow2(SLOTS_PER_ID * part.count), <int64_t>MOST_FIRST_SLOTS)
    cdef bint direct = table_rows <= size
    cdef int64_t row, last, done = 0
    cdef int32_t* slots
    size = table_rows if direct else size
    part.entries = part.count
    while done < part.count:
        slots = <int32_t*>take(size * sizeof(int32_t))
        if slots == NULL:
            part.rows = -1
            return
        memset(slots, 0, size * sizeof(int32_t))
        if direct:
            _number_ids(part, 0, part.count, slots, 0, True)
            done = part.count
        else:
            for row in range(part.rows):
                slots[_find(slots, size - 1, part.distinct, part.distinct[row])] = row + 1
            while done < part.count and part.rows <= size // 2:
                last = min(part.count, done + size // 8)
                _number_ids(part, done, last, slots, size - 1, False)
                done = last
        give_back(slots)
        size *= 4


cdef void _number_parts(void* given, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>given
    cdef int64_t number
    for number in range(job.task_starts[task], job.task_starts[task + 1]):
        _number_part(job.parts + number, job.query.specs[job.parts[number].table].rows)


cdef void _sort_part(const Job* job, Part part) noexcept nogil:
    """A counting sort, from the back, which leaves each row's cursor at its start."""
    cdef int32_t* cursors = job.starts + part.first_row
    cdef int32_t* positions = job.positions
    cdef int64_t index, row, end = part.first_entry
    memcpy(job.ids + part.first_row, part.distinct, part.rows * sizeof(int64_t))
    memset(cursors, 0, part.rows * sizeof(int32_t))
    for index in range(part.count):
        if part.numbers[index]:
            cursors[part.numbers[index] - 1] += 1
    for row in range(part.rows):
        end += cursors[row]
        cursors[row] = end
    for index in range(part.count - 1, -1, -1):
        row = part.numbers[index] - 1
        if row >= 0:
            end = cursors[row] - 1
            cursors[row] = end
            positions[end] = part.positions[index] if part.positions else part.first_position + index


cdef void _sort_parts(void* given, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>given
    cdef int64_t number
    for number in range(job.task_starts[task], job.task_starts[task + 1]):
        _sort_part(job, job.parts[number])


cdef struct Share:
    # One table's features, [first, last), and how its ids are cut.
    int64_t first
    int64_t last
    int64_t ids
    int64_t parts
    int64_t chunks  # none if the ids are grouped where they lie


cdef Share _share_from(const QueryView* query, int64_t first, int64_t largest) noexcept nogil:
    cdef Share share = Share(first, first, 0, 1, 0)
    while share.last < query.feature_count and query.features[share.last].table == query.features[first].table:
        share.ids += id_count(query, share.last)
        share.chunks += ceil_div(id_count(query, share.last), CHUNK)
        share.last += 1
    if share.ids > largest:
        share.parts = min(round_up_pow2(ceil_div(share.ids, SMALLEST_CUT)), <int64_t>MOST_PARTS)
    elif share.last == first + 1:
        share.chunks = 0
    return share


cdef void _cut_chunks(Job* job, const Share* shares, int64_t count, int32_t* cursors) noexcept nogil:
    cdef int64_t number, feature, begin, end
    for number in range(count):
        for feature in range(shares[number].first, shares[number].last if shares[number].chunks else 0):
            begin = first_position(job.query, feature)
            end = begin + id_count(job.query, feature)
            while begin < end:
                job.chunks[job.chunk_count] = Chunk(begin, min(begin + CHUNK, end), shares[number].parts, cursors)
                job.chunk_count += 1
                cursors += shares[number].parts
                begin += CHUNK


cdef void _cut_parts(Job* job, const Share* shares, int64_t count) noexcept nogil:
    """Lays the parts out one after another, and turns the chunks' counts into cursors."""
    cdef Chunk* chunks = job.chunks
    cdef int64_t number, digit, chunk, size, used = 0, task_began = 0
    cdef Part* part
    for number in range(count):
        for digit in range(shares[number].parts):
            if job.tasks == 0 or used - task_began >= IDS_PER_THREAD // 2:
                job.task_starts[job.tasks], task_began = job.part_count, used
                job.tasks += 1
            part = job.parts + job.part_count
            job.part_count += 1
            memset(part, 0, sizeof(Part))
            part.table = job.query.features[shares[number].first].table
            part.distinct, part.numbers = job.dealt_ids + used, job.numbers + used
            if shares[number].chunks:
                part.ids, part.positions = part.distinct, job.dealt_positions + used
            else:
                part.first_position = first_position(job.query, shares[number].first)
                part.ids, part.count = job.query.indices + part.first_position, shares[number].ids
            for chunk in range(shares[number].chunks):
                size = chunks[chunk].cursors[digit]
                chunks[chunk].cursors[digit] = used + part.count
                part.count += size
            used += part.count
        chunks += shares[number].chunks
    job.task_starts[job.tasks] = job.part_count


cdef tuple _collect(Job* job, int team):
    cdef int64_t* table_starts
    cdef int64_t number, table = 0, rows = 0, entries = 0
    table_starts_array = new_vector(job.query.table_count + 1, INT64, &table_starts)
    for number in range(job.part_count + 1):
        while table <= (job.parts[number].table if number < job.part_count else job.query.table_count):
            table_starts[table] = rows
            table += 1
        if number < job.part_count:
            if job.parts[number].rows < 0:
                raise MemoryError("cannot allocate a hash table for the batch's ids")
            job.parts[number].first_row, job.parts[number].first_entry = rows, entries
            rows += job.parts[number].rows
            entries += job.parts[number].entries
    groups = (
        table_starts_array, new_vector(rows, INT64, &job.ids), new_vector(rows + 1, INT32, &job.starts),
        new_vector(entries, INT32, &job.positions),
    )
    job.starts[rows] = entries
    with nogil:
        for_each(_sort_parts, job, job.tasks, team)
    return groups


def group_by_row(query, bint alone):
    cdef QueryView seen = view_query(query)
    if seen.size > INT32_MAX:
        raise ValueError(f"a batch may hold at most {INT32_MAX:,} ids, not {seen.size:,}")
    cdef int team = 1 if alone else team_size(seen.size, IDS_PER_THREAD)
    cdef int64_t largest = LARGEST_PART if team == 1 else clamp(seen.size // team, SMALLEST_CUT, LARGEST_PART)
    cdef Block share_memory = new_block(seen.feature_count * sizeof(Share))
    cdef Share* shares = <Share*>share_memory.data
    cdef int64_t feature = 0, count = 0, parts = 0, chunks = 0, cursors = 0
    while feature < seen.feature_count:
        shares[count] = _share_from(&seen, feature, largest)
        feature = shares[count].last
        parts += shares[count].parts
        chunks += shares[count].chunks
        cursors += shares[count].parts * shares[count].chunks
        count += 1
    cdef Block memory = new_block(
        parts * sizeof(Part) + chunks * sizeof(Chunk) + 8 * (parts + 1) + 16 * seen.size + 4 * cursors
    )
    cdef Job job
    memset(&job, 0, sizeof(Job))
    job.query = &seen
    job.parts = <Part*>memory.data
    job.chunks = <Chunk*>(job.parts + parts)
    job.task_starts = <int64_t*>(job.chunks + chunks)
    job.dealt_ids = job.task_starts + parts + 1
    job.dealt_positions = <int32_t*>(job.dealt_ids + seen.size)
    job.numbers = job.dealt_positions + seen.size
    with nogil:
        _cut_chunks(&job, shares, count, job.numbers + seen.size)
        for_each(_count_chunk, &job, chunks, team)
        _cut_parts(&job, shares, count)
        for_each(_deal_chunk, &job, chunks, team)
        for_each(_number_parts, &job, job.tasks, team)
    return _collect(&job, team)
