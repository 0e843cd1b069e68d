// Offsets as kernels read them. They are checked while the kernel runs, so it must stay in bounds whatever they hold.
#pragma once

#include "launch.cuh"

namespace hotrow {

struct Sequences {
    Indices offsets;
    int64_t total;  // rows

    __host__ __device__ int64_t count() const { return offsets.size - 1; }
    __device__ int64_t start(int64_t sequence) const { return clamp(offsets[sequence], 0, total); }

    // The last sequence in [low, high) that starts at or before `row`.
    __device__ int64_t find(int64_t row, int64_t low, int64_t high) const {
#pragma unroll 1
        while (high - low > 1) {
            const int64_t middle = (low + high) >> 1;
            if (start(middle) <= row) low = middle;
            else high = middle;
        }
        return low;
    }

    // The same over all sequences, by a whole warp, whose lanes probe 32 at once. A row takes `scale` positions.
    __device__ int64_t find_together(int64_t position, int64_t scale) const {
        return last_where(count(), [&](int64_t sequence) { return start(sequence) * scale <= position; });
    }

    template <typename Holds>
    __device__ __forceinline__ static int64_t last_where(int64_t count, Holds holds) {
        int64_t low = 0;
#pragma unroll 1
        for (int shift = (63 - __clzll(count | 1)) / 5 * 5; shift >= 0; shift -= 5) {
            const int64_t probe = low + (int64_t(threadIdx.x % WARP) << shift);
            low += int64_t(31 - __clz(__ballot_sync(ALL_LANES, probe < count && holds(probe)) | 1)) << shift;
        }
        return low;
    }
};

// A position among the rows of all sequences, each row taking `scale` positions.
struct Point {
    int64_t position, sequence, within;  // `within`: how far from the sequence's first position
    bool exists;
};

// The launch of a kernel that calls `for_points`. A warp takes several rounds after its search, if enough warps remain.
struct Spans {
    int rounds;
    unsigned grid;

    Spans(int64_t positions, int count, int threads) {
        const int64_t blocks = ceil_div(positions, count * threads);
        rounds = int(clamp(blocks / grid_for(INT32_MAX, 1, threads, 2), 1, 8));
        grid = checked_grid(ceil_div(blocks, rounds));
    }
};

// Calls `body(Point (&)[COUNT])` until the grid has seen every position, however long or short the sequences are.
// A warp holds the ends of 32 sequences, one to a lane, and a lane finds its own among them by shuffles.
template <int COUNT, typename Body>
__device__ __forceinline__ void for_points(const Sequences& sequences, int64_t scale, int rounds, Body body) {
    const int lane = threadIdx.x % WARP, span = rounds * COUNT * WARP;
    const int64_t origin = thread_in_grid() / WARP * span;
    const int size = int(clamp(sequences.total * scale - origin, 0, span));
    if (!size) return;
    int64_t first = sequences.find_together(origin, scale);
#pragma unroll 1
    for (int done = 0; done < size && first < sequences.count(); first += WARP) {
        const int64_t own = lesser(first + lane, sequences.count() - 1), begin = sequences.start(own) * scale - origin;
        const int end = int(clamp(sequences.start(own + 1) * scale - origin, 0, size));
        const int limit = __shfl_sync(ALL_LANES, end, WARP - 1), first_end = __shfl_sync(ALL_LANES, end, 0);
        const int64_t first_begin = __shfl_sync(ALL_LANES, begin, 0);
#pragma unroll 1
        for (; done < limit; done += COUNT * WARP) {
            Point points[COUNT];
            UNROLLED(i, COUNT) {
                const int at = done + i * WARP + lane;
                int passed = 0, last_end = 0;
                if (done + (i + 1) * WARP > first_end) {
#pragma unroll
                    for (int step = WARP / 2; step; step /= 2) {
                        const int its_end = __shfl_sync(ALL_LANES, end, passed + step - 1);
                        if (its_end <= at) passed += step, last_end = its_end;
                    }
                }
                const int64_t sequence = lesser(first + passed, sequences.count() - 1);
                points[i] = {origin + at, sequence, passed ? at - last_end : at - first_begin, at < limit};
            }
            body(points);
        }
        done = limit;
    }
}

}  // namespace hotrow
