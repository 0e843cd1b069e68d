// A stand-in for CUB's sort, with its contract: stable, by the given bits alone, and with scratch that it spoils.
#pragma once

#include <algorithm>
#include <numeric>

#include "one_thread.cuh"

namespace cub {

struct DeviceRadixSort {
    template <typename Key, typename Value>
    static cudaError_t SortPairs(void* scratch, size_t& bytes, const Key* keys, Key* sorted_keys, const Value* values,
                                 Value* sorted_values, int count, int begin_bit, int end_bit, cudaStream_t) {
        const size_t needed = 1 + count * sizeof(int);
        if (!scratch) return bytes = needed, cudaSuccess;
        if (bytes < needed) return cudaErrorLaunchFailure;
        const int unused = 8 * sizeof(Key) - end_bit;
        const auto digits = [&](int i) { return keys[i] << unused >> (unused + begin_bit); };
        return launch_one_thread([&] {
            int* order = static_cast<int*>(scratch);
            std::iota(order, order + count, 0);
            std::stable_sort(order, order + count, [&](int a, int b) { return digits(a) < digits(b); });
            for (int i = 0; i < count; ++i) sorted_keys[i] = keys[order[i]], sorted_values[i] = values[order[i]];
        });
    }
};

}  // namespace cub
