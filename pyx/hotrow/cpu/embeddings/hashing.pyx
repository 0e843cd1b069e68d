"""The hash behind `hash_ids`, which can never change: rows on disk are found through it.

Text is its UTF-8 bytes through 64-bit FNV-1a; an integer is its own 64 bits. Either is then scrambled as in rules.h and
taken modulo the number of rows.
"""

from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport UINT64_MAX, int64_t, uint8_t, uint64_t

from hotrow.cpu.embeddings.queries cimport data_of, new_vector
from hotrow.cpu.runtime.dtypes cimport INT64
from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.threads cimport for_each_static, team_size

import operator


cdef extern from "hotrow/shared/rules.h" nogil:
    uint64_t row_key(uint64_t key, int64_t id)
    ctypedef unsigned long long uint128 "unsigned __int128"

cdef enum:
    CHUNK = 4096

cdef struct Modulus:
    uint64_t divisor
    uint64_t reciprocal

cdef struct Job:
    const uint64_t* values
    int64_t* ids
    int64_t count
    Modulus rows


cdef inline Modulus _modulus(uint64_t rows) noexcept:
    return Modulus(rows, UINT64_MAX // rows)


cdef inline int64_t _id_for(uint64_t value, Modulus rows) noexcept nogil:
    """A product with the reciprocal is several times faster than a division, and its quotient is at most 1 too low."""
    cdef uint64_t mixed = row_key(0x9e3779b97f4a7c15ULL, value)
    cdef uint64_t left = mixed - <uint64_t>(<uint128>mixed * rows.reciprocal >> 64) * rows.divisor
    return min(left, left - rows.divisor)


cdef inline uint64_t _fnv1a(const char* text, Py_ssize_t size) noexcept nogil:
    cdef uint64_t state = 0xcbf29ce484222325ULL
    cdef Py_ssize_t position
    for position in range(size):
        state = (state ^ <uint8_t>text[position]) * 0x100000001b3ULL
    return state


cdef uint64_t _bits_of(object value) except? 0:
    cdef Py_ssize_t size
    cdef const char* text
    if isinstance(value, str):
        text = PyUnicode_AsUTF8AndSize(value, &size)
        return _fnv1a(text, size)
    if isinstance(value, bytes):
        return _fnv1a(value, len(value))
    if not hasattr(value, "__index__"):
        raise TypeError(f"hash_ids takes strings, bytes, integers and None, not {type(value).__name__}")
    value = operator.index(value)
    if not -(1 << 63) <= value < 1 << 64:
        raise ValueError(f"{value} does not fit in 64 bits; hash it as a string")
    return <uint64_t><int64_t>value if value < 0 else <uint64_t>value


def hash_objects(list values, uint64_t rows):
    cdef int64_t* out
    cdef int64_t position
    cdef Modulus modulus = _modulus(rows)
    ids = new_vector(len(values), INT64, &out)
    for position in range(len(values)):
        value = values[position]
        out[position] = -1 if value is None else _id_for(_bits_of(value), modulus)
    return ids


cdef void _hash_chunk(void* given, int64_t chunk, int worker) noexcept nogil:
    cdef Job job = (<Job*>given)[0]
    cdef int64_t position
    for position in range(chunk * CHUNK, min((chunk + 1) * CHUNK, job.count)):
        job.ids[position] = _id_for(job.values[position], job.rows)


def hash_integers(values, uint64_t rows):
    cdef Job job = Job(<const uint64_t*>data_of(values), NULL, values.size, _modulus(rows))
    cdef int team = team_size(job.count, 2 * CHUNK)
    ids = new_vector(job.count, INT64, &job.ids)
    with nogil:
        for_each_static(_hash_chunk, &job, ceil_div(job.count, CHUNK), team)
    return ids
