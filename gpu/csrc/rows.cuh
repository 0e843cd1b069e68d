// What the row reductions share: a plan from plan_reduction, and the part of a row that one thread holds in registers.
//
// A block's x axis lies along a row and its y axis over rows. The grid is slices of a row by blocks of rows,
// flattened because only a grid's x axis is long enough. A persistent plan has one slice, and reads each element once.
#pragma once

#include "reduce.cuh"

namespace hotrow {

// Elements of each operand that a thread can hold, and the block that their registers allow. launch_plans.pyx agrees.
constexpr int forward_held(int width) { return width > 1 ? 32 : 16; }
template <typename P>
constexpr int FORWARD_HELD = forward_held(P::WIDTH);
constexpr int BACKWARD_HELD = 16, FORWARD_THREADS = 1024, BACKWARD_THREADS = 512;

struct RowPlan {
    int64_t rows, cols, width, batch, block_x, block_y, grid_x, grid_y;

    Launch shape(cudaStream_t stream) const { return {dim3(grid_x * grid_y), dim3(block_x, block_y), stream}; }
    __host__ __device__ int64_t slice_cols() const { return width * batch * block_x; }
};

inline RowPlan read_plan(HostBytes bytes, Array x, Array grad) {
    const RowPlan plan = bytes.read<RowPlan>();
    const int held = grad.data ? BACKWARD_HELD : forward_held(plan.width);
    require(plan.rows * plan.cols == x.size && plan.width * plan.batch <= held &&
                plan.slice_cols() * plan.grid_x >= plan.cols,
            "the plan does not fit the rows");
    return plan;
}

// `statistics` has an entry for every slice of every row. Merging leaves a row's result in the first of its entries.
template <typename Run, typename Merge>
void run_passes(const RowPlan& plan, Run run, Merge merge) {
    if (plan.grid_x == 1) return run(Pass::whole);
    run(Pass::gather);
    merge();
    run(Pass::finish);
}

constexpr int MERGE_THREADS = 128;

inline Launch merge_shape(const RowPlan& plan, cudaStream_t stream) {
    return {grid_for(plan.rows, 1, MERGE_THREADS), unsigned(plan.grid_x > WARP ? MERGE_THREADS : WARP), stream};
}

// A thread's packs lie blockDim.x packs apart, so that a warp's accesses are contiguous.
template <typename P, int HELD>
struct Share {
    using T = typename P::Scalar;
    static constexpr int N = P::WIDTH, PACKS = HELD / N;

    unsigned slices, slice, row_block;
    int64_t first_col, row;
    int slice_cols, packs_in_row, packs;

    __device__ explicit Share(const RowPlan& plan) : slices(plan.grid_x) {
        row_block = slices == 1 ? blockIdx.x : blockIdx.x / slices, slice = blockIdx.x - row_block * slices;
        const int64_t start = slice * plan.slice_cols();
        slice_cols = lesser(plan.cols - start, plan.slice_cols());
        first_col = start + threadIdx.x * N;
        packs_in_row = (unsigned(slice_cols) / N + blockDim.x - 1 - threadIdx.x) / blockDim.x;
    }

    // Returns the offset of its first element. Past the last row it holds nothing, but still takes part in reductions.
    __device__ int64_t move_to(const RowPlan& plan, int64_t block) {
        const int64_t wanted = block * blockDim.y + threadIdx.y;
        packs = wanted < plan.rows ? packs_in_row : 0, row = lesser(wanted, plan.rows - 1);
        return row * plan.cols + first_col;
    }

    template <typename Body>
    __device__ __forceinline__ void for_packs(Body body) const {
#pragma unroll
        for (int p = 0; p < PACKS; ++p)
            if (p < packs) body(p);
    }

    template <typename Body>
    __device__ __forceinline__ void for_elements(Body body) const {
        for_packs([&](int p) {
#pragma unroll
            for (int j = 0; j < N; ++j) body(p * N + j);
        });
    }

    template <typename U>
    __device__ __forceinline__ Pack<U, N> pack_at(const U* first, int p) const {
        return load(reinterpret_cast<const Pack<U, N>*>(first) + p * blockDim.x);
    }

    // Loading and widening are apart so that all of a thread's loads are in flight before it waits for one.
    __device__ __forceinline__ void fetch(const T* first, P (&raw)[PACKS]) const {
#pragma unroll
        for (int p = 0; p < PACKS; ++p) raw[p] = p < packs ? pack_at(first, p) : P{};
    }

    __device__ __forceinline__ static void unpack(const P (&raw)[PACKS], float (&values)[HELD]) {
#pragma unroll
        for (int i = 0; i < HELD; ++i) values[i] = widen(raw[i / N].at[i % N]);
    }

    // Stores `value(j)` for each element of a pack.
    template <typename Value>
    __device__ __forceinline__ void put(T* first, int p, Value value) const {
        P pack;
#pragma unroll
        for (int j = 0; j < N; ++j) pack.at[j] = narrow<T>(value(j));
        store(reinterpret_cast<P*>(first) + p * blockDim.x, pack);
    }

    __device__ int64_t first_statistic() const { return row * slices; }

    template <typename Statistic>
    __device__ void report(Statistic* statistics, Statistic value) const {
        if (threadIdx.x == 0 && packs) statistics[first_statistic() + slice] = value;
    }
};

}  // namespace hotrow
