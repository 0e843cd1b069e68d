"""Splits a query into a request for each rank, and a second query that makes the output from their replies.

A table's rows are asked for in one of three ways, each a *run*:

- Its distinct rows, each from its owner.
- For one feature of a table that one rank holds whole, the bags as they are.
- For one feature of a spread table, each bag's part that a rank holds. The second query adds up the parts.

A *section* is what one run asks of one rank. The second query's ids are the replies' rows, given as the float at which
each starts. It comes with its `Groups`, in which a section is a table, so that gradients are summed into the same
places. Runs are counted, laid out and then written, each by one thread.
"""

from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset

from hotrow.cpu.embeddings.queries cimport (
    Feature, GroupsView, QueryView, data_of, first_position, id_count, new_vector, view_groups, view_query,
)
from hotrow.cpu.embeddings.specs cimport POOL_MEAN, POOL_NONE, POOL_SUM
from hotrow.cpu.runtime.dtypes cimport FLOAT32, INT32, INT64
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.threads cimport for_each, team_size
from hotrow.cpu.sharding.messages cimport (
    ASK_WORDS, HEADER_WORDS, SPREAD, STATUS_FLOATS, Ask, Body, Header, body_at, body_words, owner_of, reply_floats,
    table_end,
)

import numpy as np


cdef enum:
    IDS_PER_THREAD = 8192

cdef struct Section:
    Ask ask
    Body body
    int64_t entries  # in the second query
    int64_t next_start  # cursors: in the replies,
    int64_t next_row  # in the groups' rows and entries,
    int64_t next_entry
    int64_t next_id  # and in the body
    int64_t bags

cdef struct Run:
    int64_t table
    int64_t first  # its features
    int64_t last
    bint pooled
    Section* sections  # one for each rank, or only one for the table's owner
    int64_t count

cdef struct Job:
    QueryView query
    GroupsView groups
    int64_t ranks
    Run* runs
    int32_t* id_owners  # scratch for each position of the query
    int32_t* row_owners  # and for each row of `groups`
    int32_t* row_shifts
    int64_t* row_starts
    Feature* features  # the second query. Distinct rows' entries keep their positions in the first.
    int64_t* indices
    int64_t* offsets
    float* weights
    int32_t* starts  # its groups
    int32_t* positions


cdef void _count_rows(const Job* job, const Run* run) noexcept nogil:
    cdef GroupsView groups = job.groups
    cdef int64_t row, begin = groups.table_starts[run.table], end = groups.table_starts[run.table + 1]
    cdef Section* section = run.sections
    if run.count == 1:
        section.ask.rows = section.ask.ids = end - begin
        section.entries = groups.starts[end] - groups.starts[begin]
        return
    for row in range(begin, end):
        job.row_owners[row] = owner_of(groups.ids[row], job.ranks)
    for row in range(begin, end):
        section = run.sections + job.row_owners[row]
        section.ask.rows += 1
        section.ask.ids += 1
        section.entries += groups.starts[row + 1] - groups.starts[row]


cdef void _count_parts(const Job* job, const Run* run) noexcept nogil:
    cdef Feature feature = job.query.features[run.first]
    cdef const int64_t* offsets = job.query.offsets + feature.first_bag
    cdef const int64_t* ids = job.query.indices
    cdef int32_t* owners = job.id_owners
    cdef int64_t bag, position, rank, ranks = job.ranks
    cdef Section* section
    for position in range(offsets[0], offsets[feature.bags]):
        owners[position] = owner_of(ids[position], ranks)
    for bag in range(feature.bags):
        for position in range(offsets[bag], offsets[bag + 1]):
            if ids[position] >= 0:
                section = run.sections + owners[position]
                section.ask.ids += 1
                section.ask.rows += section.bags <= bag
                section.bags = bag + 1
    for rank in range(ranks):
        run.sections[rank].entries, run.sections[rank].bags = run.sections[rank].ask.rows, 0


