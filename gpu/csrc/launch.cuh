// Launching a kernel, and the few constants and integer functions that every kernel uses.
#pragma once

#include <cuda_runtime.h>

#include <utility>

#include "export.cuh"

namespace hotrow {

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int MOST_SHARED_BYTES = 99 * 1024;  // of a block on sm_86, sm_89 and sm_120, the GPUs with the least
constexpr int MOST_CLUSTER_BLOCKS = 8;        // that every GPU with clusters allows

__host__ __device__ constexpr int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }
__host__ __device__ constexpr int64_t lesser(int64_t x, int64_t y) { return x < y ? x : y; }
__host__ __device__ constexpr int64_t greater(int64_t x, int64_t y) { return x > y ? x : y; }
__host__ __device__ constexpr int64_t clamp(int64_t x, int64_t low, int64_t high) {
    return lesser(greater(x, low), high);
}

// Of numbers that are not negative. A 64-bit division is a subroutine.
__device__ inline int64_t quotient(int64_t x, int y) { return x >> 32 ? x / y : uint32_t(x) / uint32_t(y); }

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

inline void check(cudaError_t error) {
    if (error == cudaSuccess) return;
    cudaGetLastError();  // or the next call would report it again
    throw std::runtime_error(cudaGetErrorString(error));
}

// Of the current device.
inline int device_attribute(cudaDeviceAttr attribute) {
    int device, value;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&value, attribute, device));
    return value;
}

// Blocks for a grid-stride loop: enough for `items`, but no more than `waves` times what the device holds at once.
inline unsigned grid_for(int64_t items, int items_per_block, int threads = 256, int waves = 8) {
    const int64_t resident = int64_t(device_attribute(cudaDevAttrMultiProcessorCount)) *
                             (device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / threads);
    return unsigned(lesser(ceil_div(items, items_per_block), resident * waves));
}

inline unsigned checked_grid(int64_t blocks) {
    require(blocks <= INT32_MAX, "the array needs more blocks than a grid has");
    return unsigned(blocks);
}

struct Launch {
    dim3 grid, block;
    cudaStream_t stream;
    int shared_bytes = 0;  // beside the kernel's own __shared__ arrays
    unsigned cluster = 1;  // blocks that run together and reach each other's shared memory, from sm_90 on

    // It points to `attribute`.
    cudaLaunchConfig_t configuration(cudaLaunchAttribute& attribute) const {
        attribute.id = cudaLaunchAttributeClusterDimension, attribute.val.clusterDim = {cluster, 1, 1};
        cudaLaunchConfig_t config = {};
        config.gridDim = grid, config.blockDim = block, config.stream = stream, config.dynamicSmemBytes = shared_bytes;
        config.attrs = &attribute, config.numAttrs = cluster > 1;
        return config;
    }
};

// An empty grid launches nothing.
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), const Launch& shape, Arguments&&... arguments) {
    if (!shape.grid.x || !shape.grid.y || !shape.grid.z) return;
    cudaLaunchAttribute attribute = {};
    const cudaLaunchConfig_t config = shape.configuration(attribute);
    if (shape.shared_bytes > 48 * 1024)
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes));
    check(cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...));
}

// How many of a launch's clusters run at once. Each must fit one group of multiprocessors, and those differ in size.
template <typename... Parameters>
int resident_clusters(void (*kernel)(Parameters...), const Launch& shape) {
    cudaLaunchAttribute attribute = {};
    const cudaLaunchConfig_t config = shape.configuration(attribute);
    int count;
    check(cudaOccupancyMaxActiveClusters(&count, kernel, &config));
    return count;
}

// For grid-stride loops: `for (int64_t i = thread_in_grid(); i < n; i += threads_in_grid())`.
__device__ inline int64_t thread_in_grid() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline int64_t threads_in_grid() { return int64_t(gridDim.x) * blockDim.x; }

}  // namespace hotrow
