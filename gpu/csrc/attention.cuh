// Jagged attention in one pass over the keys, with no scores in memory and no atomics.
//
// A block *owns* 64 consecutive rows of one head, whatever their sequences, and streams the *other* rows that any of
// them sees. So short sequences share a block, a long one has many, and the host needs no lengths. One kernel plays
// three roles. With W the weights of the scores S, and dS their gradient:
//
//   role      own       other     S       dW         results
//   forward   q         k, v      q k^T              W v
//   queries   q, grad   k, v      q k^T   grad v^T   dS k
//   keys      k, v      q, grad   k q^T   v grad^T   dS q, W grad
//
// attention_options.cuh adds the options, in kernels of their own, so that plain calls pay nothing for them.
#pragma once

#include "attention_options.cuh"
#include "reduce.cuh"

namespace hotrow::attention {

enum Form { PLAIN, WIDE, WITH_OPTIONS };  // a WIDE head has several chunks; one WITH_OPTIONS may have

template <Form FORM>
using JobOf = std::conditional_t<FORM == WITH_OPTIONS, JobWithOptions, Job>;

template <typename T, int DIM, Role ROLE, Form FORM>
struct Block {
    static constexpr bool OPTIONS = FORM == WITH_OPTIONS, HALF = sizeof(T) == 2;
    static constexpr bool IS_WIDEST = DIM == widest_head(sizeof(T), OPTIONS);
    // Registers and shared memory decide how many other rows are taken at once, and how many blocks run side by side.
    static constexpr int OTHER =
        OPTIONS ? WARP : HALF ? (ROLE == FORWARD ? 64 : 32) : ROLE != FORWARD && DIM > 64 ? 16 : 32;
    static constexpr int RESIDENT = OPTIONS     ? 2 + !IS_WIDEST + (ROLE == FORWARD)
                                    : DIM <= 64 ? 3 + HALF
                                                : 2 + (HALF && ROLE == QUERIES);
    static constexpr int OWN_TILES = ROLE == FORWARD ? 1 : 2;
    using Options = BlockOptions<ROLE>;
    using OwnTile = Tile<T, OWN, DIM>;
    using OtherTile = Tile<T, OTHER, DIM>;
    using Scores = Square[OTHER / SQUARE];
    using Sums = Square[DIM / SQUARE];
    static constexpr int TILE_BYTES = OWN_TILES * OwnTile::BYTES + 4 * OtherTile::BYTES;
    static constexpr int SHARED_BYTES = TILE_BYTES + OPTIONS * sizeof(typename Options::Shared);
    static_assert(SHARED_BYTES <= MOST_SHARED_BYTES);

    const JobOf<FORM>& job;
    int head, first_col, top, bottom;
    bool early;
    int low[2], high[2];  // without options, the other rows that each of the lane's two rows sees

    __device__ int row(int half) const { return top + warp_top() + square_row(2 * half); }
    __device__ int total() const { return int(job.sequences.total); }
    __device__ bool is_wide() const { return FORM == WIDE || (OPTIONS && IS_WIDEST && job.chunks > 1); }
    __device__ bool is_softmax() const { return ROLE == FORWARD ? job.statistics != nullptr : job.terms != nullptr; }

    __device__ int total_of_others() const {
        if constexpr (OPTIONS) return int(job.other_sequences.total);
        else return total();
    }

    __device__ auto options() const {
        if constexpr (OPTIONS) return Options(job, head, shared_memory() + TILE_BYTES);
        else return nullptr;
    }

    __device__ static OwnTile own_tile(int i) { return OwnTile(shared_memory() + i * OwnTile::BYTES); }
    __device__ static OtherTile other_tile(int stage, int i) {
        return OtherTile(shared_memory() + OWN_TILES * OwnTile::BYTES + (2 * stage + i) * OtherTile::BYTES);
    }
    // A query's terms ride in the padding of its row.
    __device__ static QueryTerms* terms_of(int stage, int row) {
        return reinterpret_cast<QueryTerms*>(other_tile(stage, 0).at(row, DIM));
    }

    // The longest jobs should start first. So causal queries go last to first; and where sequences are long, the grid
    // passes over the rows twice, for the long jobs and then for the others.
    __device__ explicit Block(const JobOf<FORM>& job) : job(job) {
        const unsigned blocks = job.long_job ? gridDim.x / 2 : gridDim.x;
        early = blockIdx.x < blocks;
        const unsigned block = blockIdx.x - (early ? 0 : blocks), across = job.heads * job.chunks;
        const unsigned tile = block / across, within = block % across;
        head = is_wide() ? within / job.chunks : within, first_col = is_wide() ? within % job.chunks * DIM : 0;
        top = (ROLE == KEYS ? tile : blocks / across - 1 - tile) * OWN, bottom = min(top + OWN, total());
    }

