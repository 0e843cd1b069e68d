#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub {

struct DeviceScan {
    static cudaError_t InclusiveSum(void* scratch, size_t& bytes, const int* terms, int* sums, int count,
                                    cudaStream_t) {
        if (!scratch) return bytes = 1, cudaSuccess;
        return std::partial_sum(terms, terms + count, sums), cudaSuccess;
    }
};

}  // namespace cub
