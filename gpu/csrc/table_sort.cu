// CUB's radix sort and scan, in a file of their own because they take long to compile.
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "table_sort.cuh"

namespace hotrow {

template <typename Key>
size_t sort_pairs(cudaStream_t stream, void* scratch, size_t scratch_bytes, const Key* keys, Key* sorted_keys,
                  const int32_t* values, int32_t* sorted_values, int count, int bits) {
    check(cub::DeviceRadixSort::SortPairs(scratch, scratch_bytes, keys, sorted_keys, values, sorted_values, count, 0,
                                          bits, stream));
    return scratch_bytes;
}
template size_t sort_pairs(cudaStream_t, void*, size_t, const uint32_t*, uint32_t*, const int32_t*, int32_t*, int, int);
template size_t sort_pairs(cudaStream_t, void*, size_t, const uint64_t*, uint64_t*, const int32_t*, int32_t*, int, int);

size_t running_sums(cudaStream_t stream, void* scratch, size_t scratch_bytes, const int32_t* terms, int32_t* sums,
                    int count) {
    check(cub::DeviceScan::InclusiveSum(scratch, scratch_bytes, terms, sums, count, stream));
    return scratch_bytes;
}

}  // namespace hotrow
