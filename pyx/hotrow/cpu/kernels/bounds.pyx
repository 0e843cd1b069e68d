"""Scans of ids and offsets that only say whether anything is wrong.

Each collects the sign bits of differences, with no comparison or branch, so it vectorizes on every instruction set.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from hotrow.cpu.runtime.dtypes cimport INT64

ctypedef fused Word:
    uint32_t
    uint64_t


cdef inline bint _any_outside(const Word* ids, int64_t count, Word last_row) noexcept nogil:
    cdef Word signs = 0
    cdef int64_t position
    for position in range(count):
        # An id plus 1 wraps at the greatest int32, which the caller then examines and finds good or bad.
        signs |= <Word>(ids[position] + 1) | <Word>(last_row - ids[position])
    return signs >> (8 * sizeof(Word) - 1)


cdef inline bint _any_fall(const Word* offsets, int64_t count) noexcept nogil:
    cdef Word signs = offsets[0] if count else 0
    cdef int64_t position
    for position in range(1, count):
        signs |= offsets[position] | <Word>(offsets[position] - offsets[position - 1])
    return signs >> (8 * sizeof(Word) - 1)


cdef bint any_bad_id(const char* ids, int dtype, int64_t count, int64_t rows) noexcept nogil:
    if dtype == INT64:
        return _any_outside[uint64_t](<const uint64_t*>ids, count, rows - 1)
    return _any_outside[uint32_t](<const uint32_t*>ids, count, min(rows, <int64_t>INT32_MAX) - 1)


cdef bint any_bad_offset(const char* offsets, int dtype, int64_t count) noexcept nogil:
    if dtype == INT64:
        return _any_fall[uint64_t](<const uint64_t*>offsets, count)
    return _any_fall[uint32_t](<const uint32_t*>offsets, count)


cdef void widen(const char* values, int dtype, int64_t count, int64_t* out) noexcept nogil:
    cdef int64_t position
    if dtype == INT64:
        memcpy(out, values, count * sizeof(int64_t))
    else:
        for position in range(count):
            out[position] = (<const int32_t*>values)[position]


cdef BoundsKernels kernels = BoundsKernels(any_bad_id, any_bad_offset, widen)
table = PyCapsule_New(&kernels, NULL, NULL)
