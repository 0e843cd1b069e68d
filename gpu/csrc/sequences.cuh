// Offsets as kernels read them. They are checked while the kernel runs, so it must stay in bounds whatever they hold.
#pragma once

#include "launch.cuh"

namespace hotrow {

struct Sequences {
    Indices offsets;
    int64_t total;  // rows

    __host__ __device__ int64_t count() const { return offsets.size - 1; }
    __device__ int64_t start(int64_t sequence) const { return clamp(offsets[sequence], 0, total); }

    // The last sequence in [low, high) that starts at or before `position`, where each row takes `scale` positions.
    __device__ int64_t find(int64_t position, int64_t scale, int64_t low, int64_t high) const {
#pragma unroll 1
        while (high - low > 1) {
            const int64_t middle = (low + high) >> 1;
            if (start(middle) * scale <= position) low = middle;
            else high = middle;
        }
        return low;
    }
};

// The sequence of each of a thread's rising positions: a search for the first, and a gallop to each later one.
struct Cursor {
    int64_t sequence = -1, begin = 0, end = 0;

    __device__ __forceinline__ void move_to(const Sequences& sequences, int64_t position, int64_t scale) {
        if (position < end) return;
        const int64_t count = sequences.count();
        int64_t low = lesser(sequence + 1, count - 1), step = sequence < 0 ? count : 1;
#pragma unroll 1
        for (; low + step < count && sequences.start(low + step) * scale <= position; step *= 2) low += step;
        sequence = sequences.find(position, scale, low, lesser(low + step, count));
        begin = sequences.start(sequence) * scale, end = sequences.start(sequence + 1) * scale;
    }
};

}  // namespace hotrow
