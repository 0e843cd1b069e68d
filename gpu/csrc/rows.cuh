// What the row reductions share: a plan from plan_reduction, and the portion of a row in one thread's registers.
//
// A block's x axis lies along a row and its y axis over rows. The grid is slices of a row by blocks of rows,
// flattened because only a grid's x axis is long enough. A persistent plan reads each element once: it has one slice,
// or a row's slices are a cluster, whose blocks hold their portions while they exchange their statistics.
#pragma once

#include "reduce.cuh"

namespace hotrow {

// Elements of each operand that a thread can hold, and the block that their registers allow. launch_plans.pyx agrees.
constexpr int forward_held(int width) { return width > 2 ? 32 : 16; }
template <typename P>
constexpr int FORWARD_HELD = forward_held(P::WIDTH);
constexpr int BACKWARD_HELD = 16, FORWARD_THREADS = 1024, BACKWARD_THREADS = 512;
constexpr int EXCHANGE_BYTES = 2 * MOST_CLUSTER_BLOCKS * 16;

struct RowPlan {
    int64_t rows, cols, width, batch, block_x, block_y, grid_x, grid_y, cluster;

    Launch shape(cudaStream_t stream) const {
        const int shared_bytes = cluster > 1 ? EXCHANGE_BYTES : 0;
        return {dim3(grid_x * grid_y), dim3(block_x, block_y), stream, shared_bytes, unsigned(cluster)};
    }
    __host__ __device__ int64_t slice_cols() const { return width * batch * block_x; }
};

inline RowPlan read_plan(HostBytes bytes, Array x, Array grad) {
    const RowPlan plan = bytes.read<RowPlan>();
    const int held = grad.data ? BACKWARD_HELD : forward_held(plan.width);
    require(plan.rows * plan.cols == x.size && plan.width * plan.batch <= held &&
                plan.slice_cols() * plan.grid_x >= plan.cols,
            "the plan does not fit the rows");
    require(plan.cluster == 1 ||
                (plan.cluster == plan.grid_x && plan.cluster <= MOST_CLUSTER_BLOCKS && plan.block_y == 1),
            "the plan does not fit a cluster");
    return plan;
}

// A thread's packs lie LANES packs apart, so that a warp's accesses are contiguous; 0 stands for blockDim.x. Narrow
// packs need a constant, or their many addresses would take the registers and most of the time.
template <typename T, int N, int APART>
struct Spaced {
    using Scalar = T;
    static constexpr int WIDTH = N, LANES = APART;
};

constexpr int FEW_LANES = 8;  // for a short row of narrow packs. launch_plans.pyx agrees.

// Calls `body(Spaced<...>{})` as the plan says.
template <typename Body>
void with_planned_pack(const RowPlan& plan, Element element, Body body) {
    with_float(element, [&](auto one) {
        using T = decltype(one);
        constexpr int WORD = 4 / sizeof(T);
        if (plan.width == WIDEST<T>) return body(Spaced<T, WIDEST<T>, 0>{});
        const bool words = plan.width > 1, few = plan.block_x == FEW_LANES;
        if (plan.block_x == 1 && !words) return body(Spaced<T, 1, 1>{});
        require(few || plan.block_x % WARP == 0, "the plan does not fit narrow packs");
        if (few) words ? body(Spaced<T, WORD, FEW_LANES>{}) : body(Spaced<T, 1, FEW_LANES>{});
        else words ? body(Spaced<T, WORD, WARP>{}) : body(Spaced<T, 1, WARP>{});
    });
}

// `statistics` has an entry for every slice of every row. Merging leaves a row's result in the first of its entries.
template <typename Run, typename Merge>
void run_passes(const RowPlan& plan, Run run, Merge merge) {
    if (plan.grid_x == 1) return run(Pass::whole);
    if (plan.cluster > 1) return run(Pass::cluster);
    run(Pass::gather);
    merge();
    run(Pass::finish);
}

// Far enough ahead of a block to be past those that run beside it, and near enough to stay in L2.
constexpr int64_t LOOK_AHEAD_BYTES = 2 << 20;

constexpr int MERGE_THREADS = 128;

inline Launch merge_shape(const RowPlan& plan, cudaStream_t stream) {
    return {grid_for(plan.rows, 1, MERGE_THREADS), unsigned(plan.grid_x > WARP ? MERGE_THREADS : WARP), stream};
}

// The threads that merge the statistics of a row's slices: a whole block, in a launch of its own, ...
struct MergingBlock {
    __device__ static unsigned member() { return threadIdx.x; }
    __device__ static unsigned size() { return blockDim.x; }
    template <int COUNT, typename Combine>
    __device__ __forceinline__ static void combine(float (&values)[COUNT], Combine combine) {
        reduce<MERGE_THREADS>(values, combine);
    }
};

// ... or in a cluster every few lanes for themselves, which takes no barrier.
struct MergingLanes {
    __device__ static unsigned member() { return threadIdx.x % MOST_CLUSTER_BLOCKS; }
    __device__ static constexpr unsigned size() { return MOST_CLUSTER_BLOCKS; }
    template <int COUNT, typename Combine>
    __device__ __forceinline__ static void combine(float (&values)[COUNT], Combine combine) {
        UNROLLED(i, COUNT) values[i] = over_lanes(values[i], MOST_CLUSTER_BLOCKS, combine);
    }
};

template <typename P, int HELD>
struct RowPortion {
    using T = typename P::Scalar;
    static constexpr int N = P::WIDTH, PACKS = HELD / N;
    using Raw = Pack<T, N>[PACKS];
    // Narrow packs go in groups, so that a branch or a wait for a parameter is shared by this many elements.
    static constexpr int GROUP = N > 2 ? N : 8, GROUP_PACKS = GROUP / N;

