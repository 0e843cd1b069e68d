// The PTX that CUDA C++ has no name for. The tests' emulation brings its own versions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#ifndef __CUDACC__
#include <emulated_instructions.h>
#else
namespace hotrow {

// The `shared_bytes` of the launch.
__device__ __forceinline__ char* shared_memory() {
    extern __shared__ __align__(16) char memory[];
    return memory;
}

// Both are good to about one unit in the last place, and flush subnormal numbers to zero.
__device__ __forceinline__ float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
__device__ __forceinline__ float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Off by less than 2^-16.
__device__ __forceinline__ float rough_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// From global to shared memory, in the background. What is not `present` is not read, and becomes zeros.
template <int BYTES>
__device__ __forceinline__ void start_copy(void* to, const void* from, bool present) {
    const uint32_t address = __cvta_generic_to_shared(to), size = present ? BYTES : 0;
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size));
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(size), "n"(BYTES));
}

__device__ __forceinline__ void end_copy_group() { asm volatile("cp.async.commit_group;"); }

// For all of this thread's groups but the latest few.
template <int LATEST = 0>
__device__ __forceinline__ void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

// Waits for every thread of the cluster. If ORDERED, each then sees what the others stored before they came.
template <bool ORDERED>
__device__ __forceinline__ void meet_cluster() {
#if __CUDA_ARCH__ >= 900
    if constexpr (ORDERED) asm volatile("barrier.cluster.arrive.release;" ::: "memory");
    else asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
#endif
}

// The same place in the shared memory of another block of the cluster, which must have started and not yet ended.
template <typename T>
__device__ __forceinline__ T* in_block(T* place, unsigned block) {
#if __CUDA_ARCH__ >= 900
    asm("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(block));
#endif
    return place;
}

// Four matrices of 8 x 8 16-bit elements. Lane i gives row i % 8 of matrix i / 8, and gets elements 2 (i % 4) and the
// next of each matrix's row i / 4, or with TRANSPOSED of its column.
template <bool TRANSPOSED>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], const void* row) {
    const uint32_t address = __cvta_generic_to_shared(row);
#define LOAD(order)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                    \
                 : "r"(address))
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
}

// sums [16 x 8] += left [16 x 32 bytes] right [32 bytes x 8], over a warp. Of a float, only the top 19 bits count.
template <typename T>
__device__ __forceinline__ void multiply_matrices(float* sums, const uint32_t* left, const uint32_t* right) {
#define MULTIPLY(depth, type)                                                       \
    asm("mma.sync.aligned.m16n8" depth ".row.col.f32." type "." type ".f32 "        \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
    if constexpr (std::is_same_v<T, float>) MULTIPLY("k8", "tf32");
    else if constexpr (std::is_same_v<T, __half>) MULTIPLY("k16", "f16");
    else MULTIPLY("k16", "bf16");
#undef MULTIPLY
}

// Two floats, rounded to a 16-bit type, with the first in the low half.
template <typename T>
__device__ __forceinline__ uint32_t narrow_pair(float first, float second) {
    uint32_t pair;
    if constexpr (std::is_same_v<T, __half>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

}  // namespace hotrow
#endif
