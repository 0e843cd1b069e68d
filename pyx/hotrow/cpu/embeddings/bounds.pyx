"""Checks ids and offsets, and takes the snapshots that a batch holds.

The threads only flag the chunks in which something may be wrong. Counting, reporting and repair, which are rare, happen
afterwards only in the flagged chunks, so the mode never enters the inner loop.
"""

from libc.stdint cimport int64_t

from hotrow.cpu.embeddings.queries cimport QueryView, data_of, new_vector, view_query
from hotrow.cpu.kernels.bounds cimport BoundsKernels
from hotrow.cpu.runtime.arrays cimport contiguous
from hotrow.cpu.runtime.dtypes cimport INT64, dtype_bytes, load_index, store_index
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.views cimport View


cdef enum:
    CHUNK = 4096
    VALUES_PER_THREAD = 8192
    OFFSETS = -1

cdef struct Chunk:
    char* values
    int dtype
    int64_t begin
    int64_t count
    int64_t rows  # OFFSETS for a chunk of offsets
    int64_t feature
    int64_t* copy  # where the values go first, or NULL
    bint flagged

cdef const BoundsKernels* kernels = <const BoundsKernels*>load_kernels("bounds")


cdef void _scan_chunk(void* job, int64_t item, int worker) noexcept nogil:
    cdef Chunk* chunk = <Chunk*>job + item
    cdef int dtype = chunk.dtype
    cdef const char* values = chunk.values + chunk.begin * dtype_bytes(dtype)
    if chunk.copy:
        kernels.widen(values, dtype, chunk.count, chunk.copy + chunk.begin)
        # The copy is what gets checked: the caller's array may be changing.
        values, dtype = <const char*>(chunk.copy + chunk.begin), INT64
    if chunk.rows == OFFSETS:
        chunk.flagged = kernels.any_bad_offset(values, dtype, chunk.count)
    elif not chunk.copy:
        chunk.flagged = kernels.any_bad_id(values, dtype, chunk.count, chunk.rows)


cdef class Scan:
    cdef Block memory
    cdef Chunk* chunks
    cdef int64_t count, capacity, values

    cdef int add(self, Chunk whole) except -1:
        cdef int64_t end = whole.begin + whole.count
        self.values += whole.count
        while whole.begin < end:
            if self.count == self.capacity:
                raise ValueError("the offsets changed while they were being checked")
            whole.count = min(end - whole.begin, <int64_t>CHUNK)
            self.chunks[self.count] = whole
            self.count += 1
            whole.begin += CHUNK
        return 0

    cdef int run(self) except -1:
        cdef int team = team_size(self.values, VALUES_PER_THREAD)
        if self.values < CHUNK:  # too brief to be worth handing the GIL over
            for_each_static(_scan_chunk, self.chunks, self.count, 1)
        else:
            with nogil:
                for_each_static(_scan_chunk, self.chunks, self.count, team)
        return 0

    cdef bint offsets_rise(self) noexcept:
        """Whether the offsets are in order, within the chunks and from each to the next."""
        cdef Chunk chunk
        for item in range(self.count):
            chunk = self.chunks[item]
            if chunk.copy:
                chunk.values, chunk.dtype = <char*>chunk.copy, INT64
            if chunk.rows == OFFSETS and (chunk.flagged or chunk.begin and (
                load_index(chunk.values, chunk.begin - 1, chunk.dtype)
                > load_index(chunk.values, chunk.begin, chunk.dtype)
            )):
                return False
        return True

    cdef tuple bad_ids(self, char* repaired, int64_t replacement):
        """How many there are, and the feature and position of the first. They are replaced in `repaired`, if given."""
        cdef int64_t item, position, value, faults = 0, feature = 0, first = 0
        cdef Chunk* chunk
        for item in range(self.count):
            chunk = self.chunks + item
            for position in range(chunk.begin, chunk.begin + chunk.count * chunk.flagged):
                value = load_index(chunk.values, position, chunk.dtype)
                if not -1 <= value < chunk.rows:
                    if not faults:
                        feature, first = chunk.feature, position
                    faults += 1
                    if repaired:
                        store_index(repaired, position, replacement, chunk.dtype)
        return faults, feature, first


cdef Scan _new_scan(int64_t values, int64_t runs):
    cdef Scan scan = Scan.__new__(Scan)
    scan.capacity = ceil_div(values, CHUNK) + runs
    scan.memory = new_block(scan.capacity * sizeof(Chunk))
    scan.chunks = <Chunk*>scan.memory.data
    return scan


cdef int _refuse_offsets(const char* offsets, int dtype, int64_t count, int64_t total) except -1:
    cdef int64_t position, value, before = load_index(offsets, 0, dtype)
    if before:
        raise ValueError(f"offsets must start at 0, but offsets[0] is {before}")
    for position in range(1, count):
        value = load_index(offsets, position, dtype)
        if value < before:
            raise ValueError(f"offsets must not decrease, but offsets[{position}] is {value}, after {before}")
        before = value
    raise ValueError(f"offsets must end at the number of ids, {total}, but offsets[{count - 1}] is {before}")


