"""How the drivers see a query, its groups and its output, and how they cut it into work for the threads.

The facade has checked everything in a query, and none of it changes, so nothing here is checked again.
"""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from hotrow.cpu.embeddings.specs cimport POOL_NONE, TableSpec
from hotrow.cpu.runtime.arrays cimport empty
from hotrow.cpu.runtime.dtypes cimport INT64, dtype_bytes
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp, portion_start, round_up
from hotrow.cpu.runtime.threads cimport for_each_static, team_size

import numpy as np

cnp.import_array()


cdef enum:
    # Costs are in bytes moved, where a row counts at least a CPU cache line.
    COST_PER_THREAD = 48 << 10
    MOST_COST_PER_TASK = 2 << 20
    TASKS_PER_THREAD = 3
    FLOATS_APART = 64
    UNALIGNED_FLOATS_APART = 320
    FEWEST_SAMPLES = 16
    FEWEST_SHARING_A_FEATURE = 4
    ENTRIES_PER_SPREAD = 4096

cdef object _AN_NDARRAY = np.empty(0)


cdef void* data_of(object array) except? NULL:
    """The memory of a contiguous ndarray; NULL for None."""
    return NULL if array is None else cnp.PyArray_DATA(<cnp.ndarray?>array)


cdef object new_vector(int64_t size, int dtype, void* data):
    """A new ndarray, whose address is stored in the pointer at `data`."""
    return empty(_AN_NDARRAY, 1, &size, dtype, <char**>data)


cdef QueryView view_query(object query) except *:
    specs, features, indices = query.layout.specs, query.features, query.indices
    return QueryView(
        <TableSpec*>data_of(specs), len(specs), <Feature*>data_of(features), len(features),
        <int64_t*>data_of(indices), len(indices), <int64_t*>data_of(query.offsets), <float*>data_of(query.weights),
    )


cdef GroupsView view_groups(object groups) except *:
    table_starts, ids, starts, positions = groups
    return GroupsView(
        <int64_t*>data_of(table_starts), <int64_t*>data_of(ids), len(ids), <int32_t*>data_of(starts),
        <int32_t*>data_of(positions),
    )


cdef inline int64_t _cost(const QueryView* query, int64_t feature, int64_t ids, int64_t rows) noexcept:
    return ids * (spec_of(query, feature).weight_bytes + 64) + rows * 4 * spec_of(query, feature).dim


cdef class Slices:
    pass


cdef Slice _portion_of(const QueryView* query, int64_t feature, int64_t portions, int64_t portion) noexcept:
    cdef Slice piece
    piece.feature, piece.first = feature, portion_start(output_rows(query, feature), portions, portion)
    piece.count = portion_start(output_rows(query, feature), portions, portion + 1) - piece.first
    if query.features[feature].pooling == POOL_NONE:
        piece.offsets = NULL
        piece.begin = first_position(query, feature) + piece.first
        piece.end = piece.begin + piece.count
    else:
        piece.offsets = query.offsets + query.features[feature].first_bag + piece.first
        piece.begin, piece.end = piece.offsets[0], piece.offsets[piece.count]
    return piece


cdef void _cut_by_feature(const QueryView* query, int64_t grain, Cut* cut) noexcept:
    cdef int64_t feature, rows, portions, portion, in_task = 0
    cdef Slice piece
    for feature in range(query.feature_count):
        rows = output_rows(query, feature)
        portions = min(ceil_div(_cost(query, feature, id_count(query, feature), rows), grain), rows)
        for portion in range(portions):
            piece = _portion_of(query, feature, portions, portion)
            if cut.count == 0 or in_task >= grain // 2:
                cut.task_starts[cut.tasks] = cut.count
                cut.tasks += 1
                in_task = 0
            in_task += _cost(query, feature, piece.end - piece.begin, piece.count)
            cut.slices[cut.count] = piece
            cut.count += 1


cdef void _cut_by_sample(const QueryView* query, int64_t tasks, Cut* cut) noexcept:
    cdef int64_t task, feature
    cut.tasks = tasks
    for task in range(tasks):
        cut.task_starts[task] = cut.count
        for feature in range(query.feature_count):
            cut.slices[cut.count] = _portion_of(query, feature, tasks, task)
            cut.count += 1


