/* Vector primitives: the only place with intrinsics. The compiler flags select the instruction set; the portable
   one is the compiler's generic vectors, which become SSE2 or NEON. Nothing here needs aligned memory, and the
   `_part` forms touch only their first `count` elements, for any count in [0, LANES]. */
#ifndef HOTROW_SIMD_H
#define HOTROW_SIMD_H

#include <stdint.h>
#include <string.h>

#include "hotrow/cpu/runtime/dtypes.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define REGISTERS 32
#define NATIVE(name) _mm512_##name
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define REGISTERS 16
#define NATIVE(name) _mm256_##name
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#if defined(__SSE2__)
#include <emmintrin.h>
#define NATIVE(name) _mm_##name
#endif
#endif

#define PRIMITIVE static inline __attribute__((always_inline))
#define known(condition) (__builtin_constant_p(condition) && (condition))

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4))); /* also masks: all ones where true */
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef uint16_t hvec __attribute__((vector_size(LANES * 2)));

/* ---- Arithmetic ---- */

PRIMITIVE vec vzero(void) { return (vec){0}; }
PRIMITIVE vec vsplat(float x) { return x - (vec){0}; }
PRIMITIVE ivec isplat(int32_t x) { return x + (ivec){0}; }
PRIMITIVE vec vadd(vec a, vec b) { return a + b; }
PRIMITIVE vec vsub(vec a, vec b) { return a - b; }
PRIMITIVE vec vmul(vec a, vec b) { return a * b; }
PRIMITIVE vec vdiv(vec a, vec b) { return a / b; }
PRIMITIVE vec vneg(vec a) { return -a; }
PRIMITIVE vec vabs(vec a) { return (vec)((ivec)a & 0x7fffffff); }
PRIMITIVE float vlane(vec a, int lane) { return a[lane]; }

PRIMITIVE ivec ilanes(void) {
    ivec lanes = {0};
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    return lanes;
}

