"""DLRM's pairwise dot products, one sample at a time on the GEMM's tiles.

Forward, the lower triangle of X X^T is computed in bands of one tile of columns. Backward, the gradient is spread
into a symmetric matrix S, and dX = S X.

A joined interaction takes its first feature from another array. It puts each sample's X together as float32 in the
thread's scratch, so that no joined or converted copy of the batch passes through memory.
"""

from libc.stdint cimport int64_t

from hotrow.cpu.dense.blocked_product cimport Product, compute, new_product, scratch_bytes
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.operands cimport check_operand, check_same_dtype, refuse_shapes
from hotrow.cpu.dense.tile_runner cimport TileRunner, start_runner
from hotrow.cpu.dense.unblocked_product cimport (
    MOST_UNPLANNED_FLOATS, SMALL_ROOM_BYTES, end_if_contiguous, largest_operand, multiply_unblocked,
)
from hotrow.cpu.kernels.activation cimport IDENTITY, ActivationKernels
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport FLOAT_WORDS, Panels, block_of, float_matrix, transposed
from hotrow.cpu.kernels.triangle cimport FEW_ROWS, LONGEST_SHORT_ROW, TURNED_FLOATS, Ahead, TriangleKernels
from hotrow.cpu.runtime.arrays cimport empty, rows, view, view_and_matrix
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
    JOINED_BUFFERS = 3

cdef double MOST_JOINED_FLOATS = 2.0 ** 46  # likewise

cdef struct Samples:
    Matrix first
    int64_t spacing  # in bytes

cdef struct Call:
    # For one sample. Forward, `pairs` is written. Backward, it holds their gradient, and `grad_x` is written.
    char* x
    char* pairs
    char* grad_x
    char* scratch
    Ahead ahead

cdef struct Method:
    void (*run)(const Method* method, Call call) noexcept nogil
    Matrix x
    const char* x_end
    Product product  # with its operands and result still to be placed
    int64_t stride  # of the square
    int64_t square_bytes
    int64_t scratch_bytes

cdef struct Job:
    Method method
    Samples x
    Samples grad_x
    Matrix pairs  # [B, pairs], or if joined, [B, D + pairs]
    Matrix dense
    Matrix grad_dense
    char* scratch
    int64_t scratch_each

cdef const GemmKernels* kernels = <const GemmKernels*>load_kernels("gemm")
cdef const ActivationKernels* activations = <const ActivationKernels*>load_kernels("activation")
cdef const TriangleKernels* triangles = <const TriangleKernels*>load_kernels("triangle")


cdef inline Matrix _at(Matrix matrix, char* data) noexcept nogil:
    matrix.data = data
    return matrix


cdef void _forward(const Method* method, Call call) noexcept nogil:
    cdef Product product = method.product
    cdef int64_t features = method.x.rows
    product.a.data, product.b.data, product.out.data = call.x, call.x, call.scratch
    cdef Range cols = Range(0, 0), depth = Range(0, method.x.cols)
    while cols.stop < features - 1:
        cols = Range(cols.stop, min(cols.stop + kernels.tile_cols, features - 1))
        compute(&product, Range(cols.start + 1, features), cols, depth, call.scratch + method.square_bytes)
    triangles.gather(<float*>call.scratch, method.stride, features, call.pairs, method.x.dtype)


cdef void _forward_small(const Method* method, Call call) noexcept nogil:
    triangles.multiply(<float*>call.x, method.x.row_stride, method.x.rows, method.x.cols, <float*>call.scratch,
                       <float*>call.pairs, call.ahead)


cdef void _forward_few(const Method* method, Call call) noexcept nogil:
    cdef Matrix x = _at(method.x, call.x)
    triangles.multiply_few(&x, call.pairs)


cdef void _backward_few(const Method* method, Call call) noexcept nogil:
    cdef Matrix x = _at(method.x, call.x)
    triangles.differentiate_few(&x, call.pairs, call.grad_x)


cdef void _backward(const Method* method, Call call) noexcept nogil:
    cdef Product product = method.product
    cdef Range features = Range(0, method.x.rows)
    triangles.spread(call.pairs, method.x.dtype, method.x.rows, <float*>call.scratch, method.stride)
    product.a.data, product.b.data, product.out.data = call.scratch, call.x, call.grad_x
    compute(&product, features, Range(0, method.x.cols), features, call.scratch + method.square_bytes)


cdef void _backward_small(const Method* method, Call call) noexcept nogil:
    cdef TileRunner runner
    triangles.spread(call.pairs, method.x.dtype, method.x.rows, <float*>call.scratch, method.stride)
    start_runner(&runner, kernels, FLOAT_WORDS)
    runner.tiles.ahead, runner.tiles.ahead_end = call.ahead.start, call.ahead.start + call.ahead.size
    multiply_unblocked(&runner, activations, _at(method.product.a, call.scratch), _at(method.x, call.x), method.x_end,
                       _at(method.product.out, call.grad_x), <float*>(call.scratch + method.square_bytes))


cdef inline int64_t _pair_count(int64_t features) noexcept nogil:
    return features * (features - 1) // 2


