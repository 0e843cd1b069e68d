// What one launch of attention is given. attention.cuh describes the roles, and the own and the other rows.
#pragma once

#include "exact_sums.cuh"
#include "hotrow/shared/attention.h"
#include "sequences.cuh"
#include "tiles.cuh"

namespace hotrow::attention {

enum Role { FORWARD, QUERIES, KEYS };

constexpr int THREADS = 128, OWN = THREADS / WARP * SQUARE;

// The first of the block's own rows that this warp takes.
__device__ inline int warp_top() { return threadIdx.x / WARP * SQUARE; }

// The columns that one block takes. Options need some of the shared memory for themselves.
constexpr int widest_head(int element_size, bool with_options) { return with_options ? 256 / element_size : 128; }

// What the backward pass of a softmax needs of one query.
struct alignas(16) QueryTerms {
    float shift, inverse_sum, mean_slope, unused;  // W = exp(S - shift) * inverse_sum; mean_slope = sum(grad * out)
};

struct Job {
    Sequences sequences;                  // of the own rows
    Matrix own[2], other[2], results[2];  // results[i] are weighted sums of other[i]
    float* statistics;                    // [2, heads, queries], or null for SiLU
    const QueryTerms* terms;              // [heads, queries], or null for SiLU
    int heads, chunks;                    // chunks: the blocks that share a wide head
    int long_job;                         // 0, or the other rows from which a block counts as long
    float scale;
    bool causal;
};

struct JobWithOptions : Job {
    AttentionOptions options;  // but for the seed
    Sequences other_sequences;
    Indices targets;       // or no data
    const uint64_t* seed;  // null without dropout. It is read on the device, so each replay of a graph has its own
    DropoutSpec dropout;
    ExactSums by_position, by_time;     // the biases' gradients, where they are wanted
    uint64_t least_gaps[TIME_BUCKETS];  // of each bucket
};

}  // namespace hotrow::attention
