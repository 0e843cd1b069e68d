#pragma once

#include <numeric>

#include "one_thread.cuh"

namespace cub {

struct DeviceScan {
    static cudaError_t InclusiveSum(void* scratch, size_t& bytes, const int* terms, int* sums, int count,
                                    cudaStream_t) {
        if (!scratch) return bytes = 1, cudaSuccess;
        return launch_one_thread([&] { std::partial_sum(terms, terms + count, sums); });
    }
};

}  // namespace cub
