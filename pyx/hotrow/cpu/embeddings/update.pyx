"""Sums each row's gradient, and either steps the row with it or hands it back.

Rows go to threads in runs of at most PIECE entries. A *heavy* row, with more entries than that, is summed in pieces by
any threads, and the pieces are then added in order. So the sum depends only on the order of the row's own entries.

A gradient with a value that may be too large is summed twice: first to check each row, and then for the step.
"""

from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from hotrow.cpu.embeddings.gradients cimport Sources, locate_gradients
from hotrow.cpu.embeddings.portions cimport for_each_in_portions
from hotrow.cpu.embeddings.queries cimport (
    GroupsView, QueryView, Slices, cut_into_slices, data_of, spec_of, view_groups, view_query,
)
from hotrow.cpu.embeddings.specs cimport Addressing, RuleSpec, StepSpec, harmless_magnitude, plan_step
from hotrow.cpu.kernels.update cimport LEAST_SCRATCH, RowRun, Terms, UpdateKernels
from hotrow.cpu.runtime.arrays cimport empty
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp, round_up

from hotrow.cpu.embeddings.grouping import group_by_row


cdef enum:
    PIECE = 2048  # results depend on this
    SHORTEST_RUN = 64
    RUNS_PER_THREAD = 8
    SCRATCH_GAP = 1024  # floats between two threads' scratch, or the cores' prefetchers compete

cdef struct Item:
    # The rows [row, row + rows) of a table; or, with `partial`, the entries [bounds[0], bounds[1]) of a heavy row.
    int64_t table
    int64_t row
    int64_t rows
    float* partial
    int32_t bounds[2]

cdef struct Job:
    QueryView query
    GroupsView groups
    Terms terms
    Item* items
    int64_t item_count
    int64_t* task_starts  # small items share a task
    int64_t tasks
    int team
    int64_t* heavy  # the first item of each heavy row
    int64_t heavy_count
    float* scratch
    int64_t scratch_stride
    const Addressing* addressing  # these three to step the rows
    const int64_t* places
    const StepSpec* steps
    float** sums  # or, for each table, where its sums go
    char* refused  # or, for each table, whether a row fails the check
    float scale

cdef const UpdateKernels* kernels = <const UpdateKernels*>load_kernels("update")


cdef void _finish_rows(const Job* job, const Item* item, const int32_t* starts, const Terms* terms,
                       int worker) noexcept nogil:
    cdef RowRun run = RowRun(job.query.specs + item.table, NULL, job.groups.ids + item.row, NULL, starts, item.rows)
    cdef int64_t row_in_table = item.row - job.groups.table_starts[item.table]
    cdef float* scratch = job.scratch + worker * job.scratch_stride
    if job.refused:
        if not kernels.stays_finite(&run, terms, job.scale, scratch):
            job.refused[item.table] = True
    elif job.sums:
        kernels.add_up(&run, terms, job.sums[item.table] + row_in_table * run.spec.dim)
    else:
        run.addressing, run.places = job.addressing + item.table, job.places + item.row
        kernels.apply(&run, terms, job.steps + item.table, scratch)


