// The three floating types, the functions of them that several kernels need, and packs that move in one instruction.
// Arithmetic is always on float.
#pragma once

#include "instructions.cuh"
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

// What a softmax subtracts. While everything seen is -inf that is 0, so that each term is 0 rather than NaN.
__device__ inline float softmax_shift(float largest) { return largest == -INFINITY ? 0.0f : largest; }

// A fifth of the instructions of expf, which would hold 16-bit rows below the memory's speed. The error is |x| / 2^24
// or so.
__device__ inline float exponential(float x) { return power_of_two(x * 1.44269504f); }

__device__ inline float sigmoid(float x) { return reciprocal(1 + exponential(-x)); }
__device__ inline float silu_slope(float x, float gate) { return fmaf(x * gate, 1 - gate, gate); }  // gate = sigmoid(x)

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    using Scalar = T;
    static constexpr int WIDTH = N;
    T at[N];
};

// The elements in 16 bytes, the most that a thread moves at once.
template <typename T>
constexpr int WIDEST = 16 / sizeof(T);

// What moves in one instruction. Left to itself, the compiler may move a structure of 16-bit members one by one.
template <typename P>
using BitsOf = std::conditional_t<sizeof(P) == 16, uint4, std::conditional_t<sizeof(P) == 4, uint32_t, P>>;

// Zeros, unless it is `present`.
template <typename P>
__device__ __forceinline__ P load_if(bool present, const P* from) {
    const BitsOf<P> bits = present ? *reinterpret_cast<const BitsOf<P>*>(from) : BitsOf<P>{};
    P pack;
    memcpy(&pack, &bits, sizeof pack);
    return pack;
}

template <typename P>
__device__ __forceinline__ P load(const P* from) {
    return load_if(true, from);
}

template <typename P>
__device__ __forceinline__ void store(P* to, const P& pack) {
    BitsOf<P> bits;
    memcpy(&bits, &pack, sizeof bits);
    *reinterpret_cast<BitsOf<P>*>(to) = bits;
}

template <typename... Pointers>
uint64_t address_bits(Pointers... pointers) {
    return (reinterpret_cast<uintptr_t>(pointers) | ...);
}

inline int size_of(Element element) { return element == Element::float32 ? 4 : 2; }

// Calls `body(T{})` with the type of `element`.
template <typename Body>
void with_float(Element element, Body body) {
    if (element == Element::float32) body(float{});
    else if (element == Element::bfloat16) body(__nv_bfloat16{});
    else if (element == Element::float16) body(__half{});
    else throw std::runtime_error("the dtype must be float32, bfloat16 or float16");
}

// Calls `body(Pack<T, N>{})`, with 16 bytes if `wide`, and otherwise with one element.
template <typename Body>
void with_pack(Element element, bool wide, Body body) {
    with_float(element, [&](auto one) {
        using T = decltype(one);
        if (wide) body(Pack<T, WIDEST<T>>{});
        else body(Pack<T, 1>{});
    });
}

}  // namespace hotrow