PRIMITIVE ivec vless(vec a, vec b) { return a < b; }
PRIMITIVE ivec first_lanes(int count) { return ilanes() < count; }
PRIMITIVE vec vselect(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

/* a * b + c; rounded once, except in the portable set on x86. */
PRIMITIVE vec vfma(vec a, vec b, vec c) {
#if LANES > 4
    return NATIVE(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

/* vmax and vmin give `b` when either is NaN. */
#ifdef NATIVE
PRIMITIVE vec vmax(vec a, vec b) { return NATIVE(max_ps)(a, b); }
PRIMITIVE vec vmin(vec a, vec b) { return NATIVE(min_ps)(a, b); }
PRIMITIVE vec vsqrt(vec a) { return NATIVE(sqrt_ps)(a); }
#else
PRIMITIVE vec vmax(vec a, vec b) { return vselect(a > b, a, b); }
PRIMITIVE vec vmin(vec a, vec b) { return vselect(a < b, a, b); }
PRIMITIVE vec vsqrt(vec a) {
    for (int i = 0; i < LANES; i++) a[i] = __builtin_sqrtf(a[i]);
    return a;
}
#endif

/* To the nearest integer, for |a| < 2^22. */
PRIMITIVE vec vround(vec a) { return (a + 12582912.0f) - 12582912.0f; }

/* a * 2^n for whole n in [-126, 128]; at 128 it may be infinite. */
PRIMITIVE vec vscale2(vec a, vec n) {
#if LANES == 16
    return _mm512_scalef_ps(a, n);
#else
    return a * (vec)((uvec)(n + (12582912.0f + 127.0f)) << 23);
#endif
}

/* ---- Across lanes ---- */

/* Lane i of the result is lane i ^ distance of `a`. */
PRIMITIVE vec vswap(vec a, int distance) { return __builtin_shuffle(a, ilanes() ^ distance); }

PRIMITIVE float vsum(vec a) {
    for (int distance = LANES / 2; distance; distance /= 2) a += vswap(a, distance);
    return a[0];
}

PRIMITIVE float vlargest(vec a) {
    for (int distance = LANES / 2; distance; distance /= 2) a = vmax(a, vswap(a, distance));
    return a[0];
}

/* Transposes LANES vectors in place: log2(LANES) perfect shuffles. */
PRIMITIVE void vtranspose(vec *rows) {
    const ivec low = (ilanes() >> 1) + (ilanes() & 1) * LANES, high = low + LANES / 2;
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        vec mixed[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = __builtin_shuffle(rows[i], rows[i + LANES / 2], low);
            mixed[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + LANES / 2], high);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}

/* ---- float32 memory ---- */

PRIMITIVE void prefetch_l1(const void *p) { __builtin_prefetch(p, 0, 3); }
PRIMITIVE void prefetch_l2(const void *p) { __builtin_prefetch(p, 0, 2); }

PRIMITIVE vec vload(const float *p) {
    vec a;
    memcpy(&a, p, sizeof a);
    return a;
}

PRIMITIVE void vstore(float *p, vec a) { memcpy(p, &a, sizeof a); }

/* The other lanes are zero. */
PRIMITIVE vec vload_part(const float *p, int count) {
#if LANES == 16
    return _mm512_maskz_loadu_ps(_bzhi_u32(0xffff, count), p);
#elif LANES == 8
    return _mm256_maskload_ps(p, (__m256i)first_lanes(count));
#else
    return (vec){count > 0 ? p[0] : 0, count > 1 ? p[1] : 0, count > 2 ? p[2] : 0, count > 3 ? p[3] : 0};
#endif
}

PRIMITIVE void vstore_part(float *p, vec a, int count) {
#if LANES == 16
    _mm512_mask_storeu_ps(p, _bzhi_u32(0xffff, count), a);
#else
    /* AVX2's masked store takes tens of cycles on AMD. */
    if (count == LANES) return vstore(p, a);
    const float *lanes = (const float *)&a;
    for (int piece = LANES / 2; piece; piece /= 2)
        if (count & piece) memcpy(p, lanes, piece * 4), p += piece, lanes += piece;
#endif
}

/* A masked access waits for every CPU cache line that its whole width covers. So the end of a row takes accesses that
   reach no further than the next multiple of four floats. */
PRIMITIVE vec vload_end(const float *p, int count) {
#if LANES == 16
    if (known(count == 4)) return _mm512_zextps128_ps512(_mm_loadu_ps(p));
    if (known(count == 8)) return _mm512_zextps256_ps512(_mm256_loadu_ps(p));
    unsigned mask = _bzhi_u32(0xffff, count);
    if (count <= 4) return _mm512_zextps128_ps512(_mm_maskz_loadu_ps(mask, p));
    if (count <= 8) return _mm512_zextps256_ps512(_mm256_maskz_loadu_ps(mask, p));
    if (count <= 12)
        return _mm512_insertf32x4(_mm512_zextps256_ps512(_mm256_loadu_ps(p)), _mm_maskz_loadu_ps(mask >> 8, p + 8), 2);
#elif LANES == 8
    if (count == 4) return _mm256_zextps128_ps256(_mm_loadu_ps(p));
    __m128i mask = _mm256_castsi256_si128((__m256i)first_lanes(count));
    if (count < 4) return _mm256_zextps128_ps256(_mm_maskload_ps(p, mask));
#endif
    return vload_part(p, count);
}

PRIMITIVE void vstore_end(float *p, vec a, int count) {
#if LANES == 16
    if (known(count == 4)) return _mm_storeu_ps(p, _mm512_castps512_ps128(a));
    if (known(count == 8)) return _mm256_storeu_ps(p, _mm512_castps512_ps256(a));
    unsigned mask = _bzhi_u32(0xffff, count);
    if (count <= 4) return _mm_mask_storeu_ps(p, mask, _mm512_castps512_ps128(a));
    if (count <= 8) return _mm256_mask_storeu_ps(p, mask, _mm512_castps512_ps256(a));
    if (count <= 12) {
        _mm256_storeu_ps(p, _mm512_castps512_ps256(a));
        return _mm_mask_storeu_ps(p + 8, mask >> 8, _mm512_extractf32x4_ps(a, 2));
    }
#endif
    vstore_part(p, a, count);
}

/* ---- bfloat16 and float16: exact on the way in, rounded to nearest even on the way out ---- */

PRIMITIVE uvec widen_bits(hvec h) {
#if LANES == 16
    return (uvec)_mm512_cvtepu16_epi32((__m256i)h);
#elif LANES == 8
    return (uvec)_mm256_cvtepu16_epi32((__m128i)h);
#else
    return __builtin_convertvector(h, uvec);
#endif
}

PRIMITIVE hvec high_halves(uvec bits) {
#if LANES == 8
    __m256i gathered = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi64x(0x0f0e0b0a07060302));
    return (hvec)_mm256_castsi256_si128(_mm256_permute4x64_epi64(gathered, 8));
#else
    return __builtin_convertvector(bits >> 16, hvec);
#endif
}

PRIMITIVE vec widen(hvec h, int dtype) {
    if (dtype == BFLOAT16) return (vec)(widen_bits(h) << 16);
#if LANES == 16
    return _mm512_cvtph_ps((__m256i)h);
#elif LANES == 8
    return _mm256_cvtph_ps((__m128i)h);
#else
    uvec bits = widen_bits(h), magnitude = (bits & 0x7fff) << 13;
    uvec special = (uvec)(magnitude >= 0x0f800000) & 0x7f800000;
    return (vec)((uvec)((vec)magnitude * 0x1p112f) | special | (bits & 0x8000) << 16);
#endif
}

PRIMITIVE hvec narrow(vec a, int dtype) {
    uvec bits = (uvec)a;
    if (dtype == BFLOAT16) {
#ifdef __AVX512BF16__
        return (hvec)_mm512_cvtneps_pbh(a); /* flushes subnormals, as the bfloat16 dot product does */
#endif
        vec rounded = (vec)(bits + 0x7fff + (bits >> 16 & 1));
        return high_halves((uvec)vselect(a != a, (vec)(bits | 0x400000), rounded));
    }
#if LANES > 4
    return (hvec)NATIVE(cvtps_ph)(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    vec magnitude = vmin(vabs(a), vsplat(65536.0f));
    vec normal = (vec)(((uvec)magnitude - (112u << 23) + 0xfff + ((uvec)magnitude >> 13 & 1)) >> 13);
    vec subnormal = (vec)((uvec)(magnitude + 0.5f) & 0x7ff); /* the addition rounds to multiples of 2^-24 */
    uvec half = (uvec)vselect(magnitude < 0x1p-14f, subnormal, normal) | ((uvec)(a != a) & 0x200);
    return __builtin_convertvector(half | (bits >> 16 & 0x8000), hvec);
#endif
}

/* ---- Memory of any floating dtype; `index` counts elements from `base` ---- */

PRIMITIVE vec vload_as(const void *base, int64_t index, int dtype) {
    if (dtype == FLOAT32) return vload((const float *)base + index);
    hvec h;
    memcpy(&h, (const uint16_t *)base + index, sizeof h);
    return widen(h, dtype);
}

PRIMITIVE void vstore_as(void *base, int64_t index, vec a, int dtype) {
    if (dtype == FLOAT32) return vstore((float *)base + index, a);
    hvec h = narrow(a, dtype);
    memcpy((uint16_t *)base + index, &h, sizeof h);
}

PRIMITIVE vec vload_part_as(const void *base, int64_t index, int count, int dtype) {
    if (dtype == FLOAT32) return vload_part((const float *)base + index, count);
    const uint16_t *p = (const uint16_t *)base + index;
#if LANES == 16
    return widen((hvec)_mm256_maskz_loadu_epi16(_bzhi_u32(0xffff, count), p), dtype);
#else
    if (count == LANES) return vload_as(p, 0, dtype);
    hvec h = {0};
    for (int i = 0; i < LANES - 1; i++) h[i] = i < count ? p[i] : 0;
    return widen(h, dtype);
#endif
}

PRIMITIVE void vstore_part_as(void *base, int64_t index, vec a, int count, int dtype) {
    if (dtype == FLOAT32) return vstore_part((float *)base + index, a, count);
    uint16_t *p = (uint16_t *)base + index;
    hvec h = narrow(a, dtype);
#if LANES == 16
    _mm256_mask_storeu_epi16(p, _bzhi_u32(0xffff, count), (__m256i)h);
#else
    const uint16_t *lanes = (const uint16_t *)&h;
    for (int piece = LANES; piece; piece /= 2)
        if (count & piece) memcpy(p, lanes, piece * 2), p += piece, lanes += piece;
#endif
}

/* A whole vector where `count` allows, else its first `count` elements. */
PRIMITIVE vec vload_up_to(const void *base, int64_t index, int64_t count, int dtype) {
    return count >= LANES ? vload_as(base, index, dtype) : vload_part_as(base, index, count, dtype);
}

PRIMITIVE void vstore_up_to(void *base, int64_t index, vec a, int64_t count, int dtype) {
    if (count >= LANES) vstore_as(base, index, a, dtype);
    else vstore_part_as(base, index, a, count, dtype);
}

PRIMITIVE float load_as(const void *base, int64_t index, int dtype) {
    if (dtype == FLOAT32) return ((const float *)base)[index];
    return widen((hvec){((const uint16_t *)base)[index]}, dtype)[0];
}

PRIMITIVE void store_as(void *base, int64_t index, float x, int dtype) {
    if (dtype == FLOAT32) ((float *)base)[index] = x;
    else ((uint16_t *)base)[index] = narrow((vec){x}, dtype)[0];
}

#endif