cdef void _run_task(void* given, int64_t task, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>given
    cdef const Item* item
    cdef RowRun piece
    cdef int64_t number
    for number in range(job.task_starts[task], job.task_starts[task + 1]):
        item = job.items + number
        if item.partial:
            piece = RowRun(job.query.specs + item.table, NULL, NULL, NULL, &item.bounds[0], 1)
            kernels.add_up(&piece, &job.terms, item.partial)
        else:
            _finish_rows(job, item, job.groups.starts + item.row, &job.terms, worker)


cdef void _finish_heavy_row(void* given, int64_t number, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>given
    cdef const Item* item = job.items + job.heavy[number]
    cdef float* total = item.partial
    cdef int64_t piece, column, dim = job.query.specs[item.table].dim
    for piece in range(1, ceil_div(job.groups.starts[item.row + 1] - job.groups.starts[item.row], PIECE)):
        for column in range(dim):
            total[column] += item[piece].partial[column]
    cdef int32_t one_entry[2]
    one_entry[0], one_entry[1] = 0, 1
    cdef Terms terms = Terms(&one_entry[0], <const float**>&total, NULL)
    _finish_rows(job, item, one_entry, &terms, worker)


cdef inline int64_t _run_end(const int32_t* starts, int64_t row, int64_t end, int64_t entries) noexcept nogil:
    """Where the longest run from `row` ends that has at most so many entries; it has one row at least."""
    cdef int64_t middle, low = row + 1, high = min(end, row + entries)
    while low < high:
        middle = (low + high + 1) // 2
        if starts[middle] - starts[row] <= entries:
            low = middle
        else:
            high = middle - 1
    return low


cdef void _plan(Job* job, int64_t run_entries, float* partials) noexcept nogil:
    cdef const int32_t* starts = job.groups.starts
    cdef int64_t table, end, entry, in_task = run_entries
    cdef Item item
    for table in range(job.query.table_count):
        item.table, item.row, end = table, job.groups.table_starts[table], job.groups.table_starts[table + 1]
        entry = starts[item.row]
        while item.row < end and job.query.specs[table].trains:
            item.rows, item.partial = _run_end(starts, item.row, end, run_entries) - item.row, NULL
            item.bounds[0], item.bounds[1] = entry, min(<int64_t>starts[item.row + item.rows], entry + PIECE)
            if starts[item.row + 1] - starts[item.row] > PIECE:
                if entry == starts[item.row]:
                    job.heavy[job.heavy_count] = job.item_count
                    job.heavy_count += 1
                item.partial = partials
                partials += round_up(job.query.specs[table].dim, 16)
            if in_task >= run_entries // 2:
                job.task_starts[job.tasks], in_task = job.item_count, 0
                job.tasks += 1
            job.items[job.item_count] = item
            job.item_count += 1
            in_task += item.bounds[1] - entry
            entry = item.bounds[1]
            if entry == starts[item.row + item.rows]:
                item.row += item.rows
    job.task_starts[job.tasks] = job.item_count


cdef Sources _prepare(Job* job, object query, object gradients, bint screen=False, float scale=1):
    memset(job, 0, sizeof(Job))
    job.query, job.scale = view_query(query), scale
    cdef Slices slices = cut_into_slices(&job.query)
    cdef int64_t feature, widest = 1
    for feature in range(job.query.feature_count):
        widest = max(widest, spec_of(&job.query, feature).dim)
    cdef float limit = harmless_magnitude(job.query.size, widest, scale, job.query.weights != NULL) if screen else 0
    job.team = slices.cut.team
    return locate_gradients(&job.query, slices.cut, gradients, limit)


cdef int _run(Job* job, Sources sources, object groups) except -1:
    job.groups = view_groups(groups)
    cdef const int32_t* starts = job.groups.starts
    cdef int64_t table, in_table, width, partial_floats = 0, entries = starts[job.groups.count]
    job.terms = Terms(job.groups.positions, sources.rows, job.query.weights)
    job.item_count = job.tasks = job.heavy_count = 0
    job.scratch_stride = LEAST_SCRATCH + SCRATCH_GAP
    for table in range(job.query.table_count):
        in_table = starts[job.groups.table_starts[table + 1]] - starts[job.groups.table_starts[table]]
        width = round_up(job.query.specs[table].dim, 16)
        partial_floats += 2 * (in_table // PIECE) * width
        job.scratch_stride = max(job.scratch_stride, width + SCRATCH_GAP)
    cdef int64_t run_entries = clamp(entries // (job.team * RUNS_PER_THREAD), SHORTEST_RUN, PIECE)
    # Any two items in a row, within a table, hold more than `run_entries` entries, but for the ends of heavy rows.
    cdef int64_t capacity = 3 * (entries // run_entries) + job.query.table_count + 1
    cdef int64_t floats = job.team * job.scratch_stride + partial_floats
    cdef Block memory = new_block(floats * sizeof(float) + capacity * (sizeof(Item) + 2 * sizeof(int64_t)))
    job.scratch = <float*>memory.data
    job.items = <Item*>(job.scratch + floats)
    job.task_starts = <int64_t*>(job.items + capacity)
    job.heavy = job.task_starts + capacity
    with nogil:
        _plan(job, run_entries, job.scratch + job.team * job.scratch_stride)
        for_each_in_portions(_run_task, job, job.tasks, job.team)
        for_each_in_portions(_finish_heavy_row, job, job.heavy_count, job.team)
    return 0


def not_finite_error(tables, refused):
    """What either back end raises for an update. `refused` has a flag for each table."""
    first, *others = [table.name for table, flag in zip(tables, refused) if flag]
    more = f" (and of {len(others)} more)" if others else ""
    return FloatingPointError(
        f"the gradient of table {first!r}{more} is NaN, infinite, or too large to square in float32; no row was updated"
    )


cdef int _check_rows(Job job, Sources sources, object groups, object layout) except -1:
    cdef bytearray refused = bytearray(job.query.table_count)
    job.refused = refused
    _run(&job, sources, groups)
    if any(refused):
        raise not_finite_error(layout.tables, refused)
    return 0


def check_gradient(query, gradients, double scale):
    cdef Job job
    cdef Sources sources = _prepare(&job, query, gradients, True, scale)
    if not sources.harmless:
        _check_rows(job, sources, query.groups or group_by_row(query, False), query.layout)


def update_rows(query, gradients, double scale, rules, steps, bint checked, rows):
    cdef Job job
    cdef Sources sources = _prepare(&job, query, gradients, not checked, scale)
    groups = rows.groups
    if not (checked or sources.harmless):
        _check_rows(job, sources, groups, query.layout)
    job.addressing = <Addressing*>data_of(rows.addressing)
    job.places = <int64_t*>data_of(groups.ids if rows.places is None else rows.places)
    cdef const RuleSpec* given = <RuleSpec*>data_of(rules)
    cdef Block memory = new_block(job.query.table_count * sizeof(StepSpec))
    cdef int64_t* counts = <int64_t*>data_of(steps)
    cdef int64_t feature, table
    job.steps = <StepSpec*>memory.data
    for table in range(job.query.table_count):
        (<StepSpec*>memory.data)[table] = plan_step(given + table, scale, counts[table] + 1)
    if rows.admit is not None:  # compiled too, so that Ctrl-C cannot come between the counting and the step
        rows.admit()
    _run(&job, sources, groups)
    for feature in range(job.query.feature_count):
        table = job.query.features[feature].table
        if feature == 0 or table != job.query.features[feature - 1].table:
            counts[table] += job.query.specs[table].trains


def sum_by_row(query, groups, gradients):
    cdef Job job
    cdef Sources sources = _prepare(&job, query, gradients)
    cdef const int64_t* table_starts = view_groups(groups).table_starts
    cdef Block memory = new_block(job.query.table_count * sizeof(float*))
    cdef int64_t shape[2]
    cdef int64_t feature, table
    job.sums = <float**>memory.data
    sums = {}
    for feature in range(job.query.feature_count):
        table = job.query.features[feature].table
        if job.query.specs[table].trains and table not in sums:
            shape[0] = table_starts[table + 1] - table_starts[table]
            shape[1] = job.query.specs[table].dim
            sums[table] = empty(query.indices, 2, shape, FLOAT32, <char**>(job.sums + table))
    _run(&job, sources, groups)
    return sums


def sum_into(query, groups, gradients, out, starts):
    cdef Job job
    cdef Sources sources = _prepare(&job, query, gradients)
    addresses = starts * sizeof(float) + <int64_t>data_of(out)
    job.sums = <float**>data_of(addresses)
    _run(&job, sources, groups)
