"""The mask of shared/dropout.h, over vectors."""

from libc.stdint cimport int64_t, uint32_t, uint64_t

from hotrow.cpu.kernels.simd cimport vec
from hotrow.cpu.kernels.simd_rows cimport uvec


# After simd_rows.h, which makes its types vectors.
cdef extern from "hotrow/shared/dropout.h" nogil:
    enum:
        MASK_COLUMNS

    ctypedef struct DropoutSpec:
        uint32_t kept
        float scale

    DropoutSpec plan_dropout(double p)
    uint64_t mask_row_key(uint64_t seed, int64_t row)
    vec dropout_factor(DropoutSpec spec, uint64_t row, uvec column)
