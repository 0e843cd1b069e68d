"""Selecting whole sequences, and making offsets from lengths.

The gradient of a selection is gathered rather than scattered: each sequence sums its own copies, in their order, so
threads never share an output and the bits do not depend on them.
"""

from libc.stdint cimport INT32_MAX, INT64_MAX, int64_t, uint64_t
from libc.string cimport memset

from hotrow.cpu.jagged.offsets cimport ANY_TOTAL, Offsets, Part, Parts, checked_offsets, integer_vector, split_by_rows
from hotrow.cpu.jagged.runs cimport empty_with, jagged_values, kernels, write_all
from hotrow.cpu.kernels.jagged cimport Runs
from hotrow.cpu.runtime.arrays cimport SAME_DTYPE, empty
from hotrow.cpu.runtime.dtypes cimport FLOAT16, INT32, INT64, load_index, store_index
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport portion_start, safe_div
from hotrow.cpu.runtime.threads cimport for_each, team_size
from hotrow.cpu.runtime.views cimport View


cdef enum:
    PART = 32768  # elements read by one work item
    BLOCK = 8  # lengths added in one turn of the loop


cdef inline int64_t _largest(int dtype) noexcept nogil:
    return INT64_MAX if dtype == INT64 else INT32_MAX


cdef int _refuse_total(int dtype) except -1:
    raise ValueError(f"the lengths add up to more than {'int64' if dtype == INT64 else 'int32'} offsets can hold")


