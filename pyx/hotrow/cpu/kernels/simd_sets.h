/* Compares a cache set's 32 tags at once. */
#ifndef HOTROW_SIMD_SETS_H
#define HOTROW_SIMD_SETS_H

#include "hotrow/cpu/kernels/simd.h"

/* Bit i says whether tags[i] is `tag`. */
PRIMITIVE uint32_t equal_tags(const uint16_t* tags, uint16_t tag) {
#if defined(__AVX512BW__)
    return _mm512_cmpeq_epi16_mask(_mm512_loadu_si512(tags), _mm512_set1_epi16(tag));
#elif defined(__SSE2__)
    __m128i wanted = _mm_set1_epi16(tag), equal[4];
    for (int i = 0; i < 4; i++) equal[i] = _mm_cmpeq_epi16(_mm_loadu_si128((const __m128i*)tags + i), wanted);
    return _mm_movemask_epi8(_mm_packs_epi16(equal[0], equal[1])) |
           (uint32_t)_mm_movemask_epi8(_mm_packs_epi16(equal[2], equal[3])) << 16;
#else
    uint32_t mask = 0;
    for (int i = 0; i < 32; i++) mask |= (uint32_t)(tags[i] == tag) << i;
    return mask;
#endif
}

#endif
