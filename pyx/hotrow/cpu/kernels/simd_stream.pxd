"""The primitives of simd_stream.h, where each is described. Only kernel modules may cimport this."""

from libc.stdint cimport int64_t

from hotrow.cpu.kernels.simd cimport vec


cdef extern from "hotrow/cpu/kernels/simd_stream.h" nogil:
    enum:
        VECTOR_BYTES

    vec vsplice(vec a, vec b, int64_t count)
    void stream_fence()
    void vwrite(void* base, int64_t index, vec a, int count, int dtype, bint stream)
    vec vkeep(vec a, int count, vec b)