cdef Slices cut_into_slices(const QueryView* query, int64_t shared_width=0):
    """`shared_width` is the floats in an output row that all features write side by side, or 0.

    A thread takes whole features, and so has their rows in its cache for the update. Where there will be none, and the
    threads would write to the same few CPU cache lines of every output row, it takes some samples of all features.
    """
    cdef Slices owner = Slices.__new__(Slices)
    cdef Cut* cut = &owner.cut
    cdef int64_t feature, total = 0
    cdef bint whole_cpu_lines = True, trains = False
    for feature in range(query.feature_count):
        whole_cpu_lines &= spec_of(query, feature).dim % 16 == 0
        trains |= spec_of(query, feature).trains
        total += _cost(query, feature, id_count(query, feature), output_rows(query, feature))
    cut.cost, cut.team = total, team_size(total, COST_PER_THREAD)
    cdef int64_t grain = clamp(total // (cut.team * TASKS_PER_THREAD), COST_PER_THREAD, MOST_COST_PER_TASK)
    cdef int64_t tasks = round_up(total // grain, cut.team)
    cdef bint by_sample = (
        cut.team > 1 and 0 < shared_width < cut.team * (FLOATS_APART if whole_cpu_lines else UNALIGNED_FLOATS_APART)
        and not trains and query.features[0].bags >= FEWEST_SAMPLES * tasks
    )
    cdef int64_t capacity = tasks * query.feature_count if by_sample else tasks + query.feature_count
    owner.memory = new_block(capacity * sizeof(Slice) + (capacity + 1) * sizeof(int64_t))
    cut.slices = <Slice*>(<Block>owner.memory).data
    cut.task_starts = <int64_t*>(cut.slices + capacity)
    if by_sample:
        _cut_by_sample(query, tasks, cut)
    else:
        _cut_by_feature(query, grain, cut)
    cut.task_starts[cut.tasks] = cut.count
    return owner


cdef void joined_shape(const QueryView* query, int64_t* shape) noexcept:
    """Pooled features stand side by side, and unpooled ones below each other."""
    cdef int64_t feature
    shape[0] = shape[1] = 0
    for feature in range(query.feature_count):
        if query.features[feature].pooling == POOL_NONE:
            shape[0], shape[1] = shape[0] + id_count(query, feature), spec_of(query, feature).dim
        else:
            shape[0], shape[1] = query.features[feature].bags, shape[1] + spec_of(query, feature).dim


cdef void split_window(const QueryView* query, Window joined, Window* windows) noexcept:
    cdef int64_t feature
    for feature in range(query.feature_count):
        windows[feature] = joined
        if query.features[feature].pooling == POOL_NONE:
            joined.data += id_count(query, feature) * joined.stride * dtype_bytes(joined.dtype)
        else:
            joined.data += spec_of(query, feature).dim * dtype_bytes(joined.dtype)


def runs_of(query):
    """As `Query.runs`, for one on the host."""
    cdef QueryView seen = view_query(query)
    cdef int64_t feature, start
    runs = []
    for feature in range(seen.feature_count):
        start = first_position(&seen, feature)
        runs.append((start, start + id_count(&seen, feature), seen.features[feature].table))
    runs.sort()
    return runs


cdef struct Spread:
    GroupsView groups
    const int64_t* places
    int64_t* out


cdef int64_t _row_of(const GroupsView* groups, int64_t entry) noexcept nogil:
    cdef int64_t middle, low = 0, high = groups.count
    while high - low > 1:
        middle = (low + high) // 2
        if groups.starts[middle] <= entry:
            low = middle
        else:
            high = middle
    return low


cdef void _spread(void* given, int64_t item, int worker) noexcept nogil:
    """Marks the rows' ends first, so that the loop over entries has neither a branch nor a load to wait for."""
    cdef Spread job = (<Spread*>given)[0]
    cdef int64_t first = item * ENTRIES_PER_SPREAD, end = job.groups.starts[job.groups.count]
    cdef int64_t entry, count = min(end - first, <int64_t>ENTRIES_PER_SPREAD), row = _row_of(&job.groups, first)
    cdef const int32_t* start = job.groups.starts + row + 1
    cdef char ends_row[ENTRIES_PER_SPREAD]
    memset(ends_row, 0, count)
    while start[0] < first + count:
        ends_row[start[0] - 1 - first] = True
        start += 1
    for entry in range(count):
        job.out[job.groups.positions[first + entry]] = job.places[row]
        row += ends_row[entry]


def places_by_id(query, groups, places, bint background):
    cdef Spread job = Spread(view_groups(groups), <int64_t*>data_of(places), NULL)
    cdef int64_t size = len(query.indices)
    id_places = new_vector(size, INT64, &job.out)
    cdef int team = 1 if background else team_size(size, 2 * ENTRIES_PER_SPREAD)
    if team < FEWEST_SHARING_A_FEATURE:  # they would write the same lines of the processor's cache
        team = min(team, len(query.features))
    with nogil:
        if job.groups.starts[job.groups.count] < size:
            memset(job.out, -1, size * sizeof(int64_t))
        for_each_static(_spread, &job, ceil_div(job.groups.starts[job.groups.count], ENTRIES_PER_SPREAD), team)
    return id_places


cdef object id_places_of(object query, object rows):
    if rows.id_places is not None:
        return rows.id_places
    return query.indices if rows.places is None else places_by_id(query, rows.groups, rows.places, False)
