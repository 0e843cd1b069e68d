from libc.stdint cimport int64_t

from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    IDENTITY
    RELU
    GELU
    SILU
    SIGMOID

# Every matrix here has unit column stride.
cdef struct ActivationKernels:
    # out = activation(sums + bias), with the value before the activation kept in `before`, laid out like `out`.
    # `bias` and `before` may be NULL, and `sums` may be `out`.
    void (*finish)(const float* sums, int64_t stride, const float* bias, int activation, const Matrix* out,
                   char* before) noexcept nogil
    # out = grad * slope, and its column sums in `totals`, which has room for whole vectors. `saved` is the activation's
    # input for GELU and SILU, and its output for the others. IDENTITY only sums.
    void (*backward)(const Matrix* grad, const Matrix* saved, int activation, const Matrix* out,
                     float* totals) noexcept nogil
    # total += addend
    void (*add)(float* total, const float* addend, int64_t count) noexcept nogil


cdef inline int activation_code(object name) except -1:
    return IDENTITY if name is None else (None, "relu", "gelu", "silu", "sigmoid").index(name)
