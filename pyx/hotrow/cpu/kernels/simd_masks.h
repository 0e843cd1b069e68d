/* Comparisons whose result is a bit for each lane, and copying by such bits. */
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

/* Copies, in order and without gaps, the scores and ids that have a bit among the next 64, and returns their number. It
   may overwrite 64 places. The targets may be the sources, or lie before them. */
PRIMITIVE int copy_marked(uint64_t bits, const float *scores, const int64_t *ids, float *to_scores, int64_t *to_ids) {
    int count = 0;
#if LANES == 16
#pragma GCC unroll 4
    for (int at = 0; at < 64; at += 16, bits >>= 16) {
        const __mmask8 low = bits, high = bits >> 8;
        const __m512i first = _mm512_maskz_loadu_epi64(low, ids + at);
        const __m512i second = _mm512_maskz_loadu_epi64(high, ids + at + 8);
        vstore(to_scores + count, _mm512_maskz_compress_ps(bits, _mm512_maskz_loadu_ps(bits, scores + at)));
        _mm512_storeu_si512(to_ids + count, _mm512_maskz_compress_epi64(low, first));
        count += __builtin_popcount(low);
        _mm512_storeu_si512(to_ids + count, _mm512_maskz_compress_epi64(high, second));
        count += __builtin_popcount(high);
    }
#else
    for (; bits; bits &= bits - 1, count++) {
        const int at = __builtin_ctzll(bits);
        to_scores[count] = scores[at], to_ids[count] = ids[at];
    }
#endif
    return count;
}

#endif
