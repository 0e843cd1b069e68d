"""The primitives of simd_lanes.h, where each is described. Only kernel modules may cimport this."""

from libc.stdint cimport int32_t, int64_t

from hotrow.cpu.kernels.simd cimport ivec, vec


cdef extern from "hotrow/cpu/kernels/simd_lanes.h" nogil:
    ivec iload(const int32_t* p)
    ivec iless(ivec a, int32_t b)
    vec vpermute(vec a, ivec source)
    vec vspread(const vec* a, int64_t lane)
    vec vjoin(vec a, vec b, bint largest)
    vec vfold_groups(vec a, int group, bint largest)
    vec vfold_rows(const vec* rows, bint largest)