    unsigned slices, slice, row_block;
    int64_t first_col, row;
    int slice_cols, packs_in_row, packs;

    __device__ explicit RowPortion(const RowPlan& plan) : slices(plan.grid_x) {
        row_block = slices == 1 ? blockIdx.x : blockIdx.x / slices, slice = blockIdx.x - row_block * slices;
        const int64_t start = slice * plan.slice_cols();
        slice_cols = lesser(plan.cols - start, plan.slice_cols());
        first_col = start + first_pack(plan) * N;
        packs_in_row =
            min(int(unsigned(max(slice_cols / N - first_pack(plan), 0) + apart() - 1) / apart()), int(plan.batch));
    }

    __device__ static int apart() { return P::LANES ? P::LANES : blockDim.x; }
    __device__ static int first_pack(const RowPlan& plan) {
        return P::LANES == WARP ? threadIdx.x / WARP * WARP * int(plan.batch) + threadIdx.x % WARP : threadIdx.x;
    }

    // Returns the offset of its first element. Past the last row it holds nothing, but still takes part in reductions.
    __device__ int64_t move_to(const RowPlan& plan, int64_t block) {
        const int64_t wanted = block * blockDim.y + threadIdx.y;
        packs = wanted < plan.rows ? packs_in_row : 0, row = lesser(wanted, plan.rows - 1);
        return row * plan.cols + first_col;
    }

    // Calls `body(first element)` for each group that holds anything.
    template <typename Body>
    __device__ __forceinline__ void for_groups(Body body) const {
        UNROLLED(group, HELD / GROUP) if (group * GROUP_PACKS < packs) body(group * GROUP);
    }

    template <typename Body>
    __device__ __forceinline__ void for_elements(Body body) const {
        for_groups([&](int i) { UNROLLED(j, GROUP) if (j < N || (i + j) / N < packs) body(i + j); });
    }

    template <typename U>
    __device__ __forceinline__ static Pack<U, N>* pack_at(const U* first, int p) {
        return reinterpret_cast<Pack<U, N>*>(const_cast<U*>(first)) + int64_t(apart()) * p;
    }

    // Loading and widening are apart so that all of a thread's loads are in flight before it waits for one.
    __device__ __forceinline__ void fetch(const T* first, Raw& raw) const {
        UNROLLED(p, PACKS) raw[p] = load_if(p < packs, pack_at(first, p));
    }

    // The group from element `i` on, of an array with an entry for each column.
    template <typename U>
    __device__ __forceinline__ Pack<float, GROUP> group_of(const U* columns, int i) const {
        Pack<U, N> raw[GROUP_PACKS];
        UNROLLED(p, GROUP_PACKS) raw[p] = load_if(i / N + p < packs_in_row, pack_at(columns + first_col, i / N + p));
        Pack<float, GROUP> values;
        UNROLLED(j, GROUP) values.at[j] = widen(raw[j / N].at[j % N]);
        return values;
    }

    // Asks the cache for a block's rows, `ahead` bytes further on, which keeps memory busy while this block reduces.
    // Narrow packs are bound by their instructions, and gain nothing.
    __device__ __forceinline__ void prefetch(const RowPlan& plan, const T* array, int64_t block, int64_t ahead) const {
        constexpr int SIZE = sizeof(T), SPACING = 64;
        if (N <= 2) return;
        const int64_t start = (block * blockDim.y * plan.cols + slice * plan.slice_cols()) * SIZE + ahead;
        const int bytes = clamp(plan.rows * plan.cols * SIZE - start, 0, blockDim.y * slice_cols * SIZE);
        const int threads = blockDim.x * blockDim.y;
#pragma unroll 1
        for (int at = (threadIdx.y * blockDim.x + threadIdx.x) * SPACING; at < bytes; at += threads * SPACING)
            prefetch_to_l2(reinterpret_cast<const char*>(array) + start + at);
    }

    __device__ __forceinline__ static void unpack(const Raw& raw, float (&values)[HELD]) {
        UNROLLED(i, HELD) values[i] = widen(raw[i / N].at[i % N]);
    }

    // Stores `value(j)` for the element `i + j` of a group, where that exists.
    template <typename Value>
    __device__ __forceinline__ void put(T* first, int i, Value value) const {
        UNROLLED(p, GROUP_PACKS) {
            Pack<T, N> pack;
            UNROLLED(j, N) pack.at[j] = narrow<T>(value(p * N + j));
            if (p == 0 || i / N + p < packs) store(pack_at(first, i / N + p), pack);
        }
    }

    // Only rows that fill whole warps are long enough.
    __device__ static bool in_cluster(Pass pass) { return P::LANES % WARP == 0 && pass == Pass::cluster; }

    // Gives every block of the cluster this slice's statistic, and returns those of all slices. Two places alternate,
    // so that no block overwrites what a slower one has yet to read.
    template <typename Statistic>
    __device__ __forceinline__ const Statistic* exchange(Statistic value, unsigned round = 0) const {
        static_assert(2 * MOST_CLUSTER_BLOCKS * sizeof(Statistic) <= EXCHANGE_BYTES);
        Statistic* all = reinterpret_cast<Statistic*>(shared_memory()) + round % 2 * MOST_CLUSTER_BLOCKS;
        if (round == 0) meet_cluster<false>();  // they must all have started
        if (threadIdx.x < slices) *in_block(all + slice, threadIdx.x) = value;
        meet_cluster<true>();
        return all;
    }

    __device__ int64_t first_statistic() const { return row * slices; }

    template <typename Statistic>
    __device__ void report(Statistic* statistics, Statistic value) const {
        if (threadIdx.x == 0 && packs) statistics[first_statistic() + slice] = value;
    }
};

}  // namespace hotrow
