"""Lookups, and the gradients of per-sample weights. Each bag is pooled by one thread, in order."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from hotrow.cpu.embeddings.gradients cimport Sources, locate_gradients
from hotrow.cpu.embeddings.max_pooling cimport POOL_MAX, POOL_WINNERS
from hotrow.cpu.embeddings.portions cimport for_each_in_portions
from hotrow.cpu.embeddings.queries cimport (
    QueryView, Slice, Slices, Window, cut_into_slices, data_of, first_position, id_places_of, joined_shape,
    output_rows, spec_of, split_window, view_query,
)
from hotrow.cpu.embeddings.specs cimport POOL_MEAN, POOL_NONE, Addressing
from hotrow.cpu.kernels.lookup cimport Bags, LookupKernels
from hotrow.cpu.runtime.arrays cimport empty
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block


cdef enum:
    SLICES_ANNOUNCED = 32
    IDS_ANNOUNCED = 256  # the rows of more would leave L1 before their turn
    BRIEF_COST = 400 << 10  # takes less time than handing the GIL to another thread and back

cdef const LookupKernels* kernels = <const LookupKernels*>load_kernels("lookup")


cdef inline Bags _bags(const Lookup* job, const Slice* piece) noexcept nogil:
    cdef int64_t table = job.query.features[piece.feature].table
    cdef Bags bags = Bags(
        job.query.specs + table, job.addressing + table, job.places, job.query.weights, piece.offsets, piece.count,
        piece.begin, piece.end, job.query.features[piece.feature].pooling == POOL_MEAN, NULL, 0,
    )
    if job.windows:
        bags.out_stride = job.windows[piece.feature].stride
        bags.out = <float*>job.windows[piece.feature].data + piece.first * bags.out_stride
    return bags


cdef inline void _pool(const QueryView* query, int64_t feature, const Bags* bags) noexcept nogil:
    cdef int64_t pooling = query.features[feature].pooling
    if pooling in (POOL_MAX, POOL_WINNERS):
        kernels.pool_max(bags, pooling == POOL_WINNERS, first_position(query, feature))
    else:
        kernels.pool(bags)


cdef void _run_task(void* given, int64_t task, int worker) noexcept nogil:
    """Announces several slices before it reads any, so that the rows of small ones are fetched together."""
    cdef const Lookup* job = <const Lookup*>given
    cdef Bags bags[SLICES_ANNOUNCED]
    cdef int64_t number, count, ids, first = job.cut.task_starts[task]
    while first < job.cut.task_starts[task + 1]:
        count = ids = 0
        while count < min(job.cut.task_starts[task + 1] - first, <int64_t>SLICES_ANNOUNCED) and ids < IDS_ANNOUNCED:
            bags[count] = _bags(job, job.cut.slices + first + count)
            kernels.announce(bags + count)
            ids += bags[count].end - bags[count].begin
            count += 1
        for number in range(count):
            if job.windows:
                _pool(job.query, job.cut.slices[first + number].feature, bags + number)
            else:
                kernels.dot(bags + number, job.sources, job.dots)
        first += count


cdef void run_lookup(const Lookup* job) noexcept nogil:
    for_each_in_portions(_run_task, <void*>job, job.cut.tasks, job.cut.team)


cdef int _run(Lookup* job, object query, object rows) except -1:
    places = id_places_of(query, rows)
    job.addressing, job.places = <Addressing*>data_of(rows.addressing), <int64_t*>data_of(places)
    if job.cut.team == 1 and job.cut.cost < BRIEF_COST:
        run_lookup(job)
    else:
        with nogil:
            run_lookup(job)
    return 0


cdef object _new_output(object like, const int64_t* shape, Window* window):
    window.stride, window.dtype = shape[1], FLOAT32
    return empty(like, 2, shape, FLOAT32, &window.data)


def lookup_rows(query, like, bint joined, rows):
    cdef QueryView seen = view_query(query)
    cdef Block plan = new_block(seen.feature_count * sizeof(Window))
    cdef Window* windows = <Window*>plan.data
    cdef Window whole
    cdef int64_t shape[2]
    cdef int64_t feature
    if joined:
        joined_shape(&seen, shape)
        output = _new_output(like, shape, &whole)
        split_window(&seen, whole, windows)
    else:
        output = []
        for feature in range(seen.feature_count):
            shape[0], shape[1] = output_rows(&seen, feature), spec_of(&seen, feature).dim
            output.append(_new_output(like, shape, windows + feature))
    cdef bint side_by_side = joined and seen.feature_count > 1 and seen.features[0].pooling != POOL_NONE
    cdef Slices slices = cut_into_slices(&seen, shape[1] if side_by_side else 0)
    cdef Lookup job = Lookup(&seen, slices.cut, NULL, NULL, windows, NULL, NULL)
    _run(&job, query, rows)
    return output


def weight_gradients(query, like, gradients, rows):
    cdef QueryView seen = view_query(query)
    cdef Slices slices = cut_into_slices(&seen)
    cdef Sources sources = locate_gradients(&seen, slices.cut, gradients)
    cdef Lookup job = Lookup(&seen, slices.cut, NULL, NULL, NULL, sources.rows, NULL)
    output = empty(like, 1, &seen.size, FLOAT32, <char**>&job.dots)
    memset(job.dots, 0, seen.size * sizeof(float))
    _run(&job, query, rows)
    return output


def lookup_into(query, out, starts, rows):
    cdef QueryView seen = view_query(query)
    cdef Block plan = new_block(seen.feature_count * sizeof(Window))
    cdef Window* windows = <Window*>plan.data
    cdef float* floats = <float*>data_of(out)
    cdef const int64_t* start = <int64_t*>data_of(starts)
    cdef int64_t feature
    for feature in range(seen.feature_count):
        windows[feature] = Window(<char*>(floats + start[feature]), spec_of(&seen, feature).dim, FLOAT32)
    cdef Slices slices = cut_into_slices(&seen)
    cdef Lookup job = Lookup(&seen, slices.cut, NULL, NULL, windows, NULL, NULL)
    _run(&job, query, rows)
