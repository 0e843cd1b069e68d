// Attention's options, by the rules of shared/attention.h: the rows that a block sees, the biases, and dropout.
//
// At each step a warp has the scores of its 16 own rows against 32 others, spread over its lanes as the tensor cores
// like. Biases and dropout are instead worked out with one lane to each other row, in a loop over the own rows. That
// takes few registers and little code, and the results reach the scores through shared memory or a vote.
#pragma once

#include "attention_job.cuh"

namespace hotrow::attention {

// The other rows that a block takes at once: from `at` on, as many as fit, and none from `end` on.
struct Step {
    int at, end;
};

// Rows are numbered through the whole batch.
struct alignas(16) OwnRow {
    int low, high, itself;  // it sees the other rows [low, high), and if it is a target, `itself`; or else that is -1
    int mask_column;        // of a query; for a key, the query that has column 0
    int origin, history;    // where the other row at position 0 is or would be, and its sequence's history
    int position, unused;   // capped
    int64_t time;
    uint64_t mask_row;  // of a key
};

// One bit for each of a lane's scores, in a word for each of its two rows.
struct ScoreBits {
    uint32_t halves[2];

    // From words with a bit for each of the step's rows.
    __device__ ScoreBits(uint32_t first, uint32_t second) : halves{first >> square_col(0), second >> square_col(0)} {}
    __device__ bool has(int square, int i) const {
        return halves[i / 2 % 2] >> (square * SQUARE + (i & 1) + (i & 4) * 2) & 1;
    }
};

template <Role ROLE>
class BlockOptions {
public:
    using Scores = Square[WARP / SQUARE];

    struct Shared {
        OwnRow rows[OWN];
        float terms[OWN][WARP + 8];  // padded, so that a square's pairs lie in different banks
        uint8_t time_entries[OWN][WARP];
        uint64_t least_gaps[TIME_BUCKETS];
    };

    __device__ BlockOptions(const JobWithOptions& job, int head, char* memory)
        : job(job), shared(*reinterpret_cast<Shared*>(memory)), head(head) {}

    // By the whole block, whose rows start at `top`. Those outside [first, last) see nothing. `earliest` and `latest`
    // bound their sequences. Returns the other rows that hold all that they see.
    __device__ __forceinline__ Step describe_rows(int top, int first, int last, int64_t earliest,
                                                  int64_t latest) const {
        if (threadIdx.x < OWN) {
            const int own = top + threadIdx.x;
            OwnRow row = {0, 0, -1};
            if (first <= own && own < last) row = described(own, job.sequences.find(own, earliest, latest + 1));
            shared.rows[threadIdx.x] = row;
        } else if (job.options.time_bias.entries) {
            for (int i = threadIdx.x - OWN; i < TIME_BUCKETS; i += THREADS - OWN)
                shared.least_gaps[i] = job.least_gaps[i];
        }
        __syncthreads();
        int end = 0;
        UNROLLED(half, OWN / WARP) {
            const OwnRow& row = shared.rows[half * WARP + lane_in_warp()];
            end = max(end, max(row.high, row.itself + 1));
        }
        return step_from(0, __reduce_max_sync(ALL_LANES, end), -1);
    }

    // Skips what no row sees. If `only_row` is the one row that sees anything, the step holds nothing else either.
    __device__ __forceinline__ Step step_from(int from, int end, int only_row) const {
        int at = end;
        UNROLLED(half, OWN / WARP) {
            const OwnRow& row = shared.rows[half * WARP + lane_in_warp()];
            if (row.high > from) at = min(at, max(row.low, from));
            if (row.itself >= from) at = min(at, row.itself);
        }
        at = __reduce_min_sync(ALL_LANES, at);
        return {at, only_row < 0 ? end : min(max(shared.rows[only_row].high, at + 1), end)};
    }

    // A bit for each of the step's rows.
    __device__ __forceinline__ uint32_t seen_by(int half, Step step) const {
        const auto before = [&](int other) {
            const int count = min(other, step.end) - step.at;
            return count <= 0 ? 0 : count >= WARP ? ~0u : (1u << count) - 1;
        };
        const OwnRow& row = lanes_row(half);
        return (before(row.high) & ~before(row.low)) | (before(row.itself + 1) & ~before(row.itself));
    }

