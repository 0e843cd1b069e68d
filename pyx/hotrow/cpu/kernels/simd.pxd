"""The primitives of simd.h, where each is described. Only kernel modules may cimport this."""

from libc.stdint cimport int32_t, int64_t


cdef extern from "hotrow/cpu/kernels/simd.h" nogil:
    enum:
        LANES
        REGISTERS

    ctypedef struct vec:
        pass
    ctypedef struct ivec:
        pass

    vec vzero()
    vec vsplat(float x)
    ivec isplat(int32_t x)
    vec vadd(vec a, vec b)
    vec vsub(vec a, vec b)
    vec vmul(vec a, vec b)
    vec vdiv(vec a, vec b)
    vec vneg(vec a)
    vec vabs(vec a)
    float vlane(vec a, int lane)
    ivec vless(vec a, vec b)
    ivec first_lanes(int count)
    vec vselect(ivec mask, vec yes, vec no)
    vec vfma(vec a, vec b, vec c)
    vec vmax(vec a, vec b)
    vec vmin(vec a, vec b)
    vec vsqrt(vec a)
    vec vround(vec a)
    vec vscale2(vec a, vec n)

    vec vswap(vec a, int distance)
    float vsum(vec a)
    float vlargest(vec a)
    void vtranspose(vec* rows)

    void prefetch_l1(const void* p)
    void prefetch_l2(const void* p)
    vec vload(const float* p)
    void vstore(float* p, vec a)
    vec vload_part(const float* p, int count)
    void vstore_part(float* p, vec a, int count)
    vec vload_end(const float* p, int count)
    void vstore_end(float* p, vec a, int count)

    vec vload_as(const void* base, int64_t index, int dtype)
    void vstore_as(void* base, int64_t index, vec a, int dtype)
    vec vload_part_as(const void* base, int64_t index, int count, int dtype)
    void vstore_part_as(void* base, int64_t index, vec a, int count, int dtype)
    vec vload_up_to(const void* base, int64_t index, int64_t count, int dtype)
    void vstore_up_to(void* base, int64_t index, vec a, int64_t count, int dtype)
    float load_as(const void* base, int64_t index, int dtype)
    void store_as(void* base, int64_t index, float x, int dtype)
