/* Dropout's mask, over the types of rules.h. It is a function of a seed and of an element's row and column, so it needs
   no state and no memory, and any thread of any back end can compute any part of it. */
#ifndef HOTROW_DROPOUT_H
#define HOTROW_DROPOUT_H

#include "hotrow/shared/rules.h"

/* An array's elements, in row-major order, make mask rows of this many columns, whatever its shape. */
enum { MASK_COLUMNS = 4096 };

typedef struct {
    uint32_t kept; /* of 2^31 equally likely numbers */
    float scale;
} DropoutSpec;

/* For a `p` from 0 to 1. The scale is rounded as torch rounds it. */
RULE DropoutSpec plan_dropout(double p) {
    const DropoutSpec spec = {(uint32_t)((1 - p) * 0x1p31 + 0.5), p < 1 ? 1 / (float)(1 - p) : 0};
    return spec;
}

/* The seed is scrambled first, or some pairs of seeds would give the same rows in other places. */
RULE uint64_t mask_row_key(uint64_t seed, int64_t row) { return row_key(scramble(seed), row); }

/* The scale where an element is kept, and 0 elsewhere. */
RULE rule_real dropout_factor(DropoutSpec spec, uint64_t row, rule_bits column) {
    uint32_t scale;
    memcpy(&scale, &spec.scale, sizeof scale);
    return real_of(mask_below(column_bits(row, column) >> 1, spec.kept) & scale);
}

#endif
