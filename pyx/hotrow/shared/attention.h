/* Attention's options, and what they do to one score: whether it is masked, which biases join it, and whether dropout
   keeps its weight. Queries and keys count from the start of their sequence. */
#ifndef HOTROW_ATTENTION_H
#define HOTROW_ATTENTION_H

#include <math.h>

#include "hotrow/shared/dropout.h"

#define NO_WINDOW ((int64_t)1 << 60) /* no sequence is longer, and sums with it do not overflow */
#define TIME_BUCKET_WIDTH 0.301      /* in natural logarithms */
enum { TIME_BUCKETS = 148 };         /* that two int64 times can fall into */

typedef struct {
    const float *entries; /* NULL for no bias */
    int64_t count;
    int64_t head_stride; /* 0 if the heads share it */
} Bias;

typedef struct {
    int causal, softmax;
    float scale;
    int64_t window;
    Bias position_bias, time_bias;
    const int64_t *query_times, *key_times; /* one for each row of the batch */
    double dropout;
    uint64_t seed;
} AttentionOptions;

/* Of one sequence. The keys after the first `history` are its targets. */
typedef struct {
    int64_t queries, keys, history;
} Lengths;

/* [start, stop), which may reach beyond the sequence at either end. */
typedef struct {
    int64_t start, stop;
} Span;

/* The last query stands where the last key does. */
RULE int64_t query_position(Lengths lengths, int64_t query) { return query + lengths.keys - lengths.queries; }

/* For distances, all targets stand just after the history. */
RULE int64_t capped_position(Lengths lengths, int64_t position) {
    return position < lengths.history ? position : lengths.history;
}

RULE Span queries_seeing(const AttentionOptions *options, Lengths lengths, int64_t key) {
    const int64_t own = key - query_position(lengths, 0);
    Span span = {own, own + 1};
    if (key < lengths.history) {
        span.start -= options->causal ? 0 : options->window;
        span.stop = key + options->window < lengths.history ? span.stop + options->window : lengths.queries;
    }
    return span;
}

/* The same mask from the other side. A target sees itself besides. */
RULE Span history_seen_by(const AttentionOptions *options, Lengths lengths, int64_t query) {
    const int64_t position = capped_position(lengths, query_position(lengths, query));
    const int64_t last = position + (options->causal ? 0 : options->window);
    const Span span = {position - options->window, capped_position(lengths, last + 1)};
    return span;
}

/* `distance` is the key's capped position less the query's. */
RULE int64_t position_entry(int64_t entries, int64_t distance) {
    const int64_t radius = entries / 2;
    return radius + (distance < -radius ? -radius : distance > radius ? radius : distance);
}

RULE uint64_t time_gap(int64_t query_time, int64_t key_time) {
    const uint64_t later = (uint64_t)query_time - (uint64_t)key_time;
    return query_time < key_time ? 0 - later : later;
}

RULE int32_t time_entry(int64_t entries, int64_t query_time, int64_t key_time) {
    const uint64_t gap = time_gap(query_time, key_time);
    const int64_t bucket = gap ? (int64_t)(log((double)gap) / TIME_BUCKET_WIDTH) : 0;
    return (int32_t)(bucket < entries ? bucket : entries - 1);
}

/* Dropout's mask has this row for a row of k in the batch, and a column for each query of its sequence. */
RULE int64_t weights_mask_row(int64_t key_row, int64_t heads, int64_t head) { return key_row * heads + head; }

#endif
