/* The descriptions of a table and of a step, for rules.h and for every back end. */
#ifndef HOTROW_SPECS_H
#define HOTROW_SPECS_H

#include <float.h>
#include <math.h>
#include <stdint.h>

enum { ROW_FLOAT32, ROW_BFLOAT16, ROW_FLOAT16, ROW_INT8, ROW_INT4 }; /* the first three equal their dtype codes */
enum { RULE_SGD, RULE_ADAGRAD, RULE_ROWWISE_ADAGRAD, RULE_ADAM };
enum { POOL_SUM, POOL_MEAN, POOL_NONE };

/* One row of `Layout.specs`. A quantized row's state is its scale and its bias: weight = code * scale + bias. */
typedef struct {
    int64_t rows, dim, format, weight_bytes, state_bytes, trains;
    uint64_t key; /* from the seed and the table's name */
    double init_range;
} TableSpec;

/* One update of one table. */
typedef struct {
    int rule;
    float rate;   /* lr; for Adam, lr / (1 - beta1^t) */
    float shrink; /* 1 - lr * weight_decay */
    float eps;
    float one_minus_beta1, one_minus_beta2;
    float second_correction;         /* 1 / sqrt(1 - beta2^t) */
    float gradient_scale;            /* what clipping and loss scaling ask for */
    int64_t number;                  /* t, from 1 */
} StepSpec;

static inline StepSpec plan_step(int rule, double lr, double scale, double weight_decay, double eps, double beta1,
                                 double beta2, int64_t number) {
    const int adam = rule == RULE_ADAM;
    const double rate = adam ? lr / (1 - pow(beta1, (double)number)) : lr;
    const StepSpec step = {
        rule, (float)fmin(rate, FLT_MAX), (float)fmax(1 - lr * weight_decay, -FLT_MAX), (float)eps,
        (float)(1 - beta1), (float)(1 - beta2), (float)(adam ? 1 / sqrt(1 - pow(beta2, (double)number)) : 1),
        (float)scale, number,
    };
    return step;
}

/* Whether a number of an optimizer's state is not finite, or has saturated, as infinity does at its next step. */
#define is_ruined(state) (!(fabsf(state) < FLT_MAX))

/* An update is refused if, for any row, the squares of its summed and scaled gradient have no finite sum in float32.
   That cannot be while all gradients and per-sample weights are below this in magnitude, even if all `entries` are one
   row's. Rounding at most doubles a sum, and the margin covers two sums. For a scale that is not finite it is 0. */
static inline float harmless_magnitude(int64_t entries, int64_t dim, float scale, int weighted) {
    if (!(fabsf(scale) <= FLT_MAX)) return 0;
    const double sum = fmin(FLT_MAX, sqrt(FLT_MAX / (double)dim) / fabsf(scale));
    const double term = sum / (8 * ((double)entries + 1));
    return (float)(weighted ? sqrt(term) : term);
}

#endif
