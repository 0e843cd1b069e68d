/* The descriptions of a table and of a step, for rules.h and for every back end. */
#ifndef HOTROW_SPECS_H
#define HOTROW_SPECS_H

#include <float.h>
#include <math.h>
#include <stdint.h>

enum { ROW_FLOAT32, ROW_BFLOAT16, ROW_FLOAT16, ROW_INT8, ROW_INT4 }; /* the first three equal their dtype codes */
enum { RULE_SGD, RULE_ADAGRAD, RULE_ADAM, RULE_FTRL };
enum { NO_STATE, ONE_PER_WEIGHT, TWO_PER_WEIGHT, ONE_PER_ROW }; /* the kernels know only these shapes of state */
enum { POOL_SUM, POOL_MEAN, POOL_NONE };

/* One row of `Layout.specs`. A quantized row's state is its scale and its bias: weight = code * scale + bias. */
typedef struct {
    int64_t rows, dim, format, weight_bytes, state_bytes, trains;
    uint64_t key; /* from the seed and the table's name */
    double init_range;
} TableSpec;

/* One row of `Layout.rules`. The settings that a rule lacks are 0. */
typedef struct {
    double rule, state, lr, weight_decay, eps, beta1, beta2, initial_accumulator_value, l1, l2, beta;
} RuleSpec;

/* One update of one table. */
typedef struct {
    int rule, state;
    float rate;           /* lr / (1 - beta1^t) */
    float shrink;         /* 1 - lr * weight_decay */
    float gradient_scale; /* what clipping and loss scaling ask for */
    float eps;            /* what a root of squares is added to; for FTRL, beta + lr * l2 */
    union {
        float one_minus_beta1, first_squares, threshold; /* Adam's, Adagrad's, and FTRL's lr * l1 */
    };
    float one_minus_beta2;
    float second_correction; /* 1 / sqrt(1 - beta2^t) */
    int64_t number;          /* t, from 1 */
} StepSpec;

static inline float as_finite(double x) { return (float)fmax(fmin(x, FLT_MAX), -FLT_MAX); }

static inline StepSpec plan_step(const RuleSpec *given, double scale, int64_t number) {
    const double lr = given->lr;
    StepSpec step;
    step.rule = (int)given->rule, step.state = (int)given->state, step.number = number;
    step.rate = as_finite(lr / (1 - pow(given->beta1, (double)number)));
    step.shrink = as_finite(1 - lr * given->weight_decay);
    step.gradient_scale = (float)scale;
    /* At least the root of the least normal float32, or a gradient whose square is zero would be divided by nothing. */
    step.eps = as_finite(fmax(given->eps + given->beta + lr * given->l2, 0x1p-63));
    step.one_minus_beta2 = (float)(1 - given->beta2);
    step.second_correction = (float)(1 / sqrt(1 - pow(given->beta2, (double)number)));
    if (step.rule == RULE_ADAM) step.one_minus_beta1 = (float)(1 - given->beta1);
    else if (step.rule == RULE_FTRL) step.threshold = as_finite(lr * given->l1);
    else step.first_squares = (float)given->initial_accumulator_value;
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