cdef inline uint64_t _add_lengths(char* out, const char* lengths, int64_t count, int dtype) noexcept nogil:
    """Returns the union of their bits, which is no less than any of them."""
    cdef uint64_t total = 0, seen = 0, first, second
    cdef int64_t block, pair, at
    store_index(out, 0, 0, dtype)
    for block in range(count // BLOCK):
        for pair in range(<int>BLOCK // 2):  # by pairs, which halves the chain of additions
            at = block * BLOCK + 2 * pair
            first, second = load_index(lengths, at, dtype), load_index(lengths, at + 1, dtype)
            seen |= first | second
            store_index(out, at + 1, total + first, dtype)
            total += first + second
            store_index(out, at + 2, total, dtype)
    for at in range(count - count % BLOCK, count):
        first = load_index(lengths, at, dtype)
        seen |= first
        total += first
        store_index(out, at + 1, total, dtype)
    return seen


cdef int _check_lengths(const View* lengths) except -1:
    cdef int64_t total = 0, length, i
    for i in range(lengths.size):
        length = load_index(lengths.data, i, lengths.dtype)
        if length < 0:
            raise ValueError(f"lengths must not be negative, but lengths[{i}] is {length}")
        if length > _largest(lengths.dtype) - total:
            _refuse_total(lengths.dtype)
        total += length
    return 0


def lengths_to_offsets(lengths):
    cdef View given
    lengths = integer_vector(lengths, &given, "lengths")
    cdef int64_t size = given.size + 1
    cdef uint64_t bound
    cdef char* out
    offsets = empty(lengths, 1, &size, SAME_DTYPE, &out)
    if given.dtype == INT64:
        bound = _add_lengths(out, given.data, given.size, INT64)
    else:
        bound = _add_lengths(out, given.data, given.size, INT32)
    if bound > <uint64_t>(_largest(given.dtype) // size):
        _check_lengths(&given)
    return offsets


cdef class Selection:
    """A checked copy of the chosen sequences' numbers, and where each starts in the result."""

    cdef int64_t* chosen
    cdef int64_t* starts
    cdef int64_t count
    cdef Block memory

    def __init__(self, Offsets offsets, indices):
        cdef View given
        indices = integer_vector(indices, &given, "indices")
        cdef int64_t count = given.size, total = 0, largest = _largest(offsets.dtype), index, length, i
        self.memory = new_block((2 * count + 1) * sizeof(int64_t))
        cdef int64_t* chosen = <int64_t*>self.memory.data
        cdef int64_t* starts = chosen + count
        starts[0] = 0
        for i in range(count):
            index = load_index(given.data, i, given.dtype)
            if not 0 <= index < offsets.count:
                raise IndexError(f"indices[{i}] is {index}, but there are {offsets.count} sequences")
            length = offsets.starts[index + 1] - offsets.starts[index]
            if length > largest - total:
                _refuse_total(offsets.dtype)
            total += length
            chosen[i], starts[i + 1] = index, total
        self.chosen, self.starts, self.count = chosen, starts, count


def jagged_index_select(values, offsets, indices):
    cdef Runs runs
    cdef View source
    memset(&runs, 0, sizeof(runs))
    values = jagged_values(values, &source, &runs.row_bytes)
    cdef Offsets given = checked_offsets(offsets, source.shape[0])
    cdef Selection selection = Selection(given, indices)
    cdef int64_t size = selection.count + 1, i
    cdef char* data
    out = empty_with(values, [selection.starts[selection.count]], &source, 1, &runs.out)
    out_offsets = empty(values, 1, &size, given.dtype, &data)
    for i in range(size):
        store_index(data, i, selection.starts[i], given.dtype)
    for i in range(selection.count):
        selection.chosen[i] = given.starts[selection.chosen[i]] * runs.row_bytes
    runs.source, runs.source_bytes = source.data, source.size * source.itemsize
    runs.begins, runs.ends, runs.places = selection.starts, selection.starts + 1, selection.chosen
    runs.dense_bytes = runs.source_bytes
    write_all(&runs, selection.count, given.longest, None)
    return out, out_offsets


cdef struct Job:
    char* out
    const char* grad
    int dtype
    int64_t cols
    const int64_t* starts
    const int64_t* copies  # sequence i's are [copies[i], copies[i + 1]) in `places`
    const int64_t* places  # how many elements each copy lies beyond its sequence
    const Part* parts


cdef void _add_part(void* context, int64_t item, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Part part = job.parts[item]
    cdef int64_t i, begin, end
    for i in range(part.first, part.last):
        begin, end = job.starts[i] * job.cols, job.starts[i + 1] * job.cols
        if part.slices > 1:
            begin, end = (
                begin + portion_start(end - begin, part.slices, part.slice),
                begin + portion_start(end - begin, part.slices, part.slice + 1),
            )
        kernels.add_runs(
            job.out, job.grad, job.places + job.copies[i], job.copies[i + 1] - job.copies[i], begin, end, job.dtype
        )


def jagged_index_select_backward(grad, offsets, indices, int64_t total):
    cdef View source
    cdef int64_t row_bytes, i, index
    cdef Job job
    grad = jagged_values(grad, &source, &row_bytes)
    cdef Offsets given = checked_offsets(offsets, total)
    cdef Selection selection = Selection(given, indices)
    if source.dtype > FLOAT16 or source.shape[0] != selection.starts[selection.count]:
        raise ValueError("the gradient must have a floating dtype, and one row for each selected row")
    out = empty_with(grad, [given.total], &source, 1, &job.out)
    if row_bytes == 0:
        return out
    job.grad, job.dtype, job.cols, job.starts = source.data, source.dtype, row_bytes // source.itemsize, given.starts

    # A counting sort of the copies by their sequence. Filling `places` moves each start one entry down, to `copies`.
    cdef Block memory = new_block((given.count + 2 + selection.count) * sizeof(int64_t))
    cdef int64_t* copies = <int64_t*>memory.data
    cdef int64_t* places = copies + given.count + 2
    memset(copies, 0, (given.count + 2) * sizeof(int64_t))
    for i in range(selection.count):
        copies[selection.chosen[i] + 2] += 1
    for i in range(given.count):
        copies[i + 2] += copies[i + 1]
    for i in range(selection.count):
        index = selection.chosen[i]
        places[copies[index + 1]] = (selection.starts[i] - given.starts[index]) * job.cols
        copies[index + 1] += 1

    # The work is split by the rows read and written, so that a short sequence that was chosen often is cut up too.
    cdef int64_t size = given.count + 1
    cdef int64_t* work
    work_offsets = empty(grad, 1, &size, INT64, <char**>&work)
    work[0] = 0
    for i in range(given.count):
        work[i + 1] = work[i] + (given.starts[i + 1] - given.starts[i]) * (copies[i + 1] - copies[i] + 1)
    cdef int64_t rows = safe_div(PART, job.cols)
    cdef Parts parts = split_by_rows(checked_offsets(work_offsets, ANY_TOTAL), rows, 8 * rows)
    job.copies, job.places, job.parts = copies, places, parts.items
    cdef int team = team_size(<double>work[given.count] * job.cols, PART)
    with nogil:
        for_each(_add_part, &job, parts.count, team)
    return out
