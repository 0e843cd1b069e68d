// CUB's radix sort, alone in its file because it takes long to compile.
#include <cub/device/device_radix_sort.cuh>

#include "table_sort.cuh"

size_t hotrow::sort_pairs(cudaStream_t stream, void* scratch, size_t scratch_bytes, const uint64_t* keys,
                          uint64_t* sorted_keys, const int32_t* values, int32_t* sorted_values, int count, int bits) {
    check(cub::DeviceRadixSort::SortPairs(scratch, scratch_bytes, keys, sorted_keys, values, sorted_values, count, 0,
                                          bits, stream));
    return scratch_bytes;
}
