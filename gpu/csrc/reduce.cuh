// Reductions along the x axis of a block, in an order that depends only on its shape.
#pragma once

#include "floats.cuh"

namespace hotrow {

struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const { return a + b; }
};
struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each group of `lanes` neighbours, a power of two. Every lane of the warp must call this.
template <typename T, typename Combine>
__device__ __forceinline__ T over_lanes(T value, int lanes, Combine combine) {
    for (int flip = 1; flip < lanes; flip *= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, flip));
    return value;
}

// Gives every thread the results over those threads along x that lie a multiple of `stride` away. The stride is a
// power of two; so is blockDim.x, or else it is whole warps. Every thread of the block must call this.
template <int MOST_THREADS, int MOST_STRIDE = 1, int COUNT, typename Combine>
__device__ __forceinline__ void reduce(float (&values)[COUNT], Combine combine, int stride = 1) {
    const int group = blockDim.x;
#pragma unroll 1
    for (int distance = stride; distance < group && distance < WARP; distance *= 2)
        UNROLLED(i, COUNT) values[i] = combine(values[i], __shfl_xor_sync(ALL_LANES, values[i], distance));
    if (group <= WARP) return;
    __shared__ float of_warps[MOST_THREADS / WARP][COUNT][MOST_STRIDE];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x, column = thread & (stride - 1);
    if (thread % WARP < stride) UNROLLED(i, COUNT) of_warps[thread / WARP][i][column] = values[i];
    __syncthreads();
    const int warps = group / WARP, first = threadIdx.y * warps;
    UNROLLED(i, COUNT) values[i] = of_warps[first][i][column];
#pragma unroll 1
    for (int warp = first + 1; warp < first + warps; ++warp)
        UNROLLED(i, COUNT) values[i] = combine(values[i], of_warps[warp][i][column]);
    __syncthreads();
}

// One value, over the block's x axis.
template <typename Combine>
__device__ __forceinline__ float reduce_along_x(float value, Combine combine) {
    float values[1] = {value};
    reduce<1024>(values, combine);
    return values[0];
}

// A reduction that is cut into slices takes one launch to gather each slice's statistics, and one to finish; or only
// one, if the slices' blocks are a cluster.
enum class Pass { whole, gather, finish, cluster };

}  // namespace hotrow
