// Reading and writing a table's rows in any format. A thread moves a *quad*: four neighbouring columns.
//
// Rows are aligned to four bytes only, so a quad moves in one instruction where its address allows, and else by words.
#pragma once

#include "floats.cuh"
#include "hotrow/shared/rules.h"
#include "tables.cuh"

namespace hotrow {

constexpr int QUAD = 4;
using Quad = Pack<float, QUAD>;

__host__ __device__ inline int quads_in(int64_t dim) { return int((dim + QUAD - 1) / QUAD); }

#define FOR_QUAD(i) UNROLLED(i, QUAD)

template <int N>
__device__ bool is_whole(const void* at, int count) {
    return count >= N && uintptr_t(at) % (4 * N) == 0;
}

// Words past `count` read as zero. WHOLE: the caller knows that the words are all there, or none, and aligned.
template <int N, bool WHOLE>
__device__ Pack<uint32_t, N> load_words(const void* from, int count) {
    Pack<uint32_t, N> words;
    if constexpr (WHOLE) words = load_if(count > 0, static_cast<const Pack<uint32_t, N>*>(from));
    else UNROLLED(i, N) words.at[i] = i < count ? static_cast<const uint32_t*>(from)[i] : 0;
    return words;
}

template <int N>
__device__ void store_words(void* to, Pack<uint32_t, N> words, int count) {
    if (is_whole<N>(to, count)) {
        *static_cast<Pack<uint32_t, N>*>(to) = words;
        return;
    }
    UNROLLED(i, N) if (i < count) static_cast<uint32_t*>(to)[i] = words.at[i];
}

// A quad, or two, as stored. Loading and decoding are apart so that several loads can be in flight.
template <int FORMAT, int WIDTH = QUAD>
struct Stored {
    static constexpr int BITS = FORMAT == ROW_FLOAT32 ? 32 : FORMAT == ROW_INT8 ? 8 : FORMAT == ROW_INT4 ? 4 : 16;
    static constexpr int PER_WORD = 32 / BITS, WORDS = (WIDTH + PER_WORD - 1) / PER_WORD;
    Pack<uint32_t, WORDS> words;

    __device__ static int words_from(int column, int dim) { return (dim - column + PER_WORD - 1) / PER_WORD; }

    // Whether it can be loaded at once, from any row whose address has no low bits but those of `bits`.
    __device__ static bool is_whole_in(uintptr_t bits, int column, int dim) {
        return is_whole<WORDS>(reinterpret_cast<const void*>(bits), words_from(column, dim));
    }

    // A branch between two loads would make the second wait for the first, so callers with several decide WHOLE once.
    template <bool WHOLE>
    __device__ static Stored load(const void* row, int column, int dim, bool present) {
        const uint32_t* first = static_cast<const uint32_t*>(row) + column / PER_WORD;
        return {load_words<WORDS, WHOLE>(first, present ? words_from(column, dim) : 0)};
    }

    __device__ static Stored load(const void* row, int column, int dim) {
        return is_whole_in(uintptr_t(row), column, dim) ? load<true>(row, column, dim, true)
                                                        : load<false>(row, column, dim, true);
    }

