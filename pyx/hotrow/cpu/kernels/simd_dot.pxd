"""The primitives of simd_dot.h, where each is described."""

from libc.stdint cimport int64_t

from hotrow.cpu.kernels.simd cimport vec


cdef extern from "hotrow/cpu/kernels/simd_dot.h" nogil:
    enum:
        NATIVE_DOT

    vec vsplat_word(const float* p)
    vec vfrom_int32(vec words)
    vec vbfloat16_half(vec words, int half)
    vec vint8_half(vec words, int half)
    vec vpair_bfloat16(vec first, vec second, bint exact)
    vec vinsert_byte(vec words, vec whole, int byte)
    void vstore_codes(void* base, int64_t index, vec whole)
    vec vdot_bfloat16(vec a, vec b, vec sums)
    vec vdot_int8(vec a, vec b, vec sums)
