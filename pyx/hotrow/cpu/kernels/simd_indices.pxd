"""The primitives of simd_indices.h, where each is described. Only kernel modules may cimport this."""

from libc.stdint cimport int32_t

from hotrow.cpu.kernels.simd cimport ivec, vec


cdef extern from "hotrow/cpu/kernels/simd_indices.h" nogil:
    ivec lanes_outside(int start, int stop)
    ivec vequal_or_nan(vec a, vec b)
    bint any_lane(ivec mask)
    ivec vtruncate(vec a)
    void istore(int32_t* p, ivec a)
    vec vgather(const float* table, ivec indices)
    vec vexponent(vec a)
    vec vfraction(vec a)