    // Codes come out as they are, without their scale and bias.
    __device__ Pack<float, WIDTH> decode(int column) const {
        Pack<float, WIDTH> values;
        UNROLLED(i, WIDTH) {
            const uint32_t bits = words.at[i / PER_WORD] >> (i + (FORMAT == ROW_INT4 ? column : 0)) % PER_WORD * BITS;
            if constexpr (FORMAT == ROW_FLOAT32) values.at[i] = real_of(bits);
            else if constexpr (FORMAT == ROW_BFLOAT16) values.at[i] = real_of(bits << 16);
            else if constexpr (FORMAT == ROW_FLOAT16) values.at[i] = widen(__ushort_as_half(uint16_t(bits)));
            else values.at[i] = float(bits & ((1u << BITS) - 1));
        }
        return values;
    }
};

// Calls `body` with the format as a compile-time constant.
template <typename Body>
__device__ auto with_format(int format, Body body) {
    if (format == ROW_FLOAT32) return body(std::integral_constant<int, ROW_FLOAT32>{});
    if (format == ROW_BFLOAT16) return body(std::integral_constant<int, ROW_BFLOAT16>{});
    if (format == ROW_FLOAT16) return body(std::integral_constant<int, ROW_FLOAT16>{});
    if (format == ROW_INT8) return body(std::integral_constant<int, ROW_INT8>{});
    return body(std::integral_constant<int, ROW_INT4>{});
}

__device__ inline Quad load_floats(const float* row, int column, int dim) {
    return Stored<ROW_FLOAT32>::load(row, column, dim).decode(column);
}

__device__ inline void store_floats(float* row, int column, int dim, Quad quad) {
    Pack<uint32_t, QUAD> words;
    FOR_QUAD(i) words.at[i] = bits_of(quad.at[i]);
    store_words(row + column, words, dim - column);
}

__device__ inline Quad load_weights(const void* row, int format, int column, int dim) {
    return with_format(format, [&](auto as) {
        return Stored<decltype(as)::value>::load(row, column, dim).decode(column);
    });
}

// For the three floating formats. The padding after an odd number of 16-bit weights is zero.
__device__ inline void store_weights(void* row, int format, int column, int dim, Quad quad) {
    if (format == ROW_FLOAT32) return store_floats(static_cast<float*>(row), column, dim, quad);
    Pack<uint32_t, 2> words{};
    FOR_QUAD(i) {
        const uint32_t bits = format == ROW_FLOAT16 ? __half_as_ushort(narrow<__half>(quad.at[i]))
                                                    : __bfloat16_as_ushort(narrow<__nv_bfloat16>(quad.at[i]));
        if (column + i < dim) words.at[i / 2] |= bits << i % 2 * 16;
    }
    store_words(static_cast<uint32_t*>(row) + column / 2, words, (dim - column + 1) / 2);
}

// A row of `Rows.addressing`.
struct Addressing {
    int64_t weight_base, weight_stride, state_base, state_stride;

    __device__ uint32_t* weights(int64_t place) const {
        return reinterpret_cast<uint32_t*>(weight_base + place * weight_stride);
    }
    __device__ float* state(int64_t place) const { return reinterpret_cast<float*>(state_base + place * state_stride); }
};

__device__ inline void copy_words(Team team, void* to, const void* from, int64_t bytes) {
    for (int64_t i = team.lane(); i < bytes / 4; i += team.size)
        static_cast<uint32_t*>(to)[i] = static_cast<const uint32_t*>(from)[i];
}

__device__ inline void zero_words(Team team, void* to, int64_t bytes) {
    for (int64_t i = team.lane(); i < bytes / 4; i += team.size) static_cast<uint32_t*>(to)[i] = 0;
}

// Spreads the codes evenly from the row's least value to its greatest.
template <typename Value>
__device__ void quantize_row(Team team, const TableSpec& spec, Value value, uint32_t* codes, float* state) {
    const int dim = int(spec.dim), bits = spec.format == ROW_INT8 ? 8 : 4, per_word = 32 / bits;
    const float top = float((1 << bits) - 1);
    float low = INFINITY, high = -INFINITY;
    for (int column = team.lane(); column < dim; column += team.size)
        low = fminf(low, value(column)), high = fmaxf(high, value(column));
    low = team.reduce(low, [](float a, float b) { return fminf(a, b); });
    high = team.reduce(high, [](float a, float b) { return fmaxf(a, b); });
    const float scale = float((double(high) - low) / top);
    if (team.lane() == 0) state[0] = scale, state[1] = low;
    for (int word = team.lane(); word * per_word < dim; word += team.size) {
        uint32_t packed = 0;
        for (int i = 0; i < per_word && word * per_word + i < dim && scale > 0; ++i)
            packed |= uint32_t(rintf(fminf((value(word * per_word + i) - low) / scale, top))) << i * bits;
        codes[word] = packed;
    }
}

// Stores `values`, or if they are null the first values of the row `id`. An optimizer's state is left as it is.
__device__ inline void encode_row(Team team, const TableSpec& spec, int64_t id, const float* values, uint32_t* weights,
                                  float* state) {
    const uint64_t key = row_key(spec.key, id);
    const float range = float(spec.init_range);
    const auto value = [&](int column) { return values ? values[column] : initial_value(key, column, range); };
    if (spec.format >= ROW_INT8) return quantize_row(team, spec, value, weights, state);
    for (int column = QUAD * team.lane(); column < spec.dim; column += QUAD * team.size) {
        Quad quad;
        FOR_QUAD(i) quad.at[i] = column + i < spec.dim ? value(column + i) : 0;
        if (spec.format != ROW_FLOAT32) FOR_QUAD(i) quad.at[i] = saturated(quad.at[i], int(spec.format));
        store_weights(weights, int(spec.format), column, int(spec.dim), quad);
    }
}

}  // namespace hotrow
