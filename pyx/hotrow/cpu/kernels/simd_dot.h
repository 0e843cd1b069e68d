/* Primitives on 32-bit words that hold several narrow numbers: two bfloat16s, four 8-bit or two 16-bit integers.
   Words travel as `vec` whatever they hold. */
#ifndef HOTROW_SIMD_DOT_H
#define HOTROW_SIMD_DOT_H

#include "hotrow/cpu/kernels/simd.h"

/* Whether one instruction multiplies whole words. If not, the weights' words are taken in two halves. */
#if defined(__AVX512BF16__) && defined(__AVX512VNNI__)
#define NATIVE_DOT 1
#else
#define NATIVE_DOT 0
#endif

typedef int16_t svec __attribute__((vector_size(LANES * 4)));

PRIMITIVE vec vsplat_word(const float *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return (vec)isplat(word);
}

PRIMITIVE vec vfrom_int32(vec words) { return __builtin_convertvector((ivec)words, vec); }

/* Half `half` of each word: a bfloat16 as a float32, or the even or odd int8s as int16s. */
PRIMITIVE vec vbfloat16_half(vec words, int half) { return (vec)(half ? (uvec)words & 0xffff0000 : (uvec)words << 16); }
PRIMITIVE vec vint8_half(vec words, int half) { return (vec)((svec)(half ? (uvec)words : (uvec)words << 8) >> 8); }

/* `exact` promises that both are bfloat16s already. */
PRIMITIVE vec vpair_bfloat16(vec first, vec second, int exact) {
    if (exact) return (vec)((uvec)first >> 16 | (uvec)second);
    return (vec)(widen_bits(narrow(first, BFLOAT16)) | widen_bits(narrow(second, BFLOAT16)) << 16);
}

/* Puts whole numbers from -128 to 255 into byte `byte` of words where that byte is zero. */
PRIMITIVE vec vinsert_byte(vec words, vec whole, int byte) {
    return (vec)((uvec)words | ((uvec)__builtin_convertvector(whole, ivec) & 0xff) << 8 * byte);
}

/* Stores LANES whole numbers from 0 to 255 as the left operand of `vdot_int8` wants them: as bytes, or, for halves, as
   int16s in the order 0 2 1 3. */
PRIMITIVE void vstore_codes(void *base, int64_t index, vec whole) {
    ivec codes = __builtin_convertvector(whole, ivec);
#if NATIVE_DOT
    _mm_storeu_si128((__m128i *)((char *)base + index), _mm512_cvtepi32_epi8((__m512i)codes));
#else
    ivec lane = ilanes(), order = (lane & ~3) | (lane & 1) << 1 | (lane >> 1 & 1);
    hvec halves = __builtin_convertvector(__builtin_shuffle(codes, order), hvec);
    memcpy((uint16_t *)base + index, &halves, sizeof halves);
#endif
}

/* sums + a . b in each word: of bfloat16 pairs, or, for halves, of float32s. */
PRIMITIVE vec vdot_bfloat16(vec a, vec b, vec sums) {
#if NATIVE_DOT
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
    return vfma(a, b, sums);
#endif
}

/* The same into int32 sums: of four uint8s and four int8s, or, for halves, of int16 pairs, which cannot saturate. */
PRIMITIVE vec vdot_int8(vec a, vec b, vec sums) {
    /* In assembly, because around the intrinsics GCC copies and spills the sums, which halves the rate. */
#if NATIVE_DOT
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#elif LANES > 4
    vec products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
    return sums;
#elif defined(__SSE2__)
    return (vec)((ivec)sums + (ivec)_mm_madd_epi16((__m128i)a, (__m128i)b));
#else
    ivec products = (ivec)((svec)a * (svec)b); /* 255 * 127 fits an int16 */
    return (vec)((ivec)sums + ((ivec)((uvec)products << 16) >> 16) + (products >> 16));
#endif
}

#endif