    __device__ __forceinline__ void fetch_own() const {
        if (!is_wide())
            UNROLLED(i, OWN_TILES) own_tile(i).template fill<THREADS>({job.own[i], head, top, bottom, 0});
    }

    __device__ __forceinline__ void fetch_others(int stage, Step step) const {
        const auto [at, end] = step;
        UNROLLED(i, 2) other_tile(stage, i).template fill<THREADS>({job.other[i], head, at, end, first_col});
        if (ROLE == KEYS && is_softmax() && threadIdx.x < OTHER) {
            const int other = at + threadIdx.x;
            const QueryTerms* terms = job.terms + int64_t(head) * total_of_others();
            start_copy<16>(terms_of(stage, threadIdx.x), terms + other, other < end);
        }
        end_copy_group();
    }

    __device__ void find_seen(int own, int64_t sequence, int& from, int& to) const {
        from = ROLE == KEYS && job.causal ? own : int(job.sequences.start(sequence));
        to = ROLE != KEYS && job.causal ? own + 1 : int(job.sequences.start(sequence + 1));
    }

    // There are fewer kernels with options, so a head is often much narrower than their tiles.
    __device__ static bool fills_half(const Matrix& matrix, int col) { return OPTIONS && matrix.cols - col <= DIM / 2; }

    // scores = own[I] other[I]^T. A wide head comes a chunk at a time, through the stage that it leaves free.
    template <int I>
    __device__ __forceinline__ void multiply(Scores& scores, int stage, Step step) const {
        constexpr int UNROLLING = sizeof(T) == 2 ? 8 : 2;
        const OtherTile other = other_tile(is_wide() ? 1 : stage, I);
        for (int col = 0; col < (is_wide() ? max(job.own[I].cols, 1) : 1); col += DIM) {
            if (is_wide()) {
                __syncthreads();
                own_tile(I).template fill<THREADS>({job.own[I], head, top, bottom, col});
                other.template fill<THREADS>({job.other[I], head, step.at, step.end, col});
                end_copy_group(), wait_for_copies();
                __syncthreads();
            }
#pragma unroll UNROLLING
            for (int depth = 0; depth < DIM; depth += DEPTH<T>) {
                if (depth == DIM / 2 && fills_half(job.own[I], col)) break;
                const Operand left = own_tile(I).template along<LEFT>(warp_top(), depth);
                UNROLLED(n, OTHER / SQUARE)
                    multiply_add<T, ROLE == KEYS ? Parts::right_first : Parts::left_first>(
                        scores[n], left, other.template along<RIGHT>(n * SQUARE, depth));
            }
        }
    }

    // Which of a step's scores the warp sees.
    struct Sight {
        bool any, all;      // a wide head skips no step, since its products meet at barriers
        uint32_t words[2];  // with options, a bit for each other row that each of the lane's rows sees
    };

    __device__ __forceinline__ Sight sight_of(Step step) const {
        if constexpr (OPTIONS) {
            const uint32_t first = options().seen_by(0, step), second = options().seen_by(1, step);
            const bool seen = first || second, hidden = ~(first & second);
            return {is_wide() || __any_sync(ALL_LANES, seen), !__any_sync(ALL_LANES, hidden), {first, second}};
        } else {
            const int at = step.at, end = at + OTHER;
            const bool seen = (low[0] < end && high[0] > at) || (low[1] < end && high[1] > at);
            const bool hidden = max(low[0], low[1]) > at || min(high[0], high[1]) < end;
            return {is_wide() || __any_sync(ALL_LANES, seen), !__any_sync(ALL_LANES, hidden), {}};
        }
    }

    __device__ __forceinline__ void hide(Scores& scores, int at, const Sight& sight, float value) const {
        const ScoreBits seen(sight.words[0], sight.words[1]);
        UNROLLED(n, OTHER / SQUARE) UNROLLED(i, 8) {
            const int half = i / 2 % 2, other = at + n * SQUARE + square_col(i);
            if (OPTIONS ? !seen.has(n, i) : unsigned(other - low[half]) >= unsigned(high[half] - low[half]))
                scores[n][i] = value;
        }
    }

    template <typename Combine>
    __device__ __forceinline__ static float over_row(float value, Combine combine) { return over_lanes(value, 4, combine); }

