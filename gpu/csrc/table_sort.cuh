#pragma once

#include "launch.cuh"

namespace hotrow {

// A stable sort by the keys' low `bits`. Without `scratch` it only returns the bytes that it needs there.
size_t sort_pairs(cudaStream_t stream, void* scratch, size_t scratch_bytes, const uint64_t* keys, uint64_t* sorted_keys,
                  const int32_t* values, int32_t* sorted_values, int count, int bits);

}  // namespace hotrow
