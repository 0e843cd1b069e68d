"""The gradient of a linear layer's activation and bias, in one pass over the output gradient."""

from libc.stdint cimport int64_t

from hotrow.cpu.dense.operands cimport check_operand, check_same_dtype, refuse_shapes
from hotrow.cpu.kernels.activation cimport IDENTITY, ActivationKernels, activation_code
from hotrow.cpu.kernels.gemm_types cimport block_of, float_matrix
from hotrow.cpu.runtime.arrays cimport empty, rows, view_and_matrix
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport clamp, portion_start, round_up
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.views cimport MAX_DIMS, Matrix, View


cdef enum:
    ELEMENTS_PER_THREAD = 30_000
    ROWS_PER_RUN = 32
    ELEMENTS_PER_RUN = 2048
    MOST_RUNS = 256

cdef struct Job:
    Matrix grad
    Matrix saved
    Matrix out
    int activation
    int64_t runs  # of rows, each with its own column sums; the number depends only on the shape
    float* totals
    int64_t totals_stride

cdef const ActivationKernels* kernels = <const ActivationKernels*>load_kernels("activation")


cdef void _run_backward(void* context, int64_t run, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef int64_t row = portion_start(job.grad.rows, job.runs, run)
    cdef int64_t count = portion_start(job.grad.rows, job.runs, run + 1) - row
    cdef Matrix grad = block_of(&job.grad, row, count, 0, job.grad.cols)
    cdef Matrix saved = block_of(&job.saved, row, count, 0, job.grad.cols)
    cdef Matrix out = block_of(&job.out, row, count, 0, job.grad.cols)
    kernels.backward(&grad, &saved, job.activation, &out, job.totals + run * job.totals_stride)


cdef tuple _backward(grad, saved, int activation):
    cdef Job job
    cdef View whole
    grad = view_and_matrix(grad, &whole, &job.grad)
    check_operand(&whole, 1, MAX_DIMS)
    if job.grad.col_stride != 1:
        grad = rows(grad, &job.grad)
    cdef int64_t cols = job.grad.cols, run
    job.saved = job.out = job.grad
    job.activation = activation
    chained = None
    if activation != IDENTITY:
        saved = rows(saved, &job.saved)
        check_same_dtype(job.saved.dtype, job.grad.dtype)
        if job.saved.rows != job.grad.rows or job.saved.cols != cols:
            refuse_shapes(grad, saved)
        chained = empty(grad, whole.ndim, whole.shape, whole.dtype, &job.out.data)
        job.out.row_stride = cols
    cdef Matrix total = float_matrix(NULL, 1, cols, cols)
    column_sums = empty(grad, 1, &cols, FLOAT32, &total.data)
    job.runs = clamp(min(job.grad.rows // ROWS_PER_RUN, whole.size // ELEMENTS_PER_RUN), 1, MOST_RUNS)
    job.totals_stride = round_up(cols, 16)
    cdef Block totals = new_block(4 * job.runs * job.totals_stride)
    job.totals = <float*>totals.data
    cdef int team = team_size(whole.size, ELEMENTS_PER_THREAD)
    with nogil:
        for_each_static(_run_backward, &job, job.runs, team)
        for run in range(1, job.runs):
            kernels.add(job.totals, job.totals + run * job.totals_stride, cols)
        kernels.finish(job.totals, 0, NULL, IDENTITY, &total, NULL)
    return chained, column_sums


def activation_backward(grad, saved, activation):
    return _backward(grad, saved, activation_code(activation))


def sum_rows(x):
    return _backward(x, None, IDENTITY)[1]
