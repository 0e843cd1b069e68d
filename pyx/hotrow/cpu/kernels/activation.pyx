"""Bias and activation on a finished block of a product, and their gradients."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t
from libc.string cimport memset

from hotrow.cpu.kernels.gemm_types cimport block_of
from hotrow.cpu.kernels.simd cimport (
    LANES, vadd, vec, vfma, vless, vload, vload_part, vload_up_to, vmax, vmin, vmul, vselect, vsplat, vstore,
    vstore_part, vstore_up_to, vsub, vzero,
)
from hotrow.cpu.kernels.vmath cimport vnormal_cdf, vnormal_pdf, vsigmoid, vsilu, vsilu_slope
from hotrow.cpu.runtime.dtypes cimport BFLOAT16, FLOAT32
from hotrow.cpu.runtime.views cimport Matrix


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
        vstore_up_to(before, row * out.row_stride + col, x, count, out.dtype)
    vstore_up_to(out.data, row * out.row_stride + col, _activate(x, activation), count, out.dtype)


cdef inline void _finish_rows(const float* sums, int64_t stride, const float* bias, int activation, Matrix out,
                              char* before) noexcept nogil:
    cdef int64_t row, vector, rest = out.cols % LANES
    for row in range(out.rows):
        for vector in range(out.cols // LANES):
            _finish_vector(sums + row * stride, bias, activation, out, before, row, vector * LANES, LANES)
        if rest:
            _finish_vector(sums + row * stride, bias, activation, out, before, row, out.cols - rest, rest)


cdef void _finish(const float* sums, int64_t stride, const float* bias, int activation, Matrix out,
                  char* before) noexcept nogil:
    if activation == IDENTITY and bias == NULL and before == NULL:
        _finish_rows(sums, stride, NULL, IDENTITY, out, NULL)
    else:
        _finish_rows(sums, stride, bias, activation, out, before)


cdef inline bint _can_join(const Matrix* block) noexcept nogil:
    """Whether its rows would leave most lanes empty, and may be taken LANES at a time, as one."""
    return 0 < 2 * block.cols <= LANES and block.rows >= LANES and block.row_stride == block.cols


cdef inline Matrix _joined(const Matrix* block) noexcept nogil:
    cdef int64_t cols = block.cols * LANES
    return Matrix(block.data, block.dtype, block.itemsize, block.rows // LANES, cols, cols, 1)


cdef inline Matrix _left_over(const Matrix* block) noexcept nogil:
    """The rows after the joined ones, as one."""
    cdef int64_t rest = block.rows % LANES
    return block_of(block, block.rows - rest, 1, 0, rest * block.cols)


cdef void finish(const float* sums, int64_t stride, const float* bias, int activation, const Matrix* out,
                 char* before) noexcept nogil:
    if not _can_join(out) or stride != out.cols:
        _finish(sums, stride, bias, activation, out[0], before)
        return
    cdef float repeated[LANES * LANES]
    cdef int64_t at, done = out.rows // LANES * LANES * out.cols
    if bias != NULL:
        for at in range(out.cols * LANES):
            repeated[at] = bias[at] if at < out.cols else repeated[at - out.cols]
        bias = repeated
    _finish(sums, stride * LANES, bias, activation, _joined(out), before)
    _finish(sums + done, 0, bias, activation, _left_over(out), before + done * out.itemsize if before else NULL)


cdef inline void _backward_vector(Matrix grad, Matrix saved, int activation, Matrix out, float* totals, int64_t row,
                                  int64_t col, int count, int dtype) noexcept nogil:
    cdef vec values = vload_up_to(grad.data, row * grad.row_stride + col, count, dtype)
    if activation != IDENTITY:
        values = _chain(values, vload_up_to(saved.data, row * saved.row_stride + col, count, dtype), activation)
        vstore_up_to(out.data, row * out.row_stride + col, values, count, dtype)
    vstore(totals + col, vadd(vload(totals + col), values))


cdef inline void _backward(Matrix grad, Matrix saved, int activation, Matrix out, float* totals,
                           int dtype) noexcept nogil:
    cdef int64_t row, vector, rest = grad.cols % LANES
    for row in range(grad.rows):
        for vector in range(grad.cols // LANES):
            _backward_vector(grad, saved, activation, out, totals, row, vector * LANES, LANES, dtype)
        if rest:
            _backward_vector(grad, saved, activation, out, totals, row, grad.cols - rest, rest, dtype)


cdef void _add_backward(Matrix grad, Matrix saved, int activation, Matrix out, float* totals) noexcept nogil:
    if grad.dtype == FLOAT32 and activation == RELU:
        _backward(grad, saved, RELU, out, totals, FLOAT32)
    elif grad.dtype == FLOAT32 and activation == IDENTITY:
        _backward(grad, saved, IDENTITY, out, totals, FLOAT32)
    elif grad.dtype == BFLOAT16 and activation == RELU:
        _backward(grad, saved, RELU, out, totals, BFLOAT16)
    else:
        _backward(grad, saved, activation, out, totals, grad.dtype)


cdef void backward(const Matrix* grad, const Matrix* saved, int activation, const Matrix* out,
                   float* totals) noexcept nogil:
    memset(totals, 0, (grad.cols + LANES - 1) // LANES * LANES * sizeof(float))
    if not (_can_join(grad) and _can_join(saved) and _can_join(out)):
        _add_backward(grad[0], saved[0], activation, out[0], totals)
        return
    cdef float repeated[LANES * LANES]
    cdef int64_t row, col
    memset(repeated, 0, grad.cols * LANES * sizeof(float))
    _add_backward(_joined(grad), _joined(saved), activation, _joined(out), repeated)
    _add_backward(_left_over(grad), _left_over(saved), activation, _left_over(out), repeated)
    for row in range(LANES):
        for col in range(grad.cols):
            totals[col] += repeated[row * grad.cols + col]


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
