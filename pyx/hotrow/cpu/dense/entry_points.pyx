"""The back end's `linear`, `matmul` and their kin: from arrays to a `Product`."""

from libc.stdint cimport int64_t
from libc.string cimport memcmp

from hotrow.cpu.dense.blocked_product cimport Product, new_product
from hotrow.cpu.dense.operands cimport check_operand, check_same_dtype, refuse_shapes
from hotrow.cpu.dense.packed cimport prepare
from hotrow.cpu.dense.threaded_product cimport run, run_batch
from hotrow.cpu.kernels.activation cimport activation_code
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport Panels, transposed
from hotrow.cpu.runtime.arrays cimport empty, rows, view, view_and_matrix
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport round_up
from hotrow.cpu.runtime.views cimport MAX_DIMS, Matrix, View


cdef const GemmKernels* kernels = <const GemmKernels*>load_kernels("gemm")


cdef object _empty_rows(object x, const View* like, int64_t cols, Matrix* out):
    """An array like x, but for its last axis."""
    cdef int64_t shape[MAX_DIMS]
    out[0] = Matrix(NULL, like.dtype, like.itemsize, 1, cols, cols, 1)
    for axis in range(like.ndim - 1):
        shape[axis] = like.shape[axis]
        out.rows *= shape[axis]
    shape[like.ndim - 1] = cols
    return empty(x, like.ndim, shape, like.dtype, &out.data)


cdef object _set_epilogue(Product* product, object bias, object activation):
    """Returns what must stay alive until the product has run."""
    cdef View whole
    cdef Matrix row
    product.activation = activation_code(activation)
    if bias is None:
        return None
    bias = view_and_matrix(bias, &whole, &row)
    check_operand(&whole, 1, 1)
    if row.cols != product.out.cols:
        raise ValueError(f"bias must have the shape [{product.out.cols}], not [{row.cols}]")
    if row.dtype == FLOAT32 and row.col_stride == 1:
        product.bias = <float*>row.data
        return bias
    cdef int64_t width = round_up(row.cols, kernels.lanes)
    cdef Block converted = new_block(4 * width)
    kernels.pack(&row, Panels(<float*>converted.data, width, 0))
    product.bias = <float*>converted.data
    return converted


cdef object _linear(x, weight, bias, activation, bint keep_input):
    cdef View whole, whole_weight
    cdef Matrix a, b, out, before
    x = view_and_matrix(x, &whole, &a)
    weight = view_and_matrix(weight, &whole_weight, &b)
    check_operand(&whole, 1, MAX_DIMS)
    check_operand(&whole_weight, 2, 2)
    check_same_dtype(a.dtype, b.dtype)
    if a.cols != b.cols:
        refuse_shapes(x, weight)
    result = _empty_rows(x, &whole, b.rows, &out)
    cdef Product product = new_product(a, transposed(b), out)
    bias = _set_epilogue(&product, bias, activation)
    if keep_input:
        result = result, _empty_rows(x, &whole, b.rows, &before)
        product.before_activation = before.data
    run(&product, True)
    return result


def linear(x, weight, bias, activation):
    return _linear(x, weight, bias, activation, False)


def linear_keeping_input(x, weight, bias, activation):
    return _linear(x, weight, bias, activation, True)


def packed_linear(x, packed, int64_t out_features, str dtype, bias, activation):
    cdef View whole
    cdef Matrix a, out
    cdef Product product
    x = view_and_matrix(x, &whole, &a)
    check_operand(&whole, 1, MAX_DIMS)
    if a.col_stride != 1:
        x = rows(x, &a)
    result = _empty_rows(x, &whole, out_features, &out)
    packed = prepare(&product, a, packed, dtype, out)
    bias = _set_epilogue(&product, bias, activation)
    run(&product, False)
    return result


cdef Matrix _last_two_axes(const View* array) noexcept:
    cdef int row = array.ndim - 2, col = array.ndim - 1
    return Matrix(
        array.data, array.dtype, array.itemsize, array.shape[row], array.shape[col],
        array.strides[row] if array.shape[row] > 1 else 1, array.strides[col] if array.shape[col] > 1 else 1,
    )


def matmul(a, b, bint transpose_a, bint transpose_b):
    cdef View left, right, shape
    cdef Matrix out
    a, b = view(a, &left), view(b, &right)
    check_operand(&left, 2, MAX_DIMS)
    check_operand(&right, left.ndim, left.ndim)
    check_same_dtype(left.dtype, right.dtype)
    cdef Matrix x = _last_two_axes(&left), y = _last_two_axes(&right)
    x, y = transposed(x) if transpose_a else x, transposed(y) if transpose_b else y
    if x.cols != y.rows or memcmp(left.shape, right.shape, (left.ndim - 2) * sizeof(int64_t)):
        refuse_shapes(a, b)
    shape = left
    shape.shape[left.ndim - 2] = x.rows
    result = _empty_rows(a, &shape, y.cols, &out)
    out.rows = x.rows
    if y.cols == 1 and x.row_stride == 1 and x.rows > 1:
        # A column is laid out like a row, whose elements can run along the lanes.
        x, y, left, right = transposed(y), transposed(x), right, left
        out.rows, out.cols, out.row_stride = 1, y.cols, y.cols
    cdef Product product = new_product(x, y, out)
    run_batch(&product, &left, &right)
    return result
