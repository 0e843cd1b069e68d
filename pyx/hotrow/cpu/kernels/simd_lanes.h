/* Primitives that move values between lanes, for reductions that share a vector. */
#ifndef HOTROW_SIMD_LANES_H
#define HOTROW_SIMD_LANES_H

#include "hotrow/cpu/kernels/simd.h"

PRIMITIVE ivec iload(const int32_t *p) { return (ivec)vload((const float *)p); }
PRIMITIVE ivec iless(ivec a, int32_t b) { return a < b; }

/* Lane i of the result is lane from[i] of `a`. */
PRIMITIVE vec vpermute(vec a, ivec from) { return __builtin_shuffle(a, from); }

/* Lane `lane` of a vector in memory, in every lane. */
PRIMITIVE vec vspread(const vec *a, int64_t lane) { return vsplat(((const float *)a)[lane]); }

PRIMITIVE vec vjoin(vec a, vec b, int largest) { return largest ? vmax(a, b) : a + b; }

/* Gives each lane the sum, or the largest, of its aligned group of `group` lanes, a power of two below LANES. */
PRIMITIVE vec vfold_groups(vec a, int group, int largest) {
#pragma GCC unroll 3
    for (int distance = LANES / 4; distance; distance /= 2)
        if (distance < group) a = vjoin(a, vswap(a, distance), largest);
    return a;
}

/* Lane i of the result is the sum, or the largest, of the lanes of rows[i]. Each round halves the number of vectors,
   so that LANES reductions cost about as much as four separate ones. */
PRIMITIVE vec vfold_rows(const vec *rows, int largest) {
    vec halves[LANES / 2];
#pragma GCC unroll 4
    for (int distance = LANES / 2; distance; distance /= 2, rows = halves) {
        const ivec own = ilanes() + (((ilanes() & distance) != 0) & LANES);
#pragma GCC unroll 8
        for (int i = 0; i < distance; i++) {
            vec a = rows[i], b = rows[i + distance];
            halves[i] = vjoin(__builtin_shuffle(a, b, own), __builtin_shuffle(a, b, own ^ distance), largest);
        }
    }
    return halves[0];
}

#endif
