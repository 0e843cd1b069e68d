from libc.stdint cimport int64_t

from hotrow.cpu.runtime.pool cimport Block
from hotrow.cpu.runtime.views cimport View


cdef enum:
    ANY_TOTAL = -1


cdef class Offsets:
    # A checked, private copy. Sequence i is rows [starts[i], starts[i + 1]). Hold the object while `starts` is in use.
    cdef const int64_t* starts
    cdef int64_t count  # of sequences
    cdef int64_t total  # of rows
    cdef int64_t longest
    cdef int dtype  # that the caller's array had
    cdef Block memory


# Describes an int32 or int64 array of one axis, made contiguous, and returns what owns it. Raises for any other.
cdef object integer_vector(object array, View* out, str name)

# Raises ValueError unless `offsets`, an int32 or int64 array, starts at 0, never decreases and ends at `total`.
cdef Offsets checked_offsets(object offsets, int64_t total, str name=*)


cdef struct Part:
    # Rows [begin, end), which are either the whole sequences [first, last) or one of the `slices` of sequence `first`.
    int64_t first
    int64_t last
    int64_t begin
    int64_t end
    int64_t slices  # 1 for whole sequences. A sequence's slices are consecutive parts.
    int64_t slice  # which of them this is
    int64_t slot  # numbers the slices of all sequences from 0, to index their partial sums


cdef class Parts:
    cdef const Part* items
    cdef int64_t count
    cdef int64_t slots
    cdef Block memory


# Work items of about equal cost that cover every sequence, empty ones too. Short sequences are grouped until they have
# `rows` rows, counting one extra for each. A sequence longer than `slice_rows` is cut at the multiples of that, so how
# it is cut depends neither on its neighbours nor on the thread count.
cdef Parts split_by_rows(Offsets offsets, int64_t rows, int64_t slice_rows)


cdef inline int64_t sequence_of_row(const int64_t* starts, int64_t count, int64_t row) noexcept nogil:
    """The sequence that holds `row`, which must be below the total."""
    cdef int64_t low = 0, middle
    while count - low > 1:
        middle = (low + count) // 2
        if starts[middle] <= row:
            low = middle
        else:
            count = middle
    return low
