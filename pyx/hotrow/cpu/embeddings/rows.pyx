"""Whole rows: the memory for tables, first values, and copies in and out."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.embeddings.queries cimport QueryView, data_of, id_places_of, new_vector, spec_of, view_query
from hotrow.cpu.embeddings.specs cimport ROW_FLOAT32, Addressing, TableSpec, is_ruined, state_at, weights_at
from hotrow.cpu.kernels.update cimport UpdateKernels
from hotrow.cpu.runtime.arrays cimport contiguous
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport map_huge_pages, unmap_huge_pages
from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.views cimport View

import numpy as np

cnp.import_array()


cdef extern from * nogil:
    void __builtin_prefetch(const void* memory)

cdef enum:
    POSITIONS_AT_ONCE = 2048
    ROWS_AHEAD = 24
    BYTES_PER_ITEM = 64 << 10
    SMALLEST_MAPPED = 2 << 20

cdef struct Job:
    void (*visit)(const Job* job, int64_t row) noexcept nogil
    const TableSpec* spec
    const Addressing* addressing
    const int64_t* places  # or ids
    char* array  # the caller's records or values
    int64_t count
    int64_t rows_per_item
    int portions  # these three for writing
    bint encodes  # values, where the others are records
    int64_t given_bytes

cdef const UpdateKernels* kernels = <const UpdateKernels*>load_kernels("update")


cdef class Mapping:
    cdef void* data
    cdef int64_t size

    def __dealloc__(self):
        if self.data:
            unmap_huge_pages(self.data, self.size)


def table_memory(cnp.npy_intp size):
    if size < SMALLEST_MAPPED:
        memory = np.zeros(size + 64, np.uint8)
        return memory[-<int64_t>data_of(memory) & 63:][:size]
    cdef Mapping mapping = Mapping.__new__(Mapping)
    mapping.data, mapping.size = map_huge_pages(size), size
    if mapping.data == NULL:
        raise MemoryError(f"cannot allocate {size:,} bytes for the tables; give them a path to keep them on disk")
    memory = cnp.PyArray_SimpleNewFromData(1, &size, cnp.NPY_UINT8, mapping.data)
    cnp.set_array_base(memory, mapping)
    return memory


cdef void initialize_record(const TableSpec* spec, int64_t id, char* record) noexcept nogil:
    memset(record + spec.weight_bytes, 0, spec.state_bytes)
    kernels.encode(spec, id, NULL, record, <float*>(record + spec.weight_bytes))


cdef void _run_item(void* given, int64_t item, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>given
    cdef int64_t row
    for row in range(item * job.rows_per_item, min((item + 1) * job.rows_per_item, job.count)):
        job.visit(job, row)


cdef int _run(Job* job) except -1:
    job.rows_per_item = ceil_div(BYTES_PER_ITEM, job.spec.weight_bytes)
    cdef int team = team_size(job.count, job.rows_per_item)
    with nogil:
        for_each_static(_run_item, job, ceil_div(job.count, job.rows_per_item), team)
    return 0


cdef inline char* _record(const Job* job, int64_t number) noexcept nogil:
    return job.array + number * (job.spec.weight_bytes + job.spec.state_bytes)


cdef object _new_records(Job* job):
    cdef int64_t size = job.spec.weight_bytes + job.spec.state_bytes
    return new_vector(job.count * size // 4, FLOAT32, &job.array).view(np.uint8).reshape(job.count, size)


cdef void _initialize_in_place(const Job* job, int64_t row) noexcept nogil:
    kernels.encode(job.spec, row, NULL, weights_at(job.addressing, row), state_at(job.addressing, row))


def initialize_tables(layout, addressing):
    cdef Job job
    cdef int64_t table
    job.visit = _initialize_in_place
    for table in range(len(layout.specs)):
        job.spec, job.addressing = <TableSpec*>data_of(layout.specs) + table, <Addressing*>data_of(addressing) + table
        job.count = job.spec.rows
        _run(&job)


cdef void _initialize_copy(const Job* job, int64_t row) noexcept nogil:
    initialize_record(job.spec, job.places[row], _record(job, row))


def initial_records(layout, table, ids):
    cdef Job job
    ids = np.ascontiguousarray(ids, np.int64)
    job.visit, job.spec = _initialize_copy, <TableSpec*>data_of(layout.specs[table])
    job.places, job.count = <int64_t*>data_of(ids), ids.size
    records = _new_records(&job)
    _run(&job)
    return records


cdef Job _job_on_table(object query, object rows) except *:
    """For a query of one feature."""
    cdef QueryView seen = view_query(query)
    cdef Job job
    memset(&job, 0, sizeof(Job))
    job.spec, job.count = spec_of(&seen, 0), seen.size
    job.addressing = <Addressing*>data_of(rows.addressing) + seen.features[0].table
    return job


cdef void _read_record(const Job* job, int64_t position) noexcept nogil:
    cdef char* record = _record(job, position)
    cdef int64_t place = job.places[position]
    if place < 0:
        memset(record, 0, job.spec.weight_bytes + job.spec.state_bytes)
    else:
        memcpy(record, weights_at(job.addressing, place), job.spec.weight_bytes)
        memcpy(record + job.spec.weight_bytes, state_at(job.addressing, place), job.spec.state_bytes)


def read_records(query, rows):
    cdef Job job = _job_on_table(query, rows)
    places = id_places_of(query, rows)
    job.visit, job.places = _read_record, <int64_t*>data_of(places)
    records = _new_records(&job)
    _run(&job)
    return records


cdef inline void _heal(float* state, int64_t size) noexcept nogil:
    cdef int64_t i
    cdef int ruined = False
    for i in range(size // 4):
        ruined |= is_ruined(state[i])
    if ruined:
        memset(state, 0, size)


cdef inline void _write_row(const Job* job, int64_t position) noexcept nogil:
    cdef char* weights = weights_at(job.addressing, job.places[position])
    cdef float* state = state_at(job.addressing, job.places[position])
    cdef const float* values = <const float*>job.array + position * job.spec.dim
    if job.encodes and job.spec.trains:
        _heal(state, job.spec.state_bytes)
    if not job.encodes:
        memcpy(weights, _record(job, position), job.spec.weight_bytes)
        memcpy(state, _record(job, position) + job.spec.weight_bytes, job.spec.state_bytes)
    elif job.spec.format != ROW_FLOAT32:
        kernels.encode(job.spec, 0, values, weights, state)
    elif job.spec.dim == 1:
        (<float*>weights)[0] = values[0]
    else:
        memcpy(weights, values, job.spec.weight_bytes)


cdef void _write_portion(void* given, int64_t portion, int worker) noexcept nogil:
    """A row belongs to one portion, by its page of memory, and is written in the order given: the last value wins."""
    cdef Job job = (<Job*>given)[0]
    cdef int64_t own[POSITIONS_AT_ONCE]
    cdef int64_t position, number, offset, count, first = 0, prefetched = min(job.spec.weight_bytes, <int64_t>512)
    cdef uint64_t page
    while first < job.count:
        count = 0
        for position in range(first, min(first + POSITIONS_AT_ONCE, job.count)):
            page = <uint64_t>weights_at(job.addressing, job.places[position]) >> 12
            own[count] = position
            count += (job.places[position] >= 0) & (
                <int64_t>((page * 0x9e3779b97f4a7c15ULL >> 32) * job.portions >> 32) == portion
            )
        for number in range(-ROWS_AHEAD, count):
            if number + ROWS_AHEAD < count:
                for offset in range(0, prefetched, 64):
                    __builtin_prefetch(weights_at(job.addressing, job.places[own[number + ROWS_AHEAD]]) + offset)
                    __builtin_prefetch(job.array + own[number + ROWS_AHEAD] * job.given_bytes + offset)
                for offset in range(0, min(job.spec.state_bytes, <int64_t>512), 64):
                    __builtin_prefetch(<char*>state_at(job.addressing, job.places[own[number + ROWS_AHEAD]]) + offset)
            if number >= 0:
                _write_row(&job, own[number])
        first += POSITIONS_AT_ONCE


def write_rows(query, values, rows):
    cdef Job job = _job_on_table(query, rows)
    cdef View given
    values, places = contiguous(values, &given), id_places_of(query, rows)
    job.array, job.places, job.encodes = given.data, <int64_t*>data_of(places), given.dtype == FLOAT32
    job.given_bytes = given.shape[1] * given.itemsize
    job.portions = team_size(job.count * (job.spec.weight_bytes + 64), 2 * BYTES_PER_ITEM)
    if rows.admit is not None:
        rows.admit()
    with nogil:
        for_each_static(_write_portion, &job, job.portions, job.portions)
