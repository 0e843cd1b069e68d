"""DLRM's pairwise dot products, one sample at a time on the GEMM's tiles.

Forward, the lower triangle of X X^T is computed in bands of one tile of columns. Backward, the gradient is spread
into a symmetric matrix S, and dX = S X.
"""

from libc.stdint cimport int64_t

from hotrow.cpu.dense.blocked_product cimport Product, compute, new_product, scratch_bytes
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.operands cimport check_operand, check_same_dtype, refuse_shapes
from hotrow.cpu.dense.tile_runner cimport TileRunner, start_runner
from hotrow.cpu.dense.unblocked_product cimport (
    MOST_UNPLANNED_FLOATS, SMALL_ROOM_BYTES, end_if_contiguous, largest_operand, multiply_unblocked,
)
from hotrow.cpu.kernels.activation cimport ActivationKernels
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport FLOAT_WORDS, block_of, float_matrix, transposed
from hotrow.cpu.kernels.triangle cimport FEW_ROWS, LONGEST_SHORT_ROW, TriangleKernels
from hotrow.cpu.runtime.arrays cimport empty, rows, view
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport round_up
from hotrow.cpu.runtime.threads cimport Task, for_each_static, team_size
from hotrow.cpu.runtime.views cimport Matrix, View


cdef enum:
    MULTIPLICATIONS_PER_THREAD = 200_000
    BRIEF_MULTIPLICATIONS = 2_000_000  # take less time than handing the GIL to another thread and back
    LONGEST_OF_FEW_ROWS = 1024  # the tiles sum longer ones in blocks, which loses less precision
    MOST_FEATURES = 1 << 24  # far past any memory, but the squares' sizes cannot overflow

cdef struct Job:
    Product product  # of the first sample, with its square operand or result still to be placed
    int64_t features
    int64_t stride  # of the squares
    int64_t sample_bytes  # between samples of x
    const char* x_end
    Matrix pairs  # [B, pairs]
    char* scratch
    int64_t square_bytes
    int64_t scratch_each

cdef const GemmKernels* kernels = <const GemmKernels*>load_kernels("gemm")
cdef const ActivationKernels* activations = <const ActivationKernels*>load_kernels("activation")
cdef const TriangleKernels* triangles = <const TriangleKernels*>load_kernels("triangle")


