/* The rules for a table's rows that every back end must agree on: first values, rounding noise and the optimizers.

   Plain C that nvcc compiles too. The formulas work on `rule_real` and `rule_bits`: float and uint32_t, unless the
   includer has defined RULE_TYPES and made them vectors. Compile without contraction, or the bits will differ. */
#ifndef HOTROW_RULES_H
#define HOTROW_RULES_H

#include <stdint.h>
#include <string.h>

#include "hotrow/shared/specs.h"

#ifdef __CUDACC__
#define RULE static __host__ __device__ __forceinline__
#else
#define RULE static inline __attribute__((always_inline))
#endif

#ifndef RULE_TYPES
#include <math.h>
typedef float rule_real;
typedef uint32_t rule_bits;
RULE rule_real rule_sqrt(rule_real x) { return sqrtf(x); }
RULE rule_real rule_from_signed(rule_bits x) { return (float)(int32_t)x; }
/* Both leave a NaN as it is. */
RULE rule_real rule_at_most(rule_real x, float most) { return x > most ? most : x; }
RULE rule_real rule_at_least(rule_real x, float least) { return x < least ? least : x; }
#endif

RULE rule_bits bits_of(rule_real x) {
    rule_bits bits;
    memcpy(&bits, &x, sizeof x);
    return bits;
}

RULE rule_real real_of(rule_bits bits) {
    rule_real x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Within the finite numbers of a floating format, so that no rounding to it gives infinity. */
RULE rule_real saturated(rule_real x, int format) {
    const float largest = format == ROW_FLOAT16 ? 65504.0f : format == ROW_BFLOAT16 ? 0x1.fep127f : FLT_MAX;
    return rule_at_least(rule_at_most(x, largest), -largest);
}

/* ---- Random numbers: part of the storage format, since a row never written is computed from them ---- */

/* SplitMix64's finalizer, a bijection. */
RULE uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

RULE uint64_t row_key(uint64_t key, int64_t id) { return scramble(key + (uint64_t)id * 0x9e3779b97f4a7c15u); }
RULE uint64_t step_key(uint64_t key, int64_t step) { return scramble(row_key(~key, step)); }

/* Only 32-bit multiplies, which every vector unit has. Both halves of the key count, so rows do not share columns. */
RULE rule_bits column_bits(uint64_t row, rule_bits column) {
    rule_bits x = column * 0x9e3779b9u + (uint32_t)row;
    x = (x ^ x >> 16) * 0x85ebca6bu + (uint32_t)(row >> 32);
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

/* Uniform in [-range, range). Everything before the last product is exact. */
RULE rule_real initial_value(uint64_t row, rule_bits column, float range) {
    return rule_from_signed(column_bits(row, column) & 0xffffff00u) * 0x1p-31f * range;
}

/* All ones where a < b, for numbers below 2^31. */
RULE rule_bits mask_below(rule_bits a, uint32_t b) { return 0u - ((a - b) >> 31); }

/* One of the two numbers of a 16-bit format on either side of x, chosen so that the mean over `noise` is x. */
RULE rule_real round_stochastically(rule_real x, rule_bits noise, int format) {
    const uint32_t dropped = format == ROW_BFLOAT16 ? 0xffffu : 0x1fffu, least_normal_half = 0x38800000u;
    rule_bits magnitude = bits_of(x) & 0x7fffffffu, sign = bits_of(x) & 0x80000000u;
    noise &= dropped & mask_below(magnitude, 0x7f800000u);
    if (format == ROW_BFLOAT16) return real_of(((magnitude + noise) & ~dropped) | sign);
    /* float16's subnormal numbers are spaced like its smallest normal ones, so they are rounded up there. */
    rule_real lift = real_of(mask_below(magnitude, least_normal_half) & least_normal_half);
    rule_real rounded = real_of((bits_of(real_of(magnitude) + lift) + noise) & ~dropped);
    return real_of(bits_of(rounded - lift) | sign);
}

/* ---- Optimizers: each gives a weight's new value, and advances its state. ---- */

RULE rule_real adagrad(const StepSpec *step, rule_real weight, rule_real gradient, rule_real *squares) {
    *squares = rule_at_most(*squares + gradient * gradient, FLT_MAX);
    return weight * step->shrink - step->rate * gradient / (rule_sqrt(*squares + step->first_squares) + step->eps);
}

/* Adagrad's rate for a whole row, which then steps as in plain SGD. */
RULE float rowwise_rate(const StepSpec *step, float mean_square, float *squares) {
    const float sum = *squares + mean_square;
    *squares = sum > FLT_MAX ? FLT_MAX : sum;
    const float rate = step->rate / (__builtin_sqrtf(*squares + step->first_squares) + step->eps);
    return rate > FLT_MAX ? FLT_MAX : rate;
}

RULE rule_real adam(const StepSpec *step, rule_real weight, rule_real gradient, rule_real *first, rule_real *second) {
    *first += (gradient - *first) * step->one_minus_beta1;
    *second += (gradient * gradient - *second) * step->one_minus_beta2;
    return weight * step->shrink - step->rate * *first / (rule_sqrt(*second) * step->second_correction + step->eps);
}

/* The linear term is kept multiplied by lr, so that a schedule may change the rate or bring it to zero. */
RULE rule_real ftrl(const StepSpec *step, rule_real weight, rule_real gradient, rule_real *linear, rule_real *squares) {
    const rule_real old_root = rule_sqrt(*squares);
    *squares = rule_at_most(*squares + gradient * gradient, FLT_MAX);
    const rule_real root = rule_sqrt(*squares), pull = saturated((root - old_root) * weight, ROW_FLOAT32);
    *linear = saturated(*linear + (step->rate * gradient - pull), ROW_FLOAT32);
    return (rule_at_least(rule_at_most(*linear, step->threshold), -step->threshold) - *linear) / (root + step->eps);
}

/* `state` is the step's shape of state, as a constant. `rate` is the step's, or with ONE_PER_ROW the row's. */
RULE rule_real stepped_weight(const StepSpec *step, int state, float rate, rule_real weight, rule_real gradient,
                              rule_real *first, rule_real *second, int format) {
    if (state == ONE_PER_WEIGHT) weight = adagrad(step, weight, gradient, first);
    else if (state != TWO_PER_WEIGHT) weight = weight * step->shrink - rate * gradient;
    else if (step->rule == RULE_ADAM) weight = adam(step, weight, gradient, first, second);
    else weight = ftrl(step, weight, gradient, first, second);
    return saturated(weight, format);
}

#endif