cdef inline Matrix _contiguous_like(Matrix x) noexcept nogil:
    return Matrix(NULL, x.dtype, x.itemsize, x.rows, x.cols, x.cols, 1)


cdef Matrix _begin(Method* method, Matrix x) except *:
    """Fills in what both directions share, and returns the square."""
    if x.rows > MOST_FEATURES:
        raise MemoryError(f"cannot allocate the pairs of {x.rows:,} features")
    method.x, method.x_end, method.stride = x, NULL, round_up(x.rows, kernels.lanes)
    method.scratch_bytes = method.square_bytes = 4 * method.stride * method.stride
    return float_matrix(NULL, x.rows, x.rows, method.stride)


cdef int _choose_forward(Method* method, Matrix x) except -1:
    cdef Matrix square = _begin(method, x)
    if x.col_stride == 1 and x.rows <= FEW_ROWS and x.cols <= LONGEST_OF_FEW_ROWS:
        method.run = _forward_few
    elif x.col_stride == 1 and x.dtype == FLOAT32 and x.cols <= LONGEST_SHORT_ROW:
        method.run = _forward_small
        method.scratch_bytes = 4 * TURNED_FLOATS
    else:
        method.run, method.product = _forward, new_product(x, transposed(x), square)
        method.scratch_bytes += scratch_bytes(&method.product)
    return 0


cdef int _choose_backward(Method* method, Matrix x) except -1:
    cdef Matrix square = _begin(method, x)
    method.product = new_product(square, x, _contiguous_like(x))
    if x.col_stride == 1 and x.rows <= FEW_ROWS and x.rows * x.cols <= 2 * kernels.lanes:
        method.run = _backward_few
    elif largest_operand(kernels, square, x) <= MOST_UNPLANNED_FLOATS:
        method.run = _backward_small
        method.scratch_bytes += SMALL_ROOM_BYTES
    else:
        method.run = _backward
        method.scratch_bytes += scratch_bytes(&method.product)
    return 0


cdef inline Matrix _sample(const Samples* samples, int64_t index) noexcept nogil:
    return _at(samples.first, samples.first.data + index * samples.spacing)


cdef inline Ahead _after(const Samples* samples, int64_t index) noexcept nogil:
    """The next sample, if it is contiguous."""
    cdef Matrix x = _sample(samples, index + 1)
    return Ahead(x.data, x.rows * x.cols * x.itemsize if x.col_stride == 1 and x.row_stride == x.cols else 0)


