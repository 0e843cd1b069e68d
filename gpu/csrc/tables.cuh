// What the kernels of the embedding tables share: a query as the host describes it, and one launch over many tables.
//
// What a kernel needs to know of each feature or table travels in its parameters, so nothing is uploaded first and
// nothing on the device can go stale. A block works on one of them, and so never diverges over dims or dtypes.
#pragma once

#include <vector>

#include "hotrow/shared/specs.h"
#include "launch.cuh"

namespace hotrow {

constexpr int TABLE_THREADS = 256;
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
    explicit Sorted(Array array)
        : positions(array.as<int32_t>()), rows_so_far(positions + array.size / 4),
          starts(array.as<int32_t>() + array.size / 2), ends(starts + array.size / 4) {}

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

// Neighbouring lanes, a power of two of them, that work on one row.
struct Team {
    int size;

    __host__ __device__ static Team for_items(int64_t items) {
        int size = 1;
        while (size < items && size < WARP) size *= 2;
        return {size};
    }
    __device__ int lane() const { return threadIdx.x & (size - 1); }
    __device__ unsigned mask() const { return ALL_LANES >> (WARP - size) << (threadIdx.x % WARP & -size); }

    // Every lane gets the same bits.
    template <typename T, typename Combine>
    __device__ T reduce(T value, Combine combine) const {
        for (int flip = size / 2; flip; flip /= 2) value = combine(value, __shfl_xor_sync(mask(), value, flip));
        return value;
    }
    template <typename T>
    __device__ T sum(T value) const { return reduce(value, [](T a, T b) { return a + b; }); }
    __device__ float from_leader(float value) const { return size > 1 ? __shfl_sync(mask(), value, 0, size) : value; }
};

// A thread's job, and its number among the threads that work on it.
struct Worker {
    int job;
    int64_t thread, threads;

    __device__ int64_t team(Team team) const { return thread >> (__ffs(team.size) - 1); }
    __device__ int64_t teams(Team team) const { return threads >> (__ffs(team.size) - 1); }
};

// As many jobs as fit in a kernel's parameters, each with its own run of blocks.
template <typename Job>
struct Jobs {
    static constexpr int MOST = int(lesser(64, 3900 / (sizeof(Job) + sizeof(int))));
    Job at[MOST];
    unsigned block_ends[MOST];
    int count;

    __device__ Worker worker() const {
        int low = 0, high = count - 1;
        while (low < high) {
            const int middle = (low + high) / 2;
            if (block_ends[middle] > blockIdx.x) high = middle;
            else low = middle + 1;
        }
        const unsigned first = low ? block_ends[low - 1] : 0;
        return {low, int64_t(blockIdx.x - first) * TABLE_THREADS + threadIdx.x,
                int64_t(block_ends[low] - first) * TABLE_THREADS};
    }
};

// For one job. It is kept, because a call makes many lists of jobs.
inline int64_t most_blocks_here() {
    thread_local int known = -1;
    thread_local int64_t most;
    int device;
    check(cudaGetDevice(&device));
    if (device != known) most = grid_for(INT32_MAX, 1, TABLE_THREADS, 4), known = device;
    return most;
}

template <typename Job>
class JobList {
    std::vector<std::pair<Job, unsigned>> jobs;

public:
    const int64_t most_blocks = most_blocks_here();

    // The kernel loops, in case it gets fewer threads than it could use.
    void add(const Job& job, int64_t threads) {
        if (threads <= 0) return;
        jobs.reserve(Jobs<Job>::MOST);
        jobs.emplace_back(job, unsigned(lesser(ceil_div(threads, TABLE_THREADS), most_blocks)));
    }

    template <typename... Parameters, typename... Arguments>
    void run(void (*kernel)(Jobs<Job>, Parameters...), cudaStream_t stream, Arguments... arguments) const {
        for (size_t next = 0; next < jobs.size();) {
            Jobs<Job> some{};
            unsigned blocks = 0;
            for (; some.count < some.MOST && next < jobs.size(); ++some.count, ++next)
                some.at[some.count] = jobs[next].first, some.block_ends[some.count] = blocks += jobs[next].second;
            launch(kernel, {blocks, TABLE_THREADS, stream}, some, arguments...);
        }
    }
};

// The parts of an update that table_update.cu takes from table_gradients.cu and table_groups.cu.

void locate_gradients(cudaStream_t stream, HostBytes specs, HostBytes features, HostBytes listed, Strided joined,
                      const int64_t* offsets, const int64_t* ids, const float* weights, bool long_bags, Term* terms);
int64_t sorting_bytes(cudaStream_t stream, HostBytes specs, HostBytes features, const void* on_device);
void sort_ids(cudaStream_t stream, HostBytes specs, HostBytes features, const int64_t* ids, int64_t* row_ids,
              Array order, Array scratch);

}  // namespace hotrow
