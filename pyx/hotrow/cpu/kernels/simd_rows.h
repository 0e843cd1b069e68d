/* rules.h over vectors, and loads from rows of every format. */
#ifndef HOTROW_SIMD_ROWS_H
#define HOTROW_SIMD_ROWS_H

#include "hotrow/cpu/kernels/simd.h"

#define RULE_TYPES
typedef vec rule_real;
typedef uvec rule_bits;
PRIMITIVE vec rule_sqrt(vec x) { return vsqrt(x); }
PRIMITIVE vec rule_from_signed(uvec x) { return __builtin_convertvector((ivec)x, vec); }
PRIMITIVE vec rule_at_most(vec x, float most) { return vmin(vsplat(most), x); }
PRIMITIVE vec rule_at_least(vec x, float least) { return vmax(vsplat(least), x); }
#include "hotrow/shared/rules.h"

#define rarely(condition) __builtin_expect(condition, 0)

PRIMITIVE uvec columns_from(int64_t first) { return (uvec)ilanes() + (uint32_t)first; }

/* The larger of `most`, which has no sign, and |a|. They are compared as integers, so that a NaN beats everything. */
PRIMITIVE vec vmax_magnitude(vec most, vec a) {
#if LANES > 4
    typedef long long words __attribute__((vector_size(LANES * 4)));
    return (vec)NATIVE(max_epi32)((words)most, (words)vabs(a));
#else
    return vselect((ivec)most > (ivec)vabs(a), most, vabs(a));
#endif
}

/* A line that will be written is asked for exclusively, which saves a second trip when another core has read it. */
PRIMITIVE void prefetch_cpu_line(uintptr_t address, int writes) {
#if LANES > 4 /* the compiler's own form needs a flag, though every such CPU takes the instruction */
    if (writes) __asm__("prefetchw %a0" : : "p"(address));
#else
    if (writes) __builtin_prefetch((const void *)address, 1, 3);
#endif
    else prefetch_l1((const void *)address);
}

/* Asks for the bytes' CPU cache lines. `most` is at or just above `bytes`, and as a constant unrolls the loop. Whether
   the end `may_straddle` into one more line must be predictable. The address of "no row" may wrap around, which a
   pointer must not. */
PRIMITIVE void prefetch_bytes(const void *p, int64_t bytes, int64_t most, int may_straddle, int writes) {
    for (int64_t done = 0; done < most; done += 64) prefetch_cpu_line((uintptr_t)p + done, writes);
    if (may_straddle) prefetch_cpu_line((uintptr_t)p + bytes - 1, writes);
}

/* The bytes that `vload_row` may wait for, in a row of `bytes` floating weights. */
PRIMITIVE int64_t covered_bytes(int64_t bytes, int format) {
    int64_t unit = format == ROW_FLOAT32 ? 16 : LANES == 16 ? 32 : 1;
    return (bytes + unit - 1) & -unit;
}

/* The first `count` codes at p, as floats. Rows are padded to four bytes, and whole words of them may be read. */
PRIMITIVE vec vload_bytes(const char *p, int count) {
#if LANES == 16
    __m128i bytes = count > 12  ? _mm_loadu_si128((const __m128i *)p)
                    : count > 8 ? _mm_unpacklo_epi64(_mm_loadu_si64(p), _mm_loadu_si32(p + 8))
                    : count > 4 ? _mm_loadu_si64(p)
                                : _mm_loadu_si32(p);
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytes));
#elif LANES == 8
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(count > 4 ? _mm_loadu_si64(p) : _mm_loadu_si32(p)));
#else
    const uint8_t *bytes = (const uint8_t *)p;
    return rule_from_signed((uvec){bytes[0], bytes[1], bytes[2], bytes[3]});
#endif
}

/* Likewise for two codes to a byte, the even column's in the low half. */
PRIMITIVE vec vload_nibbles(const char *p, int count) {
#if LANES == 16
    __m512i pairs = _mm512_cvtepu8_epi64(count > 8 ? _mm_loadu_si64(p) : _mm_loadu_si32(p));
    return rule_from_signed((uvec)(pairs | _mm512_slli_epi64(pairs, 28)) & 15);
#else
    uint32_t word = 0;
    memcpy(&word, p, LANES / 2);
    return rule_from_signed((word + (uvec){0}) >> (uvec)ilanes() * 4 & 15);
#endif
}

/* `count` weights from `column` on, which for int4 is even; codes, if the row is quantized. Other lanes are finite. */
PRIMITIVE vec vload_row(const char *row, int64_t column, int count, int format) {
    if (format == ROW_INT8) return vload_bytes(row + column, count);
    if (format == ROW_INT4) return vload_nibbles(row + (column >> 1), count);
    if (count != LANES && format == ROW_FLOAT32) return vload_end((const float *)row + column, count);
    return vload_up_to(row, column, count, format);
}

PRIMITIVE void vstore_row(char *row, int64_t column, vec a, int count, int format) {
    if (count != LANES && format == ROW_FLOAT32) vstore_end((float *)row + column, a, count);
    else vstore_up_to(row, column, a, count, format);
}

#endif
