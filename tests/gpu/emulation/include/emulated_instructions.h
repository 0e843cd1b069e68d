// gpu/csrc/instructions.cuh, from the layouts in the PTX manual.
#pragma once

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "cuda_runtime.h"

namespace hotrow {

using emulation::end_copy_group;
using emulation::shared_memory;

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float power_of_two(float x) { return flushed(exp2f(x)); }
inline float reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float rough_log2(float x) { return log2f(flushed(x)); }
inline void prefetch_to_l2(const void*) {}

template <int BYTES>
void start_copy(void* to, const void* from, bool present) {
    emulation::start_copy(to, present ? from : nullptr, BYTES);
}

template <int LATEST = 0>
void wait_for_copies() {
    emulation::wait_for_copies(LATEST);
}

template <bool ORDERED>
void meet_cluster() {
    emulation::meet_cluster();
}

template <typename T>
T* in_block(T* place, unsigned block) {
    return static_cast<T*>(emulation::in_block(place, block));
}

template <bool TRANSPOSED>
void load_matrices(uint32_t (&to)[4], const void* row) {
    struct Lane {
        uint32_t* to;
        uint4 row;
    } own{to, *static_cast<const uint4*>(row)};
    emulation::meet_with_operands(&own, [](void** lanes) __attribute__((no_sanitize("alignment"))) {
        uint16_t rows[32][8];
        for (int i = 0; i < 32; ++i) memcpy(rows[i], &static_cast<Lane*>(lanes[i])->row, 16);
        for (int i = 0; i < 32; ++i) {
            const int major = i / 4, minor = i % 4 * 2;
            for (int top = 0; top < 32; top += 8)
                static_cast<Lane*>(lanes[i])->to[top / 8] =
                    TRANSPOSED ? rows[top + minor][major] | rows[top + minor + 1][major] << 16
                               : rows[top + major][minor] | rows[top + major][minor + 1] << 16;
        }
    });
}

// Without `volatile`, a caller that wants a double converts in one step, which only libgcc can do, and slowly.
[[gnu::always_inline]] inline float widened(uint16_t half) {
    volatile float value = __builtin_bit_cast(_Float16, half);
    return value;
}

// Sums are exact, and then rounded towards zero, which is about what tensor cores do.
template <typename T>
struct MatrixProduct {
    static constexpr int PER_WORD = 4 / sizeof(T), DEPTH = 8 * PER_WORD;
    float* sums;
    const uint32_t *left, *right;

    [[gnu::always_inline]] static float element(uint32_t word, int i) {
        if constexpr (std::is_same_v<T, float>) return __builtin_bit_cast(float, word & 0xffffe000);
        else if constexpr (std::is_same_v<T, __half>) return widened(uint16_t(word >> 16 * i));
        else return __builtin_bit_cast(float, word >> 16 * i << 16);
    }

    [[gnu::optimize("O3"), gnu::no_sanitize("alignment")]] static void run(void** lanes) {
        using Row = double __attribute__((vector_size(64)));
        double left[16][DEPTH];
        Row right[DEPTH], sums[16] = {};
        for (int lane = 0; lane < 32; ++lane) {
            const MatrixProduct& its = *static_cast<MatrixProduct*>(lanes[lane]);
            for (int i = 0; i < PER_WORD; ++i) {
                const int depth = lane % 4 * PER_WORD + i;
                for (int r = 0; r < 4; ++r)
                    left[lane / 4 + r % 2 * 8][depth + r / 2 * DEPTH / 2] = element(its.left[r], i);
                for (int r = 0; r < 2; ++r) right[depth + r * DEPTH / 2][lane / 4] = element(its.right[r], i);
            }
        }
        for (int row = 0; row < 16; ++row)
            for (int depth = 0; depth < DEPTH; ++depth) sums[row] += left[row][depth] * right[depth];
        for (int lane = 0; lane < 32; ++lane) {
            for (int r = 0; r < 4; ++r) {
                float& sum = static_cast<MatrixProduct*>(lanes[lane])->sums[r];
                const double exact = sum + sums[lane / 4 + r / 2 * 8][lane % 4 * 2 + r % 2];
                sum = float(__builtin_bit_cast(double, __builtin_bit_cast(uint64_t, exact) >> 29 << 29));
            }
        }
    }
};

template <typename T>
void multiply_matrices(float* sums, const uint32_t* left, const uint32_t* right) {
    MatrixProduct<T> own{sums, left, right};
    emulation::meet_with_operands(&own, own.run);
}

template <typename T>
uint32_t narrow_pair(float first, float second) {
    if constexpr (std::is_same_v<T, __half>)
        return __half_as_ushort(__float2half_rn(first)) | __half_as_ushort(__float2half_rn(second)) << 16;
    else return __float2bfloat16_rn(first).bits | __float2bfloat16_rn(second).bits << 16;
}

}  // namespace hotrow