    // Turns scaled scores into weights, and moves the sums so far to the new largest score.
    __device__ __forceinline__ static void online_softmax(Scores& scores, Sums& sums, float (&largest)[2],
                                                          float (&weight)[2]) {
        float most[2] = {largest[0], largest[1]}, shift[2], fading[2];
        UNROLLED(n, OTHER / SQUARE) UNROLLED(i, 8) most[i / 2 % 2] = fmaxf(most[i / 2 % 2], scores[n][i]);
        UNROLLED(half, 2) {
            most[half] = over_row(most[half], Max{}), shift[half] = softmax_shift(most[half]);
            fading[half] = exponential(largest[half] - shift[half]);
            largest[half] = most[half], weight[half] *= fading[half];
        }
        UNROLLED(n, OTHER / SQUARE) UNROLLED(i, 8)
            weight[i / 2 % 2] += scores[n][i] = exponential(scores[n][i] - shift[i / 2 % 2]);
        UNROLLED(n, DIM / SQUARE) UNROLLED(i, 8) sums[n][i] *= fading[i / 2 % 2];
    }

    // Turns scaled scores into weights, and the weights' gradient into that of the scaled scores.
    __device__ __forceinline__ void differentiate(Scores& scores, Scores& slopes, int stage,
                                                  const QueryTerms (&own)[2]) const {
        if (is_softmax()) {
            UNROLLED(n, OTHER / SQUARE) UNROLLED(i, 8) {
                const QueryTerms terms = ROLE == KEYS ? *terms_of(stage, n * SQUARE + square_col(i)) : own[i / 2 % 2];
                scores[n][i] = exponential(scores[n][i] - terms.shift) * terms.inverse_sum;
                slopes[n][i] = (slopes[n][i] - terms.mean_slope) * scores[n][i];
            }
        } else {
            UNROLLED(n, OTHER / SQUARE) UNROLLED(i, 8) {
                const float gate = sigmoid(scores[n][i]);
                slopes[n][i] *= silu_slope(scores[n][i], gate), scores[n][i] *= gate;
            }
        }
    }

    // Stores the results of the own rows [first, last), which see no row outside `all`. If there are several and any
    // result is NaN, it stores nothing and returns true: they must then be run one at a time.
    __device__ __forceinline__ bool attend(int first, int last, Step all) const {
        Sums sums[2] = {};
        float largest[2] = {-INFINITY, -INFINITY}, weight[2] = {};
        QueryTerms terms[2] = {};
        if (ROLE == QUERIES && is_softmax())
            UNROLLED(half, 2) terms[half] = job.terms[int64_t(head) * total() + min(row(half), bottom - 1)];
        [[maybe_unused]] auto options = this->options();
        const auto step_from = [&](int from) {
            if constexpr (OPTIONS) return options.step_from(from, all.end, last - first > 1 ? -1 : first - top);
            else return Step{from, all.end};
        };
        Step step = step_from(all.at), next;
        if (!is_wide()) fetch_others(0, step);
        for (int stage = 0; step.at < all.end; step = next, stage ^= !is_wide()) {
            next = step_from(OPTIONS ? min(step.at + OTHER, step.end) : step.at + OTHER);
            wait_for_copies();
            __syncthreads();
            if (is_wide() || next.at < all.end) fetch_others(is_wide() ? 0 : stage ^ 1, is_wide() ? step : next);
            const Sight sight = sight_of(step);
            if (!sight.any) continue;

            Scores scores = {};
            [[maybe_unused]] ScoreBits kept(0, 0);
            multiply<0>(scores, stage, step);
            UNROLLED(n, OTHER / SQUARE) UNROLLED(i, 8) scores[n][i] *= job.scale;
            if constexpr (OPTIONS) options.add_biases(scores, step), kept = options.kept(step);
            if constexpr (ROLE == FORWARD) {
                if (!sight.all) hide(scores, step.at, sight, is_softmax() ? -INFINITY : 0);
                if (is_softmax()) online_softmax(scores, sums[1], largest, weight);
                else UNROLLED(n, OTHER / SQUARE) UNROLLED(i, 8) scores[n][i] *= sigmoid(scores[n][i]);
            } else {
                Scores slopes = {};
                multiply<1>(slopes, stage, step);
                if constexpr (OPTIONS) options.drop(slopes, kept);
                differentiate(scores, slopes, stage, terms);
                if (!sight.all) hide(slopes, step.at, sight, 0), hide(scores, step.at, sight, 0);
                // No NaN crosses a mask on the way to these, so the first try has them right.
                if constexpr (OPTIONS && ROLE == QUERIES)
                    if (first_col == 0 && last - first == bottom - top) options.add_to_gradients(slopes, step);
                add_weighted<Parts::left_first>(sums[0], slopes, other_tile(stage, 0),
                                                fills_half(job.other[0], first_col));
            }
            if constexpr (OPTIONS && ROLE != QUERIES) options.drop(scores, kept);
            if constexpr (ROLE != QUERIES)
                add_weighted<Parts::whole_right>(sums[1], scores, other_tile(stage, 1),
                                                 fills_half(job.other[1], first_col));
        }
        if constexpr (OPTIONS && ROLE == QUERIES) options.finish_gradients();

        bool spoiled = false;
        UNROLLED(r, 2) UNROLLED(n, DIM / SQUARE) UNROLLED(i, 8) spoiled |= sums[r][n][i] != sums[r][n][i];
        wait_for_copies();
        if (__syncthreads_or(spoiled) && last - first > 1) return true;
        if (ROLE == FORWARD && is_softmax()) normalize(sums[1], largest, weight, first, last);
        UNROLLED(n, DIM / SQUARE) UNROLLED(i, 8) sums[0][n][i] *= job.scale;
        UNROLLED(r, 2) {
            if (ROLE == KEYS || r == (ROLE == FORWARD))
                own_tile(0).send(sums[r], warp_top(), 0, {job.results[r], head, top, last, first_col}, first - top);
        }
        return false;
    }

