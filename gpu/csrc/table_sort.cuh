#pragma once

#include "launch.cuh"

namespace hotrow {

// Without `scratch`, both only return the bytes that they need there.

// A stable sort by the keys' low `bits`, for uint32_t and uint64_t.
template <typename Key>
size_t sort_pairs(cudaStream_t stream, void* scratch, size_t scratch_bytes, const Key* keys, Key* sorted_keys,
                  const int32_t* values, int32_t* sorted_values, int count, int bits);

size_t running_sums(cudaStream_t stream, void* scratch, size_t scratch_bytes, const int32_t* terms, int32_t* sums,
                    int count);

}  // namespace hotrow
