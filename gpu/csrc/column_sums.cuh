#pragma once

#include "launch.cuh"

namespace hotrow {

// Adds up the rows that a kernel's blocks left in `of_blocks`: [blocks, cols] for `first`, then for `second` if given.
void add_column_sums(cudaStream_t stream, const float* of_blocks, int64_t blocks, int64_t cols, float* first,
                     float* second = nullptr);

}  // namespace hotrow
