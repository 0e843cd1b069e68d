"""The one place where jagged offsets are checked, and where jagged work is cut up by rows rather than by sequences.

Drivers work from a private copy, which is what gets checked, so a caller who changes the array during the call cannot
send a kernel out of bounds.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t
from libc.string cimport memcpy

from hotrow.cpu.runtime.arrays cimport contiguous
from hotrow.cpu.runtime.dtypes cimport INT32, INT64
from hotrow.cpu.runtime.pool cimport new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp
from hotrow.cpu.runtime.views cimport View


@cython.final
@cython.no_gc
cdef class Offsets:
    pass


@cython.final
@cython.no_gc
cdef class Parts:
    pass


cdef object integer_vector(object array, View* out, str name):
    if hasattr(array, "mask"):  # which an `attempt` brings here unread
        raise TypeError(f"{name} must not be a masked array")
    array = contiguous(array, out)
    if out.dtype != INT32 and out.dtype != INT64:
        raise TypeError(f"{name} must be int32 or int64")
    if out.ndim != 1:
        raise ValueError(f"{name} must have one axis")
    return array


cdef int _refuse_decrease(const int64_t* starts, str name) except -1:
    cdef int64_t at = 1
    while starts[at] >= starts[at - 1]:
        at += 1
    raise ValueError(f"{name} must never decrease, but {name}[{at}] is {starts[at]}, after {starts[at - 1]}")


cdef Offsets checked_offsets(object offsets, int64_t total, str name="offsets"):
    cdef View given
    offsets = integer_vector(offsets, &given, name)
    if given.size == 0:
        raise ValueError(f"{name} is empty, but must have one more entry than there are sequences, starting with 0")

    cdef Offsets checked = Offsets.__new__(Offsets)
    checked.memory = new_block(given.size * sizeof(int64_t))
    cdef int64_t* starts = <int64_t*>checked.memory.data
    cdef int64_t count = given.size - 1, i
    if given.dtype == INT64:
        memcpy(starts, given.data, given.size * sizeof(int64_t))
    else:
        for i in range(given.size):
            starts[i] = (<const int32_t*>given.data)[i]

    if starts[0] != 0:
        raise ValueError(f"{name} must start at 0, but {name}[0] is {starts[0]}")
    cdef int64_t longest = 0
    for i in range(count):
        if starts[i + 1] < starts[i]:
            _refuse_decrease(starts, name)
        longest = max(longest, starts[i + 1] - starts[i])
    if total != ANY_TOTAL and starts[count] != total:
        raise ValueError(f"{name} must end at {total}, the number of rows it divides, "
                         f"but {name}[{count}] is {starts[count]}")
    checked.starts, checked.count, checked.total, checked.longest = starts, count, starts[count], longest
    checked.dtype = given.dtype
    return checked


cdef int64_t _group_end(Offsets offsets, int64_t first, int64_t rows, int64_t slice_rows) noexcept:
    """The end of the shortest group from `first` that has `rows`, or the first sequence in it that must be cut."""
    cdef const int64_t* starts = offsets.starts
    cdef int64_t low = first, high = min(first + rows, offsets.count), middle, i
    cdef int64_t goal = starts[first] + first + rows
    while high - low > 1:
        middle = (low + high) // 2
        if starts[middle] + middle < goal:
            low = middle
        else:
            high = middle
    if offsets.longest > slice_rows:
        for i in range(first, high):
            if starts[i + 1] - starts[i] > slice_rows:
                return i
    return high


cdef Parts split_by_rows(Offsets offsets, int64_t rows, int64_t slice_rows):
    cdef const int64_t* starts = offsets.starts
    rows = clamp(rows, 1, offsets.total + offsets.count + 1)
    slice_rows = clamp(slice_rows, 1, offsets.longest + 1)
    # A cut sequence adds its full slices, a last one, and the short group before it.
    cdef int64_t most = (offsets.total + offsets.count) // rows + 1
    if offsets.longest > slice_rows:
        most += 3 * (offsets.total // slice_rows)
    if most > INT64_MAX // <int64_t>sizeof(Part):  # a broadcast array can have that many rows
        raise MemoryError(f"cannot allocate a plan for {offsets.total:,} rows")

    cdef Parts parts = Parts.__new__(Parts)
    parts.memory = new_block(most * sizeof(Part))
    cdef Part* items = <Part*>parts.memory.data
    cdef int64_t first = 0, last, begin, slices, index
    while first < offsets.count:
        last = first + 1
        if starts[last] - starts[first] > slice_rows:
            slices = ceil_div(starts[last] - starts[first], slice_rows)
            for index in range(slices):
                begin = starts[first] + index * slice_rows
                items[parts.count] = Part(
                    first, last, begin, min(begin + slice_rows, starts[last]), slices, index, parts.slots
                )
                parts.count += 1
                parts.slots += 1
        else:
            last = _group_end(offsets, first, rows, slice_rows)
            items[parts.count] = Part(first, last, starts[first], starts[last], 1, 0, 0)
            parts.count += 1
        first = last
    parts.items = items
    return parts
