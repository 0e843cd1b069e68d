"""The primitives of simd_masks.h, where each is described. Only kernel modules may cimport this."""

from libc.stdint cimport int64_t, uint64_t

from hotrow.cpu.kernels.simd cimport vec


cdef extern from "hotrow/cpu/kernels/simd_masks.h" nogil:
    uint64_t at_least_bits(vec a, vec b)
    int copy_marked(uint64_t bits, const float* scores, const int64_t* ids, float* to_scores, int64_t* to_ids)
    int count_bits "__builtin_popcountll"(uint64_t bits)
    int lowest_bit "__builtin_ctzll"(uint64_t bits)