cdef void _run_sample(void* context, int64_t sample, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    job.method.run(&job.method, Call(
        _sample(&job.x, sample).data, block_of(&job.pairs, sample, 1, 0, 0).data, _sample(&job.grad_x, sample).data,
        job.scratch + worker * job.scratch_each, _after(&job.x, sample),
    ))


cdef inline int64_t _joined_bytes(const Job* job) noexcept nogil:
    """Enough for one sample's features, their gradient or its pairs, as float32."""
    cdef Matrix x = job.method.x
    return round_up(4 * max(x.rows * x.row_stride, x.cols + _pair_count(x.rows)), 64)


cdef inline void _widen(Matrix source, float* target, int64_t stride) noexcept nogil:
    kernels.pack(&source, Panels(target, stride, 0))


cdef inline void _narrow(const float* source, Matrix target) noexcept nogil:
    activations.finish(source, target.cols, NULL, IDENTITY, &target, NULL)


cdef inline void _join(const Job* job, int64_t sample, float* x) noexcept nogil:
    cdef int64_t stride = job.method.x.row_stride
    _widen(block_of(&job.dense, sample, 1, 0, job.dense.cols), x, stride)
    _widen(_sample(&job.x, sample), x + stride, stride)


cdef void _forward_joined(void* context, int64_t sample, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef int64_t size = _joined_bytes(job), dim = job.dense.cols
    cdef char* x = job.scratch + worker * job.scratch_each
    cdef char* pairs = x + size
    _join(job, sample, <float*>x)
    job.method.run(&job.method, Call(x, pairs, NULL, x + JOINED_BUFFERS * size, _after(&job.x, sample)))
    _narrow(<float*>x, block_of(&job.pairs, sample, 1, 0, dim))
    _narrow(<float*>pairs, block_of(&job.pairs, sample, 1, dim, job.pairs.cols - dim))


cdef void _backward_joined(void* context, int64_t sample, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef int64_t size = _joined_bytes(job), dim = job.dense.cols
    cdef char* x = job.scratch + worker * job.scratch_each
    cdef float* grad = <float*>(x + size)
    cdef float* grad_x = <float*>(x + 2 * size)
    _join(job, sample, <float*>x)
    _widen(block_of(&job.pairs, sample, 1, 0, job.pairs.cols), grad, size // 4)
    job.method.run(&job.method, Call(
        x, <char*>(grad + dim), <char*>grad_x, x + JOINED_BUFFERS * size, _after(&job.x, sample),
    ))
    activations.add(grad_x, grad, dim)
    _narrow(grad_x, block_of(&job.grad_dense, sample, 1, 0, dim))
    _narrow(grad_x + dim, _sample(&job.grad_x, sample))


cdef int _run(Task task, Job* job, int64_t own_bytes) except -1:
    cdef int64_t samples = job.pairs.rows
    cdef double work = <double>samples * job.method.x.rows * job.method.stride * (job.method.x.cols + 8)
    cdef int team = min(<int64_t>team_size(work, MULTIPLICATIONS_PER_THREAD), samples)
    job.scratch_each = own_bytes + job.method.scratch_bytes
    cdef Block scratch = new_block(team * job.scratch_each)
    job.scratch = scratch.data
    if team <= 1 and work < BRIEF_MULTIPLICATIONS:
        for_each_static(task, job, samples, team)
    else:
        with nogil:
            for_each_static(task, job, samples, team)
    return 0


cdef object _view_samples(object x, View* whole, Samples* samples):
    x = view(x, whole)
    check_operand(whole, 3, 3)
    samples.first = Matrix(whole.data, whole.dtype, whole.itemsize, whole.shape[1], whole.shape[2], whole.strides[1],
                           whole.strides[2] if whole.shape[2] > 1 else 1)
    samples.spacing = whole.strides[0] * whole.itemsize
    return x


cdef object _view_dense(Job* job, object dense, object x, const View* samples):
    cdef View whole
    dense = view_and_matrix(dense, &whole, &job.dense)
    check_operand(&whole, 2, 2)
    if job.dense.rows != samples.shape[0] or job.dense.cols != samples.shape[2]:
        refuse_shapes(dense, x)
    if <double>job.dense.cols * (samples.shape[1] + 1) > MOST_JOINED_FLOATS:
        raise MemoryError(f"cannot allocate {samples.shape[1]:,} features of {job.dense.cols:,} numbers")
    return dense


cdef Matrix _joined_sample(const Job* job) noexcept:
    return float_matrix(NULL, job.x.first.rows + 1, job.dense.cols, round_up(job.dense.cols, kernels.lanes))


cdef object _empty_matrix(object like, const Matrix* typed, int64_t samples, int64_t cols, Matrix* out):
    cdef int64_t[2] shape = [samples, cols]
    out[0] = Matrix(NULL, typed.dtype, typed.itemsize, samples, cols, cols, 1)
    return empty(like, 2, shape, typed.dtype, &out.data)


cdef object _empty_gradient(Job* job, object x, const View* whole):
    job.grad_x.first = _contiguous_like(job.x.first)
    result = empty(x, 3, whole.shape, whole.dtype, &job.grad_x.first.data)
    job.grad_x.spacing = whole.shape[1] * whole.shape[2] * whole.itemsize
    return result


cdef object _view_gradient(Job* job, object grad, object x, int dtype, int64_t samples, int64_t cols):
    grad = rows(grad, &job.pairs)
    check_same_dtype(job.pairs.dtype, dtype)
    if job.pairs.rows != samples or job.pairs.cols != cols:
        refuse_shapes(grad, x)
    return grad


def dot_interaction(x):
    cdef Job job
    cdef View whole
    x = _view_samples(x, &whole, &job.x)
    job.grad_x = job.x  # not used
    _choose_forward(&job.method, job.x.first)
    result = _empty_matrix(x, &job.x.first, whole.shape[0], _pair_count(whole.shape[1]), &job.pairs)
    _run(_run_sample, &job, 0)
    return result


def dot_interaction_backward(grad, x):
    cdef Job job
    cdef View whole
    x = _view_samples(x, &whole, &job.x)
    _choose_backward(&job.method, job.x.first)
    grad = _view_gradient(&job, grad, x, whole.dtype, whole.shape[0], _pair_count(whole.shape[1]))
    job.method.x_end = end_if_contiguous(job.x.first, whole.shape[0], job.x.spacing)
    result = _empty_gradient(&job, x, &whole)
    _run(_run_sample, &job, 0)
    return result


def joined_interaction(dense, x):
    cdef Job job
    cdef View whole
    x = _view_samples(x, &whole, &job.x)
    dense = _view_dense(&job, dense, x, &whole)
    _choose_forward(&job.method, _joined_sample(&job))
    cdef int64_t cols = job.dense.cols + _pair_count(job.method.x.rows)
    result = _empty_matrix(dense, &job.dense, job.dense.rows, cols, &job.pairs)
    _run(_forward_joined, &job, JOINED_BUFFERS * _joined_bytes(&job))
    return result


def joined_interaction_backward(grad, dense, x):
    cdef Job job
    cdef View whole
    x = _view_samples(x, &whole, &job.x)
    dense = _view_dense(&job, dense, x, &whole)
    _choose_backward(&job.method, _joined_sample(&job))
    cdef int64_t cols = job.dense.cols + _pair_count(job.method.x.rows)
    grad = _view_gradient(&job, grad, x, job.dense.dtype, job.dense.rows, cols)
    grad_dense = _empty_matrix(dense, &job.dense, job.dense.rows, job.dense.cols, &job.grad_dense)
    grad_x = _empty_gradient(&job, x, &whole)
    _run(_backward_joined, &job, JOINED_BUFFERS * _joined_bytes(&job))
    return grad_dense, grad_x