cdef void _forward(void* context, int64_t sample, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef char* scratch = job.scratch + worker * job.scratch_each
    cdef Product product = job.product
    cdef Matrix pairs = block_of(&job.pairs, sample, 1, 0, job.pairs.cols)
    product.a.data += sample * job.sample_bytes
    product.b.data += sample * job.sample_bytes
    product.out.data = scratch
    cdef Range cols = Range(0, 0)
    while cols.stop < job.features - 1:
        cols = Range(cols.stop, min(cols.stop + kernels.tile_cols, job.features - 1))
        compute(&product, Range(cols.start + 1, job.features), cols, Range(0, product.a.cols),
                scratch + job.square_bytes)
    triangles.gather(<float*>scratch, job.stride, job.features, pairs.data, pairs.dtype)


cdef void _forward_small(void* context, int64_t sample, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Matrix* x = &job.product.a
    triangles.multiply(<float*>(x.data + sample * job.sample_bytes), x.row_stride, x.rows, x.cols,
                       <float*>(job.scratch + worker * job.scratch_each),
                       <float*>job.pairs.data + sample * job.pairs.cols)


cdef void _forward_few(void* context, int64_t sample, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Matrix x = job.product.a
    x.data += sample * job.sample_bytes
    triangles.multiply_few(&x, block_of(&job.pairs, sample, 1, 0, 0).data)


cdef void _backward_few(void* context, int64_t sample, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Matrix x = job.product.b
    x.data += sample * job.sample_bytes
    triangles.differentiate_few(&x, block_of(&job.pairs, sample, 1, 0, 0).data,
                                job.product.out.data + sample * x.rows * x.cols * x.itemsize)


cdef void _backward(void* context, int64_t sample, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef char* scratch = job.scratch + worker * job.scratch_each
    cdef Product product = job.product
    cdef Matrix pairs = block_of(&job.pairs, sample, 1, 0, job.pairs.cols)
    triangles.spread(pairs.data, pairs.dtype, job.features, <float*>scratch, job.stride)
    product.a.data = scratch
    product.b.data += sample * job.sample_bytes
    product.out.data += sample * product.out.rows * product.out.cols * product.out.itemsize
    compute(&product, Range(0, job.features), Range(0, product.out.cols), Range(0, job.features),
            scratch + job.square_bytes)


cdef void _backward_small(void* context, int64_t sample, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Matrix square = job.product.a, x = job.product.b, out = job.product.out
    cdef TileRunner runner
    square.data = job.scratch + worker * job.scratch_each
    x.data += sample * job.sample_bytes
    out.data += sample * out.rows * out.cols * out.itemsize
    triangles.spread(block_of(&job.pairs, sample, 1, 0, 0).data, x.dtype, x.rows, <float*>square.data, job.stride)
    start_runner(&runner, kernels, FLOAT_WORDS)
    multiply_unblocked(&runner, activations, square, x, job.x_end, out, <float*>(square.data + job.square_bytes))


cdef Matrix _describe(Job* job, const View* x) except *:
    """Fills in what both directions share, and returns the first sample."""
    check_operand(x, 3, 3)
    if x.shape[1] > MOST_FEATURES:
        raise MemoryError(f"cannot allocate the pairs of {x.shape[1]:,} features")
    job.features = x.shape[1]
    job.stride = round_up(job.features, kernels.lanes)
    job.square_bytes = 4 * job.stride * job.stride
    job.sample_bytes = x.strides[0] * x.itemsize
    return Matrix(x.data, x.dtype, x.itemsize, x.shape[1], x.shape[2], x.strides[1],
                  x.strides[2] if x.shape[2] > 1 else 1)


cdef int _run(Task task, Job* job, const View* x, int64_t product_bytes) except -1:
    cdef double work = <double>x.shape[0] * job.features * job.stride * (x.shape[2] + 8)
    cdef int team = min(<int64_t>team_size(work, MULTIPLICATIONS_PER_THREAD), x.shape[0])
    job.scratch_each = job.square_bytes + product_bytes
    cdef Block scratch = new_block(team * job.scratch_each)
    job.scratch = scratch.data
    if team <= 1 and work < BRIEF_MULTIPLICATIONS:
        for_each_static(task, job, x.shape[0], team)
    else:
        with nogil:
            for_each_static(task, job, x.shape[0], team)
    return 0


def dot_interaction(x):
    cdef Job job
    cdef View samples
    x = view(x, &samples)
    cdef Matrix sample = _describe(&job, &samples)
    cdef int64_t[2] shape = [samples.shape[0], job.features * (job.features - 1) // 2]
    job.pairs = Matrix(NULL, samples.dtype, samples.itemsize, shape[0], shape[1], shape[1], 1)
    result = empty(x, 2, shape, samples.dtype, &job.pairs.data)
    cdef Matrix square = float_matrix(NULL, job.features, job.features, job.stride)
    job.product = new_product(sample, transposed(sample), square)
    if sample.col_stride == 1 and sample.rows <= FEW_ROWS and sample.cols <= LONGEST_OF_FEW_ROWS:
        _run(_forward_few, &job, &samples, 0)
    elif sample.col_stride == 1 and sample.dtype == FLOAT32 and sample.cols <= LONGEST_SHORT_ROW:
        _run(_forward_small, &job, &samples, 4 * kernels.lanes * LONGEST_SHORT_ROW)
    else:
        _run(_forward, &job, &samples, scratch_bytes(&job.product))
    return result


def dot_interaction_backward(grad, x):
    cdef Job job
    cdef View samples
    x = view(x, &samples)
    grad = rows(grad, &job.pairs)
    cdef Matrix sample = _describe(&job, &samples)
    check_same_dtype(job.pairs.dtype, samples.dtype)
    if job.pairs.rows != samples.shape[0] or job.pairs.cols != job.features * (job.features - 1) // 2:
        refuse_shapes(grad, x)
    cdef Matrix out = Matrix(NULL, samples.dtype, samples.itemsize, sample.rows, sample.cols, sample.cols, 1)
    result = empty(x, 3, samples.shape, samples.dtype, &out.data)
    job.product = new_product(float_matrix(NULL, job.features, job.features, job.stride), sample, out)
    job.x_end = end_if_contiguous(sample, samples.shape[0], job.sample_bytes)
    if sample.col_stride == 1 and sample.rows <= FEW_ROWS and sample.rows * sample.cols <= 2 * kernels.lanes:
        _run(_backward_few, &job, &samples, 0)
    elif largest_operand(kernels, job.product.a, sample) <= MOST_UNPLANNED_FLOATS:
        _run(_backward_small, &job, &samples, SMALL_ROOM_BYTES)
    else:
        _run(_backward, &job, &samples, scratch_bytes(&job.product))
    return result
