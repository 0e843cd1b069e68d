// A query as the host describes it to the kernels of the embedding tables, and its ids in sorted order.
#pragma once

#include <vector>

#include "hotrow/shared/specs.h"
#include "jobs.cuh"

namespace hotrow {

constexpr int LONG_BAG = 256;  // a bag with more ids is summed in pieces of so many. Results depend on this

// The rows of a contiguous ndarray.
template <typename T>
struct HostRows {
    T* data;
    int64_t size;

    HostRows(HostBytes bytes) : data(static_cast<T*>(bytes.data)), size(bytes.size / int64_t(sizeof(T))) {}
    T* begin() const { return data; }
    T* end() const { return data + size; }
    T& operator[](int64_t i) const { return require(0 <= i && i < size, "a description is too short"), data[i]; }
};

// A row of `Query.features`, then the positions of its ids.
struct Feature {
    int64_t table, pooling, first_bag, bags, begin, end;

    __host__ __device__ int64_t ids() const { return end - begin; }
    __host__ __device__ int64_t output_rows() const { return pooling == POOL_NONE ? ids() : bags; }
};

struct Bag {
    int64_t begin, end;
};

__device__ inline Bag bag_of(const Feature& feature, const int64_t* offsets, int64_t row) {
    if (feature.pooling == POOL_NONE) return {feature.begin + row, feature.begin + row + 1};
    return {offsets[feature.first_bag + row], offsets[feature.first_bag + row + 1]};
}

// Where a feature's output rows, or their gradients, are.
struct Window {
    float* data;
    int64_t stride;
};

// Each feature's window: those `listed`, or else its part of the array that holds them all.
inline std::vector<Window> windows_of(HostRows<const TableSpec> specs, HostRows<const Feature> features,
                                      HostRows<const Window> listed, Strided joined) {
    if (listed.size) return {listed.begin(), listed.end()};
    std::vector<Window> windows;
    windows.reserve(features.size);
    Window next{static_cast<float*>(joined.data), joined.strides[0]};
    for (const Feature& feature : features) {
        windows.push_back(next);
        next.data += feature.pooling == POOL_NONE ? feature.ids() * next.stride : specs[feature.table].dim;
    }
    return windows;
}

// Where the gradient of one id is. It is multiplied by `inverse_count` for a mean, and then by `weight`.
struct alignas(16) Term {
    const float* gradient;
    float inverse_count, weight;
};

// A query's ids sorted by table and id, the -1s last in their table. An *entry* is a place in that order.
struct Sorted {
    int32_t* positions;      // by entry
    int32_t* rows_so_far;    // by entry: how many distinct rows begin at or before it
    int32_t *starts, *ends;  // by distinct row: its entries

    // From the four rows of an int32 array.
    explicit Sorted(Array order)
        : positions(order.as<int32_t>()), rows_so_far(positions + entries(order)),
          starts(rows_so_far + entries(order)), ends(starts + entries(order)) {}

    static int64_t entries(Array order) { return order.size / 4; }
    __device__ int rows_before(int entry) const { return entry ? rows_so_far[entry - 1] : 0; }
};

// A table's entries. Features come in order of table.
struct Entries {
    int table, begin, count;
};

inline std::vector<Entries> entries_by_table(HostRows<const Feature> features) {
    std::vector<Entries> tables;
    tables.reserve(features.size);
    int total = 0;
    for (const Feature& feature : features) {
        if (tables.empty() || tables.back().table != feature.table) tables.push_back({int(feature.table), total, 0});
        tables.back().count += int(feature.ids()), total += int(feature.ids());
    }
    return tables;
}

// The parts of an update that table_update.cu takes from table_gradients.cu and table_groups.cu.

void locate_gradients(cudaStream_t stream, HostBytes specs, HostBytes features, HostBytes listed, Strided joined,
                      const int64_t* offsets, const int64_t* ids, const float* weights, bool long_bags, Term* terms);
int64_t sorting_bytes(cudaStream_t stream, HostBytes specs, HostBytes features, const void* on_device);
void sort_ids(cudaStream_t stream, HostBytes specs, HostBytes features, const int64_t* ids, int64_t* row_ids,
              Array order, Array scratch);

}  // namespace hotrow