    __device__ bool sees_nothing(int half) const { return !lanes_row(half).high && lanes_row(half).itself < 0; }

    __device__ __forceinline__ void add_biases(Scores& scores, Step step) const {
        const int lane = lane_in_warp(), other = step.at + lane;
        if (const Bias& bias = job.options.position_bias; bias.entries)
            add_bias(scores, bias, [&](int own) { return position_entry_of(own, other); });
        if (const Bias& bias = job.options.time_bias; bias.entries) {
            const int64_t time = other < step.end ? times(ROLE != KEYS)[other] : 0;
            const int last = int(lesser(bias.count, TIME_BUCKETS)) - 1;
            add_bias(scores, bias, [&](int own) {
                const int entry = min(time_bucket(time_gap(shared.rows[own].time, time)), last);
                if (ROLE == QUERIES) shared.time_entries[own][lane] = uint8_t(entry);
                return entry;
            });
        }
    }

    __device__ __forceinline__ ScoreBits kept(Step step) const {
        if (!job.seed) return {0, 0};
        const int other = step.at + lane_in_warp();
        const uint64_t others_row = ROLE == KEYS ? 0 : mask_row_of(other);
        uint32_t words[2] = {};
        UNROLLED(half, 2) {
#pragma unroll 2
            for (int i = 0; i < SQUARE / 2; ++i) {
                const OwnRow& row = shared.rows[warp_top() + half * SQUARE / 2 + i];
                const bool is_kept = ROLE == KEYS ? dropout_factor(job.dropout, row.mask_row, other - row.mask_column)
                                                  : dropout_factor(job.dropout, others_row, row.mask_column);
                const uint32_t word = __ballot_sync(ALL_LANES, is_kept);
                if (i == square_row(0)) words[half] = word;
            }
        }
        return {words[0], words[1]};
    }

    __device__ __forceinline__ void drop(Scores& values, ScoreBits kept) const {
        if (!job.seed) return;
        UNROLLED(n, WARP / SQUARE) UNROLLED(i, 8) values[n][i] *= kept.has(n, i) ? job.dropout.scale : 0;
    }

    // `slopes` are the gradients of the scores that `add_biases` last saw, and 0 where those are hidden. A distance
    // stays the same along a diagonal, and a gap in time changes slowly down a column.
    __device__ __forceinline__ void add_to_gradients(const Scores& slopes, Step step) {
        if (!job.by_position.words && !job.by_time.words) return;
        UNROLLED(n, WARP / SQUARE) UNROLLED(pair, 4)
            pair_at(n, 2 * pair) = {slopes[n][2 * pair], slopes[n][2 * pair + 1]};
        __syncwarp();
        if (job.by_position.words)
            walk(1, along_diagonal, job.by_position, job.options.position_bias,
                 [&](int own, int col) { return position_entry_of(own, step.at + col); });
        if (job.by_time.words)
            walk(0, down_column, job.by_time, job.options.time_bias,
                 [&](int own, int col) { return shared.time_entries[own][col]; });
        __syncwarp();
    }

    __device__ __forceinline__ void finish_gradients() {
        hand_in(along_diagonal, job.by_position, job.options.position_bias);
        hand_in(down_column, job.by_time, job.options.time_bias);
    }

private:
    // What a lane has summed since its entry last changed.
    struct Subtotal {
        int entry;
        float sum;
    };

    const JobWithOptions& job;
    Shared& shared;
    int head;
    Subtotal along_diagonal = {}, down_column = {};

    __device__ const OwnRow& lanes_row(int half) const { return shared.rows[warp_top() + square_row(2 * half)]; }
    __device__ const int64_t* times(bool of_keys) const {
        return of_keys ? job.options.key_times : job.options.query_times;
    }
    __device__ uint64_t mask_row_of(int key) const {
        return mask_row_key(*job.seed, weights_mask_row(key, job.heads, head));
    }

    __device__ float2& pair_at(int square, int i) const {
        return reinterpret_cast<float2&>(shared.terms[warp_top() + square_row(i)][square * SQUARE + square_col(i)]);
    }

