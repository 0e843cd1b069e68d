// Each sequence's sum, mean or maximum, and each row's place among the sequences.
#include "reduce.cuh"
#include "sequences.cuh"

namespace hotrow {
namespace {

constexpr int THREADS = 256, AT_ONCE = 4;

enum Mode { SUM, MEAN, MAX };

struct SumOrMax {
    bool is_max;
    __device__ float operator()(float a, float b) const { return !is_max ? a + b : a > b || a != a ? a : b; }
};

// Where the sequences' rows are not the values themselves, but chosen from them and scaled.
struct Choice {
    Indices rows;  // or no data. A row that the values do not have counts for nothing
    const float* factors;
    int64_t value_rows;
};

// A team, which is one row of the block, takes a strip of a sequence's columns that is `lanes` packs wide.
template <typename P>
__global__ void __launch_bounds__(THREADS)
    jagged_reduce_kernel(Sequences sequences, Mode mode, Choice choice, int64_t row_packs, unsigned lanes,
                         unsigned across, const P* __restrict__ values, Array out) {
    const int64_t sequence = int64_t(blockIdx.x / across) * blockDim.y + threadIdx.y;
    const int64_t col = int64_t(blockIdx.x % across) * lanes + threadIdx.x % lanes;
    const bool active = sequence < sequences.count() && col < row_packs;
    const int64_t begin = active ? sequences.start(sequence) : 0, end = active ? sequences.start(sequence + 1) : 0;
    const int down = blockDim.x / lanes;
    const SumOrMax combine{mode == MAX};
    float results[P::WIDTH];
    UNROLLED(j, P::WIDTH) results[j] = mode == MAX ? -INFINITY : 0;
#pragma unroll 1
    for (int64_t first = begin + threadIdx.x / lanes; first < end; first += AT_ONCE * down) {
        int64_t rows[AT_ONCE];
        float factors[AT_ONCE];
        P packs[AT_ONCE];
        UNROLLED(i, AT_ONCE) {
            const int64_t at = first + i * down;
            rows[i] = at >= end ? -1 : choice.rows.data ? choice.rows[at] : at;
            factors[i] = at < end && choice.rows.data ? choice.factors[at] : 1;
        }
        const auto exists = [&](int i) { return uint64_t(rows[i]) < uint64_t(choice.value_rows); };
        UNROLLED(i, AT_ONCE) packs[i] = load_if(exists(i), values + uint64_t(rows[i]) * row_packs + col);
        UNROLLED(i, AT_ONCE) UNROLLED(j, P::WIDTH)
            if (exists(i)) results[j] = combine(results[j], widen(packs[i].at[j]) * factors[i]);
    }
    reduce<THREADS, P::WIDTH == 1 ? WARP : 8>(results, combine, lanes);
    if (!active || threadIdx.x >= lanes) return;
    const float divisor = mode == MEAN ? end - begin : 1;
    Pack<float, P::WIDTH> exact;
    P rounded;
    UNROLLED(j, P::WIDTH) {
        exact.at[j] = begin < end ? results[j] / divisor : 0;
        rounded.at[j] = narrow<typename P::Scalar>(exact.at[j]);
    }
    if (out.element == Element::float32) store(out.as<decltype(exact)>() + sequence * row_packs + col, exact);
    else store(out.as<P>() + sequence * row_packs + col, rounded);
}

// `width`, `lanes` and `team` are those of `plan_strips`. `out` is float32, or has the values' dtype.
void jagged_reduce(cudaStream_t stream, Mode mode, Array values, int64_t value_rows, int64_t cols, Indices offsets,
                   Indices rows, const float* factors, int width, unsigned lanes, unsigned team, Array out) {
    const Sequences sequences{offsets, rows.data ? rows.size : value_rows};
    const int64_t across = ceil_div(cols / width, lanes);
    const unsigned grid = checked_grid(ceil_div(sequences.count(), THREADS / team) * across);
    with_pack(values.element, width > 1, [&](auto pack) {
        using P = decltype(pack);
        launch(jagged_reduce_kernel<P>, {grid, dim3(team, THREADS / team), stream}, sequences, mode,
               Choice{rows, factors, value_rows}, cols / width, lanes, unsigned(across), values.as<P>(), out);
    });
}
HOTROW_EXPORT(jagged_reduce);

__global__ void number_rows_kernel(Sequences sequences, bool positions, Indices out) {
    for (int64_t row = thread_in_grid(); row < out.size; row += threads_in_grid()) {
        const int64_t sequence = sequences.find(row, 0, sequences.count());
        out.set(row, positions ? row - sequences.start(sequence) : sequence);
    }
}

// Each row's sequence, which exists whatever the offsets hold, or else its position in that sequence.
void number_rows(cudaStream_t stream, Indices offsets, bool positions, Indices out) {
    launch(number_rows_kernel, {grid_for(out.size, THREADS), THREADS, stream}, Sequences{offsets, out.size},
           positions, out);
}
HOTROW_EXPORT(number_rows);

}  // namespace
}  // namespace hotrow
