"""Sums of float32 in fixed point. Nothing is rounded until the end, so the order of the terms does not matter."""

from libc.math cimport NAN, ldexp
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy


cdef extern from *:
    ctypedef long long int128_t "__int128"

cdef enum:
    BINS = 4
    BIN_EXPONENTS = 64  # a term then has at most 87 bits, which leaves room for 2^40 of them

cdef struct ExactSum:
    # All zeros is an empty sum. Bin i counts in units of 2^(i * BIN_EXPONENTS - 150).
    int128_t bins[BINS]
    float not_finite  # the sum of such terms


cdef inline void add_term(ExactSum* total, float term) noexcept nogil:
    cdef uint32_t bits
    memcpy(&bits, &term, 4)
    cdef uint32_t exponent = bits >> 23 & 255
    if exponent == 255:
        total.not_finite += term
        return
    cdef int64_t digits = (bits & 0x7fffff) | (0x800000 if exponent else 0), sign = 1 - 2 * <int64_t>(bits >> 31)
    exponent += exponent == 0
    total.bins[exponent // BIN_EXPONENTS] += <int128_t>(sign * digits) * <int128_t>(
        <uint64_t>1 << exponent % BIN_EXPONENTS
    )


cdef inline float rounded_total(const ExactSum* sums, int64_t count, int64_t stride) noexcept nogil:
    """Of `count` sums that lie `stride` apart."""
    cdef double total = 0
    cdef int128_t units
    cdef int64_t i
    cdef int index
    for index in range(BINS):
        units = 0
        for i in range(count):
            units += sums[i * stride].bins[index]
        if units:
            total += ldexp(<double>units, index * <int>BIN_EXPONENTS - 150)
    for i in range(count):
        total += sums[i * stride].not_finite
    return total if total == total else NAN  # whichever NaN came first
