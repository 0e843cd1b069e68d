// Softmax down each column of each sequence.
//
// A team of threads, one row of the block, takes a strip of at most 128 bytes of a sequence's columns. It reads the
// strip twice, and the strips in flight are small enough for the second reading to come from cache.
//
// Sequences of more than `slice_rows` rows are left to two further launches. For those, all the rows are cut into
// slices of that size. A slice then holds pieces of at most two long sequences: at its first row, and at its last.
#include "reduce.cuh"
#include "sequences.cuh"

namespace hotrow {
namespace {

constexpr int THREADS = 256;

struct Strips {
    Sequences sequences;
    Pass pass;
    int64_t slice_rows, row_packs, items;  // sequences, or pieces
    unsigned lanes, across;                // side by side in a strip, and strips in a row
    float2* statistics;                    // each piece's largest value and sum, for every column
};

// The rows that a team works on, and those of the sequence that they belong to.
struct Rows {
    int64_t begin, end, sequence_begin, sequence_end;
};

__device__ inline Rows rows_of(const Strips& strips, int64_t item) {
    if (item >= strips.items) return {};
    const Sequences& sequences = strips.sequences;
    const bool whole = strips.pass == Pass::whole, second = item % 2;
    const int64_t top = item / 2 * strips.slice_rows, bottom = lesser(top + strips.slice_rows, sequences.total);
    const int64_t sequence = whole ? item : sequences.find(second ? bottom - 1 : top, 0, sequences.count());
    const int64_t begin = sequences.start(sequence), end = sequences.start(sequence + 1);
    if (whole != (end - begin <= strips.slice_rows) || (!whole && second && begin <= top)) return {};
    return whole ? Rows{begin, end, begin, end} : Rows{greater(begin, top), lesser(end, bottom), begin, end};
}

// Backward, `x` is the forward pass's output, `largest` stays 0 and `sum` is that of grad * x.
template <typename P, bool BACKWARD>
__global__ void __launch_bounds__(THREADS, 3)
    jagged_softmax_kernel(Strips strips, const P* __restrict__ x, const P* __restrict__ grad, P* __restrict__ out) {
    using T = typename P::Scalar;
    constexpr int N = P::WIDTH, AT_ONCE = BACKWARD && N > 1 ? 2 : 4;
    const int down = blockDim.x / strips.lanes, first_row = threadIdx.x / strips.lanes;
    const int64_t item = int64_t(blockIdx.x / strips.across) * blockDim.y + threadIdx.y, step = down * strips.row_packs;
    const Rows rows = rows_of(strips, item);

    const int64_t col = int64_t(blockIdx.x % strips.across) * strips.lanes + threadIdx.x % strips.lanes;
    const bool active = col < strips.row_packs && rows.begin < rows.end;
    const int64_t first = (rows.begin + first_row) * strips.row_packs + col;
    const int64_t end = active ? rows.end * strips.row_packs : 0;
    P xs[AT_ONCE], grads[AT_ONCE];
    // Rows past the end read as what adds nothing to a sum.
    const auto fetch = [&](int64_t at) {
        P nothing;
        UNROLLED(j, N) nothing.at[j] = narrow<T>(BACKWARD ? 0.0f : -INFINITY);
        UNROLLED(i, AT_ONCE) {
            xs[i] = at + i * step < end ? load(x + at + i * step) : nothing;
            if (BACKWARD) grads[i] = at + i * step < end ? load(grad + at + i * step) : nothing;
        }
    };
    float largest[N], sum[N] = {};
    UNROLLED(j, N) largest[j] = BACKWARD ? 0.0f : -INFINITY;
    const auto raise_to = [&](int j, float value) {
        sum[j] *= exponential(largest[j] - softmax_shift(value));
        largest[j] = value;
    };

    if (strips.pass != Pass::finish) {
#pragma unroll 1
        for (int64_t at = first; at < end; at += AT_ONCE * step) {
            fetch(at);
            UNROLLED(j, N) {
                float most = largest[j], terms = 0;
                UNROLLED(i, AT_ONCE) most = fmaxf(most, widen(xs[i].at[j]));
                if (!BACKWARD) raise_to(j, most);
                UNROLLED(i, AT_ONCE) {
                    if (BACKWARD) terms = fmaf(widen(grads[i].at[j]), widen(xs[i].at[j]), terms);
                    else terms += exponential(widen(xs[i].at[j]) - softmax_shift(most));
                }
                sum[j] += terms;
            }
        }
    } else if (active) {
#pragma unroll 1
        for (int64_t slice = rows.sequence_begin / strips.slice_rows + first_row;
             slice * strips.slice_rows < rows.sequence_end; slice += down) {
            const int64_t piece = 2 * slice + (rows.sequence_begin > slice * strips.slice_rows);
            UNROLLED(j, N) {
                const float2 part = strips.statistics[(piece * strips.row_packs + col) * N + j];
                if (!BACKWARD) raise_to(j, fmaxf(largest[j], part.x));
                sum[j] += BACKWARD ? part.y : part.y * exponential(part.x - softmax_shift(largest[j]));
            }
        }
    }

    if (!BACKWARD) {
        float most[N];
        UNROLLED(j, N) most[j] = largest[j];
        reduce<THREADS, N == 1 ? WARP : 8>(most, Max{}, strips.lanes);
        UNROLLED(j, N) raise_to(j, most[j]);
    }
    reduce<THREADS, N == 1 ? WARP : 8>(sum, Sum{}, strips.lanes);

    if (strips.pass == Pass::gather) {
        UNROLLED(j, N)
            if (active && !first_row) strips.statistics[(item * strips.row_packs + col) * N + j] = {largest[j], sum[j]};
        return;
    }
    UNROLLED(j, N) if (!BACKWARD) largest[j] = softmax_shift(largest[j]), sum[j] = 1 / sum[j];
#pragma unroll 1
    for (int64_t at = first; at < end; at += AT_ONCE * step) {
        fetch(at);
        UNROLLED(i, AT_ONCE) {
            P pack;
            UNROLLED(j, N) {
                const float value = widen(xs[i].at[j]);
                pack.at[j] = narrow<T>(BACKWARD ? (widen(grads[i].at[j]) - sum[j]) * value
                                                : exponential(value - largest[j]) * sum[j]);
            }
            if (at + i * step < end) store(out + at + i * step, pack);
        }
    }
}

struct StripPlan {
    int64_t total, cols, width, lanes, team, slice_rows;
};

// With `grad`, `x` is the forward pass's output. `statistics` is null if no sequence can be long.
void jagged_softmax(cudaStream_t stream, HostBytes planned, Array x, Array grad, Indices offsets, Array out,
                    float2* statistics) {
    const StripPlan plan = planned.read<StripPlan>();
    const int64_t row_packs = plan.cols / plan.width, across = ceil_div(row_packs, plan.lanes);
    const auto run = [&](Pass pass, int64_t items, int team) {
        const dim3 grid = checked_grid(ceil_div(items, THREADS / team) * across);
        const Strips strips{{offsets, plan.total}, pass, plan.slice_rows, row_packs, items,
                            unsigned(plan.lanes), unsigned(across), statistics};
        with_pack(x.element, plan.width > 1, [&](auto pack) {
            using P = decltype(pack);
            launch(grad.data ? jagged_softmax_kernel<P, true> : jagged_softmax_kernel<P, false>,
                   {grid, dim3(team, THREADS / team), stream}, strips, x.as<P>(), grad.as<P>(), out.as<P>());
        });
    };
    run(Pass::whole, offsets.size - 1, plan.team);
    // Blocks that find no long sequence cost less than waiting to learn whether there is one.
    if (statistics && offsets.size > 1)
        for (const Pass pass : {Pass::gather, Pass::finish})
            run(pass, 2 * ceil_div(plan.total, plan.slice_rows), THREADS);
}
HOTROW_EXPORT(jagged_softmax);

}  // namespace
}  // namespace hotrow