cdef void _count(void* given, int64_t item, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>given
    cdef const Run* run = job.runs + item
    cdef Section* section = run.sections
    cdef int64_t number
    memset(section, 0, run.count * sizeof(Section))
    for number in range(run.count):
        section[number].ask.table, section[number].ask.pooling = run.table, POOL_SUM if run.pooled else POOL_NONE
    if not run.pooled:
        _count_rows(job, run)
    elif run.count > 1:
        _count_parts(job, run)
    else:
        section.ask.pooling, section.ask.ids = job.query.features[run.first].pooling, id_count(&job.query, run.first)
        section.entries = section.ask.rows = job.query.features[run.first].bags


cdef inline void _put_id(Section* section, int64_t id) noexcept nogil:
    if section.body.wide:
        (<int64_t*>section.body.ids)[section.next_id] = id
    else:
        section.body.ids[section.next_id] = id
    section.next_id += 1


cdef inline void _put_ids(const Body* body, const int64_t* ids, int64_t count) noexcept nogil:
    cdef int64_t index
    cdef int32_t* out = body.ids
    if body.wide:
        memcpy(out, ids, count * sizeof(int64_t))
    else:
        for index in range(count):
            out[index] = ids[index]


cdef inline int64_t _put_row(const Job* job, Section* section, int64_t entries, int64_t dim) noexcept nogil:
    """Gives the section's next row so many entries, and returns where it starts in the replies."""
    job.starts[section.next_row] = section.next_entry
    section.next_row += 1
    section.next_entry += entries
    section.next_start += dim
    return section.next_start - dim


cdef void _copy_features(const Job* job, const Run* run, bint with_gaps) noexcept nogil:
    cdef int64_t number, position, begin, size
    cdef Feature feature
    for number in range(run.first, run.last):
        feature, begin = job.query.features[number], first_position(&job.query, number)
        size = id_count(&job.query, number)
        memcpy(
            job.offsets + job.features[number].first_bag, job.query.offsets + feature.first_bag,
            (feature.bags + 1) * sizeof(int64_t),
        )
        if with_gaps:
            memset(job.indices + begin, -1, size * sizeof(int64_t))
        for position in range(begin, begin + size if job.weights else begin):
            job.weights[position] = job.query.weights[position] if job.query.weights else 1


cdef void _write_rows(const Job* shared, const Run* run) noexcept nogil:
    cdef Job job = shared[0]  # a copy, which stores cannot alias
    cdef GroupsView groups = job.groups
    cdef int64_t begin = groups.table_starts[run.table], end = groups.table_starts[run.table + 1]
    cdef int64_t row, entry, number, ids = 0, dim = job.query.specs[run.table].dim
    cdef Section* section
    cdef Section only = run.sections[0]
    for number in range(run.first, run.last):
        ids += id_count(&job.query, number)
    _copy_features(&job, run, groups.starts[end] - groups.starts[begin] < ids)
    if run.count == 1:
        _put_ids(&only.body, groups.ids + begin, end - begin)
        for row in range(begin, end):
            job.row_shifts[row] = only.next_entry - groups.starts[row]
            job.row_starts[row] = _put_row(&job, &only, groups.starts[row + 1] - groups.starts[row], dim)
    else:
        for row in range(begin, end):
            section = run.sections + job.row_owners[row]
            _put_id(section, groups.ids[row])
            job.row_shifts[row] = section.next_entry - groups.starts[row]
            job.row_starts[row] = _put_row(&job, section, groups.starts[row + 1] - groups.starts[row], dim)
    row = begin
    for entry in range(groups.starts[begin], groups.starts[end]):
        job.indices[groups.positions[entry]] = job.row_starts[row]
        job.positions[entry + job.row_shifts[row]] = groups.positions[entry]
        row += groups.starts[row + 1] == entry + 1


cdef inline void _end_part(const Job* job, Section* section, int64_t position, float weight,
                           int64_t dim) noexcept nogil:
    """Ends a bag in the request, whose sum becomes an id of the second query."""
    section.body.ends[section.bags] = section.next_id
    section.bags += 1
    job.positions[section.next_entry] = position
    job.indices[position] = _put_row(job, section, 1, dim)
    if job.weights:
        job.weights[position] = weight


cdef void _write_bags(const Job* shared, const Run* run) noexcept nogil:
    cdef Job job = shared[0]
    cdef Section section = run.sections[0]
    cdef const int64_t* offsets = job.query.offsets + job.query.features[run.first].first_bag
    cdef int64_t* bounds = job.offsets + job.features[run.first].first_bag
    cdef int64_t bag, begin = offsets[0], position = bounds[0], dim = job.query.specs[run.table].dim
    _put_ids(&section.body, job.query.indices + begin, section.ask.ids)
    if section.body.weights:
        memcpy(section.body.weights, job.query.weights + begin, section.ask.ids * sizeof(float))
    for bag in range(section.ask.rows):
        section.next_id = offsets[bag + 1] - begin
        _end_part(&job, &section, position + bag, 1, dim)
        bounds[bag + 1] = position + bag + 1


cdef void _write_parts(const Job* shared, const Run* run) noexcept nogil:
    cdef Job job = shared[0]
    cdef Feature feature = job.query.features[run.first]
    cdef const int64_t* offsets = job.query.offsets + feature.first_bag
    cdef int64_t* bounds = job.offsets + job.features[run.first].first_bag
    cdef int64_t bag, position, rank, items, size = bounds[0], dim = job.query.specs[run.table].dim
    cdef Section* section
    cdef float weight
    for bag in range(feature.bags):
        items = 0
        for position in range(offsets[bag], offsets[bag + 1]):
            if job.query.indices[position] >= 0:
                section = run.sections + job.id_owners[position]
                if job.query.weights:
                    section.body.weights[section.next_id] = job.query.weights[position]
                _put_id(section, job.query.indices[position])
                items += 1
        weight = <float>1 / <float>max(items, 1) if feature.pooling == POOL_MEAN else <float>1
        for rank in range(job.ranks if items else 0):
            section = run.sections + rank
            if section.next_id > (section.body.ends[section.bags - 1] if section.bags else 0):
                _end_part(&job, section, size, weight, dim)
                size += 1
        bounds[bag + 1] = size


cdef void _write(void* given, int64_t item, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>given
    cdef const Run* run = job.runs + item
    if not run.pooled:
        _write_rows(job, run)
    elif run.count > 1:
        _write_parts(job, run)
    else:
        _write_bags(job, run)


cdef class Splitter:
    cdef Job job
    cdef const int64_t* table_owners
    cdef int64_t run_count, section_count
    cdef Block memory

    cdef int _cut_runs(self, const uint8_t* pooled) except -1:
        cdef const QueryView* query = &self.job.query
        cdef int64_t rows = self.job.groups.count, most_sections = 0, first
        for first in range(query.feature_count):
            most_sections += self.job.ranks if self.table_owners[query.features[first].table] == SPREAD else 1
        self.memory = new_block(
            query.feature_count * sizeof(Run) + most_sections * sizeof(Section) + rows * 16 + query.size * 4
        )
        self.job.runs = <Run*>self.memory.data
        cdef Section* sections = <Section*>(self.job.runs + query.feature_count)
        self.job.row_starts = <int64_t*>(sections + most_sections)
        self.job.row_owners = <int32_t*>(self.job.row_starts + rows)
        self.job.row_shifts = self.job.row_owners + rows
        self.job.id_owners = self.job.row_shifts + rows
        cdef Run run
        run.last = 0
        while run.last < query.feature_count:
            run.first, run.table, run.pooled = run.last, query.features[run.last].table, pooled[run.last]
            run.last = run.first + 1 if run.pooled else table_end(query, run.first)
            run.sections = sections + self.section_count
            run.count = self.job.ranks if self.table_owners[run.table] == SPREAD else 1
            self.job.runs[self.run_count] = run
            self.run_count += 1
            self.section_count += run.count
        return 0

    cdef inline int64_t _rank_of(self, const Run* run, int64_t number) noexcept:
        return number if self.table_owners[run.table] == SPREAD else self.table_owners[run.table]

    cdef tuple _lay_out_query(self, const uint8_t* pooled):
        """Each feature has offsets of its own, so there may be gaps between them. Pooled ones go after the others."""
        cdef Job* job = &self.job
        cdef int64_t number, member, bags = 0, size = 0
        cdef bint weighted = False
        cdef const Run* run
        features = new_vector(4 * job.query.feature_count, INT64, &job.features).reshape(-1, 4)
        for number in range(job.query.feature_count):
            job.features[number] = job.query.features[number]
            job.features[number].first_bag = bags
            bags += job.features[number].bags + 1
            if not pooled[number]:
                size, weighted = job.query.size, weighted or job.query.weights != NULL
        offsets = new_vector(bags, INT64, &job.offsets)
        for number in range(self.run_count):
            run = job.runs + number
            if run.pooled:
                weighted |= run.count > 1 and job.features[run.first].pooling == POOL_MEAN
                job.features[run.first].pooling = POOL_SUM
                job.offsets[job.features[run.first].first_bag] = size
                for member in range(run.count):
                    size += run.sections[member].entries
        job.weights = NULL
        weights = new_vector(size, FLOAT32, &job.weights) if weighted else None
        return features, new_vector(size, INT64, &job.indices), offsets, weights

    cdef tuple _lay_out_requests(self, int64_t own):
        cdef Job* job = &self.job
        cdef bint weighted = job.query.weights != NULL
        cdef Block memory = new_block(3 * job.ranks * sizeof(int64_t))
        cdef int64_t* asks = <int64_t*>memory.data  # each first a size, and then a cursor
        cdef int64_t* bodies = asks + job.ranks
        cdef int64_t* replies = bodies + job.ranks
        cdef int64_t number, member, rank, word = 0
        cdef Section* section
        cdef int32_t* out
        for rank in range(job.ranks):
            asks[rank], bodies[rank], replies[rank] = 0, 0, STATUS_FLOATS
        for number in range(self.run_count):
            for member in range(job.runs[number].count):
                section, rank = job.runs[number].sections + member, self._rank_of(job.runs + number, member)
                asks[rank] += 1
                bodies[rank] += body_words(&section.ask, job.query.specs, weighted)
                replies[rank] += reply_floats(&section.ask, job.query.specs)
        word_counts = [HEADER_WORDS + asks[rank] * ASK_WORDS + bodies[rank] for rank in range(job.ranks)]
        reply_sizes = [replies[rank] for rank in range(job.ranks)]
        words = new_vector(sum(word_counts), INT32, &out)
        cdef int64_t start = replies[own]
        for rank in range(job.ranks):
            (<Header*>(out + word))[0] = Header(asks[rank], weighted)
            bodies[rank], asks[rank] = word + HEADER_WORDS + asks[rank] * ASK_WORDS, word + HEADER_WORDS
            word += <int64_t>word_counts[rank]
            replies[rank] = STATUS_FLOATS + (start if rank != own else 0)
            start += <int64_t>reply_sizes[rank] if rank != own else 0
        for number in range(self.run_count):
            for member in range(job.runs[number].count):
                section, rank = job.runs[number].sections + member, self._rank_of(job.runs + number, member)
                (<Ask*>(out + asks[rank]))[0] = section.ask
                section.body = body_at(out + bodies[rank], &section.ask, job.query.specs, weighted)
                section.next_start = replies[rank]
                asks[rank] += ASK_WORDS
                bodies[rank] = section.body.next - out
                replies[rank] += reply_floats(&section.ask, job.query.specs)
        return words, word_counts, reply_sizes

    cdef tuple _lay_out_groups(self):
        """The query's own tables come first, with no rows, and then the sections."""
        cdef Job* job = &self.job
        cdef int64_t* first_rows
        cdef int64_t* tables
        cdef int64_t* starts
        cdef int64_t number, rows = 0, entries = 0, count = job.query.table_count + self.section_count
        cdef Section* section = job.runs[0].sections if self.run_count else NULL
        table_starts = new_vector(count + 1, INT64, &first_rows)
        places = new_vector(count, INT64, &tables), new_vector(count, INT64, &starts)
        for number in range(count):
            first_rows[number], tables[number], starts[number] = rows, number, 0
            if number >= job.query.table_count:
                section.next_row, section.next_entry = rows, entries
                tables[number], starts[number] = section.ask.table, section.next_start
                rows += section.ask.rows
                entries += section.entries
                section += 1
        first_rows[count] = rows
        groups = (
            table_starts, np.empty(rows, np.int64), new_vector(rows + 1, INT32, &job.starts),
            new_vector(entries, INT32, &job.positions),
        )
        job.starts[rows] = entries
        return groups, *places


def split_query(query, groups, pooled, table_owners, int64_t ranks, int64_t own, bint background):
    """`groups` are those of the features that are not `pooled`. The replies lie in order of rank, but `own` first.

    Returns the requests with their sizes and those of their replies; the second query's fields; and its groups' fields,
    with the table that each of their tables stands for and the float at which its rows start. Their `ids` are unset.
    """
    cdef Splitter splitter = Splitter.__new__(Splitter)
    cdef Job* job = &splitter.job
    job.query, job.groups, job.ranks = view_query(query), view_groups(groups), ranks
    if max(job.query.size, len(query.offsets)) > INT32_MAX // 2:
        raise ValueError(f"a batch may hold at most {INT32_MAX // 2:,} ids and as many bags")
    splitter.table_owners = <int64_t*>data_of(table_owners)
    splitter._cut_runs(<uint8_t*>data_of(pooled))
    cdef int team = 1 if background else team_size(job.query.size, IDS_PER_THREAD)
    with nogil:
        for_each(_count, job, splitter.run_count, team)
    result = (
        splitter._lay_out_requests(own), splitter._lay_out_query(<uint8_t*>data_of(pooled)), splitter._lay_out_groups()
    )
    with nogil:
        for_each(_write, job, splitter.run_count, team)
    return result
