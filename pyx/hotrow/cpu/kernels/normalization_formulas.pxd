"""The arithmetic of the row reductions, on one vector. Only kernel modules may cimport this.

With d the row's terms, h = grad * weight, and means taken along the row:

    LayerNorm  n = (d - mean d) * s, s = 1 / sqrt(var d + eps)     dx = s * (h - mean h - n * mean(h * n))
    RMSNorm    n = d * s,            s = 1 / sqrt(mean d^2 + eps)  dx = s * (h - n * mean(h * n))
    softmax    y = d / sum d                                       dx = y * (grad - sum(grad * y))
"""

from libc.stdint cimport int64_t

from hotrow.cpu.kernels.normalization_types cimport (
    GRAD_DOT, GRAD_SUM, LAYER_NORM, LAYER_NORM_GRAD, SOFTMAX, SOFTMAX_GRAD, SQUARES, SUM, SUMS, Operands,
)
from hotrow.cpu.kernels.simd cimport vadd, vdiv, vec, vfma, vload_up_to, vmax, vmul, vsplat, vsqrt, vsub, vzero
from hotrow.cpu.kernels.vmath cimport vexp
from hotrow.cpu.runtime.dtypes cimport FLOAT32


cdef struct Factors:
    vec mean
    vec scale
    vec grad_mean
    vec grad_slope  # the multiple of n that leaves h


cdef inline bint is_gradient(int kind) noexcept nogil:
    return kind >= LAYER_NORM_GRAD


cdef inline bint is_softmax(int kind) noexcept nogil:
    return kind == SOFTMAX or kind == SOFTMAX_GRAD


cdef inline bint centers(int kind) noexcept nogil:
    return kind == LAYER_NORM or kind == LAYER_NORM_GRAD


cdef inline bint needs(int kind, int which) noexcept nogil:
    if which == SUM:
        return centers(kind) or kind == SOFTMAX
    if which == SQUARES:
        return not is_softmax(kind)
    return kind == LAYER_NORM_GRAD if which == GRAD_SUM else is_gradient(kind)


cdef inline vec term(int kind, vec x, vec shift) noexcept nogil:
    if kind == SOFTMAX:
        return vexp(vsub(x, shift))
    return vsub(x, shift) if centers(kind) else x


cdef inline void clear(vec* sums) noexcept nogil:
    cdef int which
    for which in range(SUMS):
        sums[which] = vzero()


cdef inline void accumulate(vec* sums, vec d, vec h) noexcept nogil:
    # The compiler drops the sums that nobody reads.
    sums[SUM] = vadd(sums[SUM], d)
    sums[SQUARES] = vfma(d, d, sums[SQUARES])
    sums[GRAD_SUM] = vadd(sums[GRAD_SUM], h)
    sums[GRAD_DOT] = vfma(h, d, sums[GRAD_DOT])


cdef inline Factors factors_of(int kind, const Operands* op, const vec* sums) noexcept nogil:
    cdef Factors f
    f.mean = f.scale = f.grad_mean = f.grad_slope = vzero()
    if kind == SOFTMAX:
        f.scale = vdiv(vsplat(1), sums[SUM])
        return f
    if kind == SOFTMAX_GRAD:
        f.grad_mean = sums[GRAD_DOT]
        return f
    cdef vec inverse_cols = vsplat(<float>1 / op.cols)
    cdef vec variance = vmul(sums[SQUARES], inverse_cols), dot = sums[GRAD_DOT]
    if centers(kind):
        f.mean = vdiv(sums[SUM], vsplat(op.cols))  # exact for a constant row, unlike a product with `inverse_cols`
        variance = vmax(vzero(), vsub(variance, vmul(f.mean, f.mean)))
        f.grad_mean = vmul(sums[GRAD_SUM], inverse_cols)
        dot = vsub(dot, vmul(f.mean, sums[GRAD_SUM]))
    f.scale = vdiv(vsplat(1), vsqrt(vadd(variance, vsplat(op.eps))))
    f.grad_slope = vmul(vmul(dot, f.scale), inverse_cols)
    return f


cdef inline vec normalized(int kind, vec d, const Factors* f) noexcept nogil:
    return vmul(vsub(d, f.mean) if centers(kind) else d, f.scale)


cdef inline vec result(int kind, vec d, vec h, vec weight, vec bias, const Factors* f) noexcept nogil:
    if kind == SOFTMAX_GRAD:
        return vmul(vsub(h, f.grad_mean), d)
    cdef vec n = normalized(kind, d, f)
    if kind == SOFTMAX:
        return n
    if not is_gradient(kind):
        return vfma(n, weight, bias) if centers(kind) else vmul(n, weight)
    return vmul(vsub(vsub(h, f.grad_mean) if centers(kind) else h, vmul(n, f.grad_slope)), f.scale)


cdef inline vec parameter(int kind, int dtype, const Operands* op, bint bias, int64_t col, int count) noexcept nogil:
    """A vector of the weight or of the `bias`."""
    cdef const void* values = op.bias if bias else op.weight
    if is_softmax(kind) or values == NULL:
        return vsplat(0 if bias else 1)
    if dtype != FLOAT32 and op.narrow_parameters:
        return vload_up_to(values, col, count, dtype)
    return vload_up_to(values, col, count, FLOAT32)
