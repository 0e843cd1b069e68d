// One launch over many tables or features, each a *job*.
//
// What a kernel needs to know of each job travels in its parameters, so nothing is uploaded first and nothing on the
// device can go stale. A block works on one job, and so never diverges over dims or dtypes.
#pragma once

#include <vector>

#include "launch.cuh"

namespace hotrow {

constexpr int TABLE_THREADS = 256;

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

}  // namespace hotrow
