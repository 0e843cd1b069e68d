// The three floating types, and packs of them that move in one instruction. Arithmetic is always on float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "launch.cuh"

namespace hotrow {

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(__half x) { return __half2float(x); }
__device__ inline float widen(__nv_bfloat16 x) { return __bfloat162float(x); }

template <typename T>
__device__ T narrow(float x) {
    if constexpr (std::is_same_v<T, __half>) return __float2half_rn(x);
    else if constexpr (std::is_same_v<T, __nv_bfloat16>) return __float2bfloat16_rn(x);
    else return x;
}

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};

// The elements in 16 bytes, the most that a thread moves at once.
template <typename T>
constexpr int WIDEST = 16 / sizeof(T);

// Calls `body(T{})` with the type of `element`.
template <typename Body>
void with_float(Element element, Body body) {
    if (element == Element::float32) body(float{});
    else if (element == Element::bfloat16) body(__nv_bfloat16{});
    else if (element == Element::float16) body(__half{});
    else throw std::runtime_error("the dtype must be float32, bfloat16 or float16");
}

}  // namespace hotrow