cdef inline bint _spans(const char* offsets, int dtype, int64_t count, int64_t total) noexcept:
    return load_index(offsets, 0, dtype) == 0 and load_index(offsets, count - 1, dtype) == total


def snapshot_ids(indices, offsets):
    cdef View ids, bounds
    indices, offsets = contiguous(indices, &ids), contiguous(offsets, &bounds)
    cdef int64_t* ids_copy
    cdef int64_t* bounds_copy
    copies = new_vector(ids.size, INT64, &ids_copy), new_vector(bounds.size, INT64, &bounds_copy)
    # One after the other, so that each thread copies the portion of both that it will look up.
    cdef Scan scan = _new_scan(ids.size, 1)
    scan.add(Chunk(ids.data, ids.dtype, 0, ids.size, 0, 0, ids_copy, False))
    scan.run()
    scan = _new_scan(bounds.size, 1)
    scan.add(Chunk(bounds.data, bounds.dtype, 0, bounds.size, OFFSETS, 0, bounds_copy, False))
    scan.run()
    if not (scan.offsets_rise() and _spans(<char*>bounds_copy, INT64, bounds.size, ids.size)):
        _refuse_offsets(<char*>bounds_copy, INT64, bounds.size, ids.size)
    return copies


def are_rows(ids, int64_t rows):
    """Whether none of a query's ids is bad, or -1."""
    cdef const int64_t* values = <int64_t*>data_of(ids)
    cdef int64_t position, signs = 0, count = len(ids)
    for position in range(count):
        signs |= values[position]
    return signs >= 0 and not kernels.any_bad_id(<const char*>values, INT64, count, rows)


def find_bad_ids(query, repaired):
    cdef QueryView seen = view_query(query)
    cdef Scan scan = _new_scan(seen.size, seen.feature_count)
    cdef int64_t number, begin, end
    for number in range(seen.feature_count):
        begin = seen.offsets[seen.features[number].first_bag]
        end = seen.offsets[seen.features[number].first_bag + seen.features[number].bags]
        scan.add(Chunk(
            <char*>seen.indices, INT64, begin, end - begin, seen.specs[seen.features[number].table].rows, number, NULL,
            False,
        ))
    scan.run()
    return scan.bad_ids(<char*>data_of(repaired), -1)


cdef int64_t _repair_offsets(char* offsets, int dtype, int64_t count, int64_t total) noexcept nogil:
    """Makes the offsets start at 0, rise and end at `total`, and returns how many it changed."""
    cdef int64_t position, value, mended = 0, faults = 0
    for position in range(count):
        value = load_index(offsets, position, dtype)
        mended = total if position == count - 1 else clamp(value, mended, total) if position else 0
        if mended != value:
            store_index(offsets, position, mended, dtype)
            faults += 1
    return faults


def check_bounds(rows_per_table, indices, offsets, bint repair):
    cdef View rows, ids, bounds
    rows_per_table = contiguous(rows_per_table, &rows)
    plain_indices, plain_offsets = contiguous(indices, &ids), contiguous(offsets, &bounds)
    cdef int64_t table, end, begin = 0, offset_faults = 0, bags = (bounds.size - 1) // max(rows.size, 1)
    for table in range(rows.size):
        if load_index(rows.data, table, rows.dtype) < 0:
            raise ValueError(f"rows_per_table[{table}] is negative: {load_index(rows.data, table, rows.dtype)}")
    cdef Scan scan = _new_scan(bounds.size, 1)
    scan.add(Chunk(bounds.data, bounds.dtype, 0, bounds.size, OFFSETS, 0, NULL, False))
    scan.run()
    if not (scan.offsets_rise() and _spans(bounds.data, bounds.dtype, bounds.size, ids.size)):
        if not repair or not bags and ids.size or bounds.dtype != INT64 and ids.size >> 31:
            _refuse_offsets(bounds.data, bounds.dtype, bounds.size, ids.size)
        offset_faults = _repair_offsets(bounds.data, bounds.dtype, bounds.size, ids.size)
        if plain_offsets is not offsets:
            offsets[...] = plain_offsets
    scan = _new_scan(ids.size, rows.size)
    for table in range(rows.size):
        end = clamp(load_index(bounds.data, (table + 1) * bags, bounds.dtype), begin, ids.size)
        scan.add(Chunk(
            ids.data, ids.dtype, begin, end - begin, load_index(rows.data, table, rows.dtype), table, NULL, False
        ))
        begin = end
    scan.run()
    id_faults, table, position = scan.bad_ids(NULL, 0)
    value = load_index(ids.data, position, ids.dtype) if id_faults else 0
    if id_faults and repair:
        scan.bad_ids(ids.data, 0)
        if plain_indices is not indices:
            indices[...] = plain_indices
    return offset_faults, id_faults, table, position, value
