"""Bias and activation on a finished block of a product, and their gradients."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t
from libc.string cimport memset

from hotrow.cpu.kernels.simd cimport (
    LANES, vadd, vec, vfma, vless, vload, vload_part, vload_up_to, vmax, vmin, vmul, vselect, vsplat,
    vstore, vstore_as, vstore_part, vstore_part_as, vsub, vzero,
)
from hotrow.cpu.kernels.vmath cimport vnormal_cdf, vnormal_pdf, vsigmoid, vsilu, vsilu_slope
from hotrow.cpu.runtime.arrays cimport Matrix
from hotrow.cpu.runtime.dtypes cimport FLOAT32


cdef inline void _store(void* base, int64_t index, vec values, int count, int dtype) noexcept nogil:
    if count == LANES:
        vstore_as(base, index, values, dtype)
    else:
        vstore_part_as(base, index, values, count, dtype)


cdef inline vec _vanishing(vec x, vec values) noexcept nogil:
    """Makes a multiple of sigmoid(x) 0 where that stops falling because `vexp` saturates."""
    return vselect(vless(x, vsplat(-87)), vmul(values, vzero()), values)


cdef inline vec _activate(vec x, int activation) noexcept nogil:
    if activation == RELU:
        return vmax(vzero(), x)
    if activation == GELU:
        return vmul(x, vnormal_cdf(x, vnormal_pdf(x)))
    if activation == SILU:
        return _vanishing(x, vsilu(x))
    return _vanishing(x, vsigmoid(x)) if activation == SIGMOID else x


cdef inline vec _chain(vec grad, vec saved, int activation) noexcept nogil:
    cdef vec pdf
    if activation == RELU:
        return vselect(vless(vzero(), vmin(saved, vsplat(1))), grad, vzero())  # as in torch, NaN lets it pass
    if activation == GELU:
        pdf = vnormal_pdf(saved)
        return vmul(grad, vfma(saved, pdf, vnormal_cdf(saved, pdf)))
    if activation == SILU:
        return vmul(grad, vsilu_slope(saved, _vanishing(saved, vsigmoid(saved))))
    return vmul(grad, vmul(saved, vsub(vsplat(1), saved)))


cdef inline void _finish_vector(const float* sums, const float* bias, int activation, Matrix out, char* before,
                                int64_t row, int64_t col, int count) noexcept nogil:
    cdef vec x = vload_up_to(sums, col, count, FLOAT32)
    if bias != NULL:
        x = vadd(x, vload_up_to(bias, col, count, FLOAT32))
    if before != NULL:
        _store(before, row * out.row_stride + col, x, count, out.dtype)
    _store(out.data, row * out.row_stride + col, _activate(x, activation), count, out.dtype)


cdef void finish(const float* sums, int64_t stride, const float* bias, int activation, const Matrix* out,
                 char* before) noexcept nogil:
    cdef Matrix target = out[0]
    cdef int64_t row, vector, rest = target.cols % LANES
    for row in range(target.rows):
        for vector in range(target.cols // LANES):
            _finish_vector(sums + row * stride, bias, activation, target, before, row, vector * LANES, LANES)
        if rest:
            _finish_vector(sums + row * stride, bias, activation, target, before, row, target.cols - rest, rest)


cdef inline void _backward_vector(Matrix grad, Matrix saved, int activation, Matrix out, float* totals, int64_t row,
                                  int64_t col, int count, int dtype) noexcept nogil:
    cdef vec values = vload_up_to(grad.data, row * grad.row_stride + col, count, dtype)
    if activation != IDENTITY:
        values = _chain(values, vload_up_to(saved.data, row * saved.row_stride + col, count, dtype), activation)
        _store(out.data, row * out.row_stride + col, values, count, dtype)
    vstore(totals + col, vadd(vload(totals + col), values))


cdef inline void _backward(Matrix grad, Matrix saved, int activation, Matrix out, float* totals,
                           int dtype) noexcept nogil:
    cdef int64_t row, vector, rest = grad.cols % LANES
    for row in range(grad.rows):
        for vector in range(grad.cols // LANES):
            _backward_vector(grad, saved, activation, out, totals, row, vector * LANES, LANES, dtype)
        if rest:
            _backward_vector(grad, saved, activation, out, totals, row, grad.cols - rest, rest, dtype)


cdef void backward(const Matrix* grad, const Matrix* saved, int activation, const Matrix* out,
                   float* totals) noexcept nogil:
    memset(totals, 0, (grad.cols + LANES - 1) // LANES * LANES * sizeof(float))
    if grad.dtype == FLOAT32 and activation == RELU:
        _backward(grad[0], saved[0], RELU, out[0], totals, FLOAT32)
    elif grad.dtype == FLOAT32 and activation == IDENTITY:
        _backward(grad[0], saved[0], IDENTITY, out[0], totals, FLOAT32)
    else:
        _backward(grad[0], saved[0], activation, out[0], totals, grad.dtype)


cdef void add(float* total, const float* addend, int64_t count) noexcept nogil:
    cdef int64_t vector, col = count - count % LANES
    cdef int rest = count % LANES
    for vector in range(count // LANES):
        vstore(total + vector * LANES, vadd(vload(total + vector * LANES), vload(addend + vector * LANES)))
    vstore_part(total + col, vadd(vload_part(total + col, rest), vload_part(addend + col, rest)), rest)


cdef ActivationKernels kernels
kernels.finish = finish
kernels.backward = backward
kernels.add = add

table = PyCapsule_New(&kernels, NULL, NULL)