    // Offsets and targets may be bad, so everything that leads to an address is clamped.
    __device__ __forceinline__ OwnRow described(int own, int64_t sequence) const {
        const int64_t own_start = job.sequences.start(sequence), other_start = job.other_sequences.start(sequence);
        const int64_t owns = greater(job.sequences.start(sequence + 1) - own_start, 0), index = own - own_start;
        const int64_t others = greater(job.other_sequences.start(sequence + 1) - other_start, 0);
        Lengths lengths = ROLE == KEYS ? Lengths{others, owns} : Lengths{owns, others};
        lengths.history = lengths.keys - (job.targets.data ? clamp(job.targets[sequence], 0, lengths.keys) : 0);
        const int64_t position = ROLE == KEYS ? index : query_position(lengths, index);
        const Span span = ROLE == KEYS ? queries_seeing(&job.options, lengths, index)
                                       : history_seen_by(&job.options, lengths, index);
        const int64_t low = clamp(span.start, 0, others), high = clamp(span.stop, 0, others);

        OwnRow row = {0, 0, -1};
        if (low < high) row.low = int(other_start + low), row.high = int(other_start + high);
        if (ROLE != KEYS && lengths.history <= position && position < others) row.itself = int(other_start + position);
        row.mask_column = int(ROLE == KEYS ? other_start : index);
        row.origin = int(other_start - (ROLE == KEYS ? query_position(lengths, 0) : 0));
        row.history = int(lengths.history), row.position = int(capped_position(lengths, position));
        if (job.options.time_bias.entries) row.time = times(ROLE == KEYS)[own];
        if (ROLE == KEYS && job.seed) row.mask_row = mask_row_of(own);
        return row;
    }

    // The differences wrap only for rows that do not see each other.
    __device__ __forceinline__ int position_entry_of(int own, int other) const {
        const OwnRow& row = shared.rows[own];
        const unsigned position = capped_position({0, 0, row.history}, int(unsigned(other) - row.origin));
        const int distance = int(ROLE == KEYS ? row.position - position : position - row.position);
        return int(position_entry(int(job.options.position_bias.count), distance));
    }

    // A rough logarithm finds the nearest edge between two buckets, and the exact edge then decides.
    __device__ __forceinline__ int time_bucket(uint64_t gap) const {
        const int edge = int(fmaf(rough_log2(fmaxf(float(gap), 1)), float(M_LN2 / TIME_BUCKET_WIDTH), 0.5f));
        return edge - (gap < shared.least_gaps[edge]);
    }

    template <typename Entry>
    __device__ __forceinline__ void add_bias(Scores& scores, const Bias& bias, Entry entry_of) const {
        const float* entries = bias.entries + head * bias.head_stride;
#pragma unroll 1
        for (int own = warp_top(); own < warp_top() + SQUARE; own += 4) {
            float terms[4];  // so that their loads are in flight together
            UNROLLED(i, 4) terms[i] = __ldg(entries + entry_of(own + i));
            UNROLLED(i, 4) shared.terms[own + i][lane_in_warp()] = terms[i];
        }
        __syncwarp();
        UNROLLED(n, WARP / SQUARE) UNROLLED(pair, 4) {
            const float2 terms = pair_at(n, 2 * pair);
            scores[n][2 * pair] += terms.x, scores[n][2 * pair + 1] += terms.y;
        }
        __syncwarp();
    }

    template <typename Entry>
    __device__ __forceinline__ void walk(int slant, Subtotal& subtotal, const ExactSums& sums, const Bias& bias,
                                         Entry entry_of) const {
#pragma unroll 1
        for (int own = warp_top(); own < warp_top() + SQUARE; ++own) {
            const int col = (threadIdx.x + slant * own) % WARP, entry = entry_of(own, col);
            const float term = shared.terms[own][col];
            if (term != 0 && entry != subtotal.entry) hand_in(subtotal, sums, bias), subtotal.entry = entry;
            subtotal.sum += term;
        }
    }

    __device__ __forceinline__ void hand_in(Subtotal& subtotal, const ExactSums& sums, const Bias& bias) const {
        if (subtotal.sum != 0) sums.add(head * bias.head_stride + subtotal.entry, subtotal.sum);
        subtotal.sum = 0;
    }
};

}  // namespace hotrow::attention
