/* Comparisons whose result is a bit for each lane. */
#ifndef HOTROW_SIMD_MASKS_H
#define HOTROW_SIMD_MASKS_H

#include "hotrow/cpu/kernels/simd.h"

/* Bit i says whether a[i] >= b[i], which no NaN is. */
PRIMITIVE uint64_t at_least_bits(vec a, vec b) {
#if LANES == 16
    return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif defined(NATIVE)
    return NATIVE(movemask_ps)((vec)(a >= b));
#else
    ivec bits = (a >= b) & (isplat(1) << ilanes());
    return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

#endif
