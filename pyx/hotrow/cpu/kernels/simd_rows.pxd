"""The primitives of simd_rows.h, and the formulas of rules.h over vectors."""

from libc.stdint cimport int64_t, uint64_t, uintptr_t

from hotrow.cpu.kernels.simd cimport vec


cdef extern from "hotrow/cpu/kernels/simd_rows.h" nogil:
    ctypedef struct uvec:
        pass

    bint rarely(bint condition)
    uvec columns_from(int64_t first)
    vec vmax_magnitude(vec most, vec a)
    void prefetch_cpu_line(uintptr_t address, bint writes)
    void prefetch_bytes(const void* p, int64_t size, int64_t most, bint may_straddle, bint writes)
    int64_t covered_bytes(int64_t size, int format)
    vec vload_row(const char* row, int64_t column, int count, int format)
    void vstore_row(char* row, int64_t column, vec a, int count, int format)

    vec saturated(vec x, int format)
    uint64_t row_key(uint64_t key, int64_t id)
    uint64_t step_key(uint64_t key, int64_t step)
    uvec column_bits(uint64_t row, uvec column)
    vec initial_value(uint64_t row, uvec column, float range)
    vec round_stochastically(vec x, uvec noise, int format)
    float rowwise_rate(const void* step, float mean_square, float* squares)
    vec stepped_weight(const void* step, int state, float rate, vec weight, vec gradient, vec* first, vec* second,
                       int format)
