/* Primitives for kernels whose speed is that of memory. */
#ifndef HOTROW_SIMD_STREAM_H
#define HOTROW_SIMD_STREAM_H

#include "hotrow/cpu/kernels/simd.h"

#define VECTOR_BYTES (LANES * 4)

/* The first `count` bytes of `a` and the others of `b`, for any count. */
PRIMITIVE vec vsplice(vec a, vec b, int64_t count) {
    count = count < 0 ? 0 : count > VECTOR_BYTES ? VECTOR_BYTES : count;
#if LANES == 16
    return (vec)_mm512_mask_blend_epi8(_bzhi_u64(~0ull, count), (__m512i)b, (__m512i)a);
#else
    static const int64_t edge[8] __attribute__((aligned(64))) = {-1, -1, -1, -1};
    return vselect((ivec)vload((const float *)((const char *)edge + 32 - count)), a, b);
#endif
}

/* Stores that bypass the caches, and so do not first read the memory they replace. The address must be aligned to the
   size of the store, and `stream_fence` must come before another thread reads it. */
PRIMITIVE void vstream_as(void *base, int64_t index, vec a, int dtype) {
#ifdef NATIVE
    if (dtype == FLOAT32) return NATIVE(stream_ps)((float *)base + index, a);
#endif
#if LANES == 16
    _mm256_stream_si256((__m256i *)((uint16_t *)base + index), (__m256i)narrow(a, dtype));
#elif LANES == 8
    _mm_stream_si128((__m128i *)((uint16_t *)base + index), (__m128i)narrow(a, dtype));
#else
    vstore_as(base, index, a, dtype);
#endif
}

PRIMITIVE void stream_fence(void) {
#ifdef NATIVE
    _mm_sfence();
#endif
}

/* `vstore_up_to`, but a constant count of LANES may `stream`. */
PRIMITIVE void vwrite(void *base, int64_t index, vec a, int count, int dtype, int stream) {
    if (known(count == LANES) && stream) vstream_as(base, index, a, dtype);
    else vstore_up_to(base, index, a, count, dtype);
}

/* The first `count` lanes of `a` and the others of `b`. */
PRIMITIVE vec vkeep(vec a, int count, vec b) { return known(count == LANES) ? a : vselect(first_lanes(count), a, b); }

#endif
