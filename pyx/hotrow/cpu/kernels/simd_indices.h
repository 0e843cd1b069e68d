/* Primitives for indices that differ from lane to lane. */
#ifndef HOTROW_SIMD_INDICES_H
#define HOTROW_SIMD_INDICES_H

#include "hotrow/cpu/kernels/simd.h"

PRIMITIVE ivec lanes_outside(int start, int stop) { return first_lanes(start) | ~first_lanes(stop); }
PRIMITIVE ivec vequal_or_nan(vec a, vec b) { return (a == b) | (a != a); }

PRIMITIVE int any_lane(ivec mask) {
#if LANES == 16
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif defined(NATIVE)
    return NATIVE(movemask_ps)((vec)mask) != 0;
#else
    return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

PRIMITIVE ivec vtruncate(vec a) { return __builtin_convertvector(a, ivec); }
PRIMITIVE void istore(int32_t *p, ivec a) { memcpy(p, &a, sizeof a); }

/* Lane i of the result is table[indices[i]]. */
PRIMITIVE vec vgather(const float *table, ivec indices) {
#if LANES == 16
    return _mm512_i32gather_ps((__m512i)indices, table, 4);
#elif LANES == 8
    return _mm256_i32gather_ps(table, (__m256i)indices, 4);
#else
    return (vec){table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
#endif
}

/* A positive normal number is 2^exponent * (1 + fraction). */
PRIMITIVE vec vexponent(vec a) { return __builtin_convertvector(((ivec)a >> 23) - 127, vec); }
PRIMITIVE vec vfraction(vec a) { return (vec)(((ivec)a & 0x7fffff) | 0x3f800000) - 1.0f; }

#endif