    __device__ __forceinline__ void normalize(Sums& sums, const float (&largest)[2], float (&weight)[2], int first,
                                              int last) const {
        UNROLLED(half, 2) {
            weight[half] = over_row(weight[half], Sum{});
            if constexpr (OPTIONS)
                if (options().sees_nothing(half)) weight[half] = 1;
            if (lane_in_warp() % 4 == 0 && first_col == 0 && first <= row(half) && row(half) < last) {
                float* statistics = job.statistics + int64_t(head) * total() + row(half);
                statistics[0] = largest[half], statistics[int64_t(job.heads) * total()] = weight[half];
            }
            weight[half] = reciprocal(weight[half]);
        }
        UNROLLED(n, DIM / SQUARE) UNROLLED(i, 8) sums[n][i] *= weight[i / 2 % 2];
    }

    // A hidden row weighs 0, and 0 times a value that is not finite is NaN. So a block that meets a NaN starts again, a
    // row at a time, and then loads nothing that the row does not see.
    __device__ __forceinline__ void run() {
        for (int first = top, last = bottom; first < bottom;) {
            const Sequences& sequences = job.sequences;
            const int64_t earliest = sequences.find_together(first, 1), latest = sequences.find_together(last - 1, 1);
            Step all;
            [[maybe_unused]] int unused;
            if constexpr (OPTIONS) all = options().describe_rows(top, first, last, earliest, latest);
            else find_seen(first, earliest, all.at, unused), find_seen(last - 1, latest, unused, all.end);
            if (job.long_job && last - first == bottom - top && early != (all.end - all.at >= job.long_job)) return;
            fetch_own();
            UNROLLED(half, 2) {
                low[half] = high[half] = 0;
                if (!OPTIONS && first <= row(half) && row(half) < last)
                    find_seen(row(half), sequences.find(row(half), earliest, latest + 1), low[half], high[half]);
            }
            if (!attend(first, last, all)) first = last;
            last = first + 1;
            __syncthreads();
        }
    }
};

template <typename T, int DIM, Role ROLE, Form FORM>
__global__ void __launch_bounds__(THREADS, Block<T, DIM, ROLE, FORM>::RESIDENT)
    attention_kernel(const __grid_constant__ JobOf<FORM> job) {
    Block<T, DIM, ROLE, FORM>(job).run();
}

template <typename T, int DIM, Form FORM = PLAIN>
void run_at(cudaStream_t stream, Role role, const JobOf<FORM>& job) {
    const unsigned grid =
        checked_grid(ceil_div(job.sequences.total, OWN) * job.heads * job.chunks * (job.long_job ? 2 : 1));
    const auto run_as = [&](auto constant) {
        constexpr Role ROLE = decltype(constant)::value;
        launch(attention_kernel<T, DIM, ROLE, FORM>, {grid, THREADS, stream, Block<T, DIM, ROLE, FORM>::SHARED_BYTES},
               job);
    };
    if (role == FORWARD) run_as(std::integral_constant<Role, FORWARD>{});
    else if (role == QUERIES) run_as(std::integral_constant<Role, QUERIES>{});
    else run_as(std::integral_constant<Role, KEYS>{});
}

template <typename T>
void run(cudaStream_t stream, Role role, const JobWithOptions& job, bool with_options) {
    const int64_t dim = greater(job.other[0].cols, job.other[1].cols);
    if (with_options && dim <= 64) run_at<T, 64, WITH_OPTIONS>(stream, role, job);
    else if (with_options) run_at<T, widest_head(sizeof(T), true), WITH_OPTIONS>(stream, role, job);
    else if (dim <= 32) run_at<T, 32>(stream, role, job);
    else if (dim <= 64) run_at<T, 64>(stream, role, job);
    else if (dim <= 128) run_at<T, 128>(stream, role, job);
    else run_at<T, 128, WIDE>(stream, role, job);
}

}  // namespace hotrow::attention
