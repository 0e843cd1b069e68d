// Sums of floats from many threads, in fixed point. Integer atomics round nothing, so their order does not matter.
#pragma once

#include "launch.cuh"
#include "reduce.cuh"

namespace hotrow {

struct ExactSums {
    // Bin i counts in units of 2^(8 i - 150). A term then has 31 bits, which leaves room for 2^32 of them.
    static constexpr int BINS = 32, BIN_EXPONENTS = 8, WORDS = BINS + 1;
    enum { PLUS_INFINITY = 1, MINUS_INFINITY = 2 };  // what a sum's last word has met. A NaN counts as both

    unsigned long long* words;  // [copies, count, WORDS], at first zeros
    int64_t count;
    unsigned copies;  // which blocks take in turn, so that few sums do not make all of them queue

    __device__ void add(int64_t index, float term) const {
        unsigned long long* sum = words + (blockIdx.x % copies * count + index) * WORDS;
        const unsigned bits = __float_as_uint(term), exponent = bits >> 23 & 255, fraction = bits & 0x7fffff;
        if (exponent == 255) {
            atomicOr(sum + BINS, 1ull * (term < 0 ? 0 : PLUS_INFINITY) | (term > 0 ? 0 : MINUS_INFINITY));
            return;
        }
        const unsigned place = max(exponent, 1u);
        const long long digits = (fraction | (exponent ? 0x800000 : 0)) << place % BIN_EXPONENTS;
        atomicAdd(sum + place / BIN_EXPONENTS, static_cast<unsigned long long>(bits >> 31 ? -digits : digits));
    }

    // By a whole warp, with a lane for each bin.
    __device__ float total(int64_t index) const {
        static_assert(BINS == WARP);
        const int bin = threadIdx.x % WARP;
        unsigned long long units = 0, met = 0;
        for (unsigned copy = 0; copy < copies; ++copy) {
            const unsigned long long* sum = words + (copy * count + index) * WORDS;
            units += sum[bin], met |= sum[BINS];
        }
        double value = ldexp(double(static_cast<long long>(units)), bin * BIN_EXPONENTS - 150);
        value = over_lanes(value, WARP, Sum{});
        return !met ? float(value) : met == PLUS_INFINITY ? INFINITY : met == MINUS_INFINITY ? -INFINITY : NAN;
    }
};

}  // namespace hotrow
