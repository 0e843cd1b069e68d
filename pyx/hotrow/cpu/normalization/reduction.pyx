"""The one driver behind LayerNorm, RMSNorm, softmax and their gradients. Its plan follows the length of a row:

- PACKED: several rows to a vector.
- KEPT: tiles of whole rows, which stay in cache between being measured and being written.
- SLICED: the slices of a long row are measured one by one, merged in float64, and then written.
- SPLIT: the same, with the same bits, but the rows are few and so the threads share each one's slices.

Parameter gradients are summed by chunks of rows, and then over the chunks. Chunks and slices depend only on the shape.
"""

from libc.math cimport exp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.kernels.normalization cimport Kernels
from hotrow.cpu.kernels.normalization_types cimport (
    GRAD_DOT, GRAD_SUM, LAYER_NORM, LAYER_NORM_GRAD, MOST_LANES, RMS_NORM, RMS_NORM_GRAD, SOFTMAX, SOFTMAX_GRAD,
    SQUARES, SUM, SUMS, Moments, Operands, Tile,
)
from hotrow.cpu.runtime.arrays cimport SAME_DTYPE, contiguous, empty, view_and_matrix
from hotrow.cpu.runtime.dtypes cimport FLOAT16, FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp, portion_start, round_up, safe_div
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.traffic cimport bypasses_caches
from hotrow.cpu.runtime.views cimport Matrix, View

cdef const Kernels* kernels = <const Kernels*>load_kernels("normalization")

cdef enum:
    PACKED
    KEPT
    SLICED
    SPLIT

# In elements.
cdef enum:
    TILE = 2048  # with its gradient and output, half of a small L1
    LONGEST_KEPT = 16384
    LONGEST_DIVIDED = 262144  # past this, sharing the parameters among split rows gains more than the barriers cost
    SLICE = 4096
    CHUNK = 8192
    GRAIN = 12288  # worth waking a thread for
    BATCH = 65536  # of long rows: what one thread's L2 holds from measuring to writing
    MOST_CHUNKS = 256

cdef struct Plan:
    int method
    int64_t tile_rows
    int64_t tile_cols
    int64_t chunks  # runs of rows, each one thread's work

cdef struct Summary:
    float shift
    float sums[SUMS]

cdef struct Job:
    Operands operands
    Plan plan
    int64_t rows
    float* terms  # for each thread, or if it `keeps_terms`, for each row in hand
    int64_t terms_each
    float* partials  # for each chunk, one padded row for each parameter
    int64_t padded_cols
    int parameters
    float* parameter_grads[2]
    # Long rows. Those in hand are one for each thread, or a batch of split ones.
    int64_t slices
    Summary* summaries
    bint keeps_terms  # of a whole row, so that softmax need not compute them twice
    bint stays_cached  # from measuring to writing
    int64_t first_row
    int64_t batch_rows  # 1 unless they are split
    bint* overflowed  # set by any thread whose sums of squares are not finite


cdef Plan plan_for(int64_t count, int64_t cols, bint sums_columns, int team) noexcept nogil:
    # The method sets the order of the sums down columns, so with those it must not follow the team.
    cdef bint rows_divide = not sums_columns and count % team == 0 and cols <= LONGEST_DIVIDED
    if cols > LONGEST_KEPT and count * SLICE < cols and not rows_divide:
        return Plan(SPLIT, 1, SLICE, 1)
    cdef int64_t chunk_rows = safe_div(CHUNK, cols)
    if sums_columns:
        # A chunk's partial sums cost as much memory traffic as a few of its rows.
        chunk_rows = max(chunk_rows, clamp(count // 4, 1, 64))
    cdef int64_t chunks = min(ceil_div(count, chunk_rows), MOST_CHUNKS)
    chunks += chunks % 2 if chunks > 1 else 0  # an odd one would leave one of two threads waiting
    if cols > LONGEST_KEPT:
        return Plan(SLICED, 1, cols, min(chunks, count))
    if 2 * cols <= kernels.lanes:
        return Plan(PACKED, 1, cols, chunks)
    return Plan(KEPT, clamp(TILE // cols, 1, kernels.lanes), cols, chunks)


cdef inline Tile _tile(const Job* job, int64_t chunk, int worker) noexcept nogil:
    cdef Tile tile = Tile(0, 1, 0, job.operands.cols, 0, 0, job.terms + worker * job.terms_each, True, NULL, NULL)
    if job.parameters:
        tile.weight_grad = job.partials + chunk * job.parameters * job.padded_cols
        tile.bias_grad = tile.weight_grad + job.padded_cols
    return tile


cdef Summary _merged(const Operands* operands, Summary* slices, int64_t count) noexcept nogil:
    """Moves the sums of a row's slices to one shift, and adds them."""
    cdef Summary total
    cdef double sums[SUMS]
    cdef double mean = 0, gap, size
    cdef float shift = slices[0].shift
    cdef const float* own
    cdef int64_t index
    cdef int which
    for index in range(count):
        shift = max(shift, slices[index].shift)
        mean += <double>slices[index].shift * min(SLICE, operands.cols - index * SLICE) + slices[index].sums[<int>SUM]
    if operands.kind == LAYER_NORM or operands.kind == LAYER_NORM_GRAD:
        shift = mean / operands.cols
    memset(sums, 0, sizeof(sums))
    for index in range(count):
        own = slices[index].sums
        gap = <double>slices[index].shift - shift
        if operands.kind == SOFTMAX:
            sums[<int>SUM] += own[<int>SUM] * exp(gap)
            continue
        size = min(SLICE, operands.cols - index * SLICE)
        sums[<int>SUM] += own[<int>SUM] + gap * size
        sums[<int>SQUARES] += own[<int>SQUARES] + gap * (2 * own[<int>SUM] + gap * size)
        sums[<int>GRAD_SUM] += own[<int>GRAD_SUM]
        sums[<int>GRAD_DOT] += own[<int>GRAD_DOT] + gap * own[<int>GRAD_SUM]
    total.shift = shift
    for which in range(SUMS):
        total.sums[which] = sums[which]
    return total


cdef inline void _aim(const Job* job, Tile* tile, int64_t index, int64_t place) noexcept nogil:
    """Points `tile` at a slice of the long row that has `place` in the summaries and the terms."""
    tile.col = index * SLICE
    tile.cols = min(SLICE, job.operands.cols - tile.col)
    tile.has_terms = job.keeps_terms
    if job.keeps_terms:
        tile.terms = job.terms + place * job.terms_each + tile.col


cdef inline void _look_ahead(const Job* job, Tile* tile, int64_t row) noexcept nogil:
    """Chooses what to fetch during a `row` of the batch: the next batch if there is room, or else the next slice."""
    if job.stays_cached:
        tile.rows_ahead, tile.cols_ahead = job.batch_rows, 0
    elif row + 1 < job.batch_rows:
        tile.rows_ahead, tile.cols_ahead = 1, 0
    else:
        tile.rows_ahead, tile.cols_ahead = -row, SLICE


cdef inline Summary* _summaries(const Job* job, int64_t place) noexcept nogil:
    """Those of a row's slices, and then their total."""
    return job.summaries + place * (job.slices + 1)


cdef void _measure_slice(const Job* job, const Tile* tile, Summary* own) noexcept nogil:
    cdef Moments moments
    cdef int which
    kernels.measure(&job.operands, tile, &moments)
    own.shift = moments.shift[0]
    for which in range(SUMS):
        own.sums[which] = moments.sums[which][0]


cdef void _emit_slice(const Job* job, const Tile* tile, const Summary* row, int64_t index) noexcept nogil:
    cdef Moments moments
    cdef int which
    memset(&moments, 0, sizeof(moments))
    moments.shift[0] = row[job.slices].shift
    for which in range(SUMS):
        moments.sums[which][0] = row[job.slices].sums[which]
    if tile.has_terms:
        moments.sums[<int>SUM][0] *= exp(<double>moments.shift[0] - row[index].shift)
    if kernels.emit(&job.operands, tile, &moments):
        job.overflowed[0] = True


cdef void _do_sliced_row(const Job* job, const Tile* whole, int worker) noexcept nogil:
    cdef Tile tile = whole[0]
    cdef Summary* row = _summaries(job, worker)
    cdef int64_t index
    _look_ahead(job, &tile, 0)
    for index in range(job.slices):
        _aim(job, &tile, index, worker)
        _measure_slice(job, &tile, row + index)
    row[job.slices] = _merged(&job.operands, row, job.slices)
    for index in range(job.slices):
        _aim(job, &tile, index, worker)
        if job.parameters:
            tile.weight_grad, tile.bias_grad = whole.weight_grad + tile.col, whole.bias_grad + tile.col
        _emit_slice(job, &tile, row, index)


cdef void _do_chunk(void* context, int64_t chunk, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Tile tile = _tile(job, chunk, worker)
    cdef int64_t end = portion_start(job.rows, job.plan.chunks, chunk + 1)
    cdef Moments moments
    tile.row = portion_start(job.rows, job.plan.chunks, chunk)
    if job.parameters:
        memset(tile.weight_grad, 0, job.parameters * job.padded_cols * sizeof(float))
    if job.plan.method == PACKED:
        tile.rows = end - tile.row
        if kernels.packed(&job.operands, &tile):
            job.overflowed[0] = True
        return
    while tile.row < end:
        tile.rows = tile.rows_ahead = min(job.plan.tile_rows, end - tile.row)
        if job.plan.method == SLICED:
            _do_sliced_row(job, &tile, worker)
        else:
            kernels.measure(&job.operands, &tile, &moments)
            if kernels.emit(&job.operands, &tile, &moments):
                job.overflowed[0] = True
        tile.row += tile.rows
    if job.operands.stream:
        kernels.fence()


cdef inline void _move_to(const Job* job, Tile* tile, int64_t index, int64_t row) noexcept nogil:
    _aim(job, tile, index, row)
    _look_ahead(job, tile, row)
    tile.row = job.first_row + row


cdef void _measure_slices(void* context, int64_t index, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Tile tile = _tile(job, 0, worker)
    cdef int64_t row
    for row in range(job.batch_rows):
        _move_to(job, &tile, index, row)
        _measure_slice(job, &tile, _summaries(job, row) + index)


cdef void _emit_slices(void* context, int64_t index, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Tile tile = _tile(job, 0, worker)
    cdef int64_t row
    cdef int which
    _aim(job, &tile, index, 0)
    # Only a last, shorter slice needs the partials' room for a whole last vector.
    if job.parameters and tile.cols == SLICE:
        tile.weight_grad = job.parameter_grads[0] + tile.col
        tile.bias_grad = job.parameter_grads[job.parameters - 1] + tile.col
    cdef float* grads[2]
    grads[0], grads[1] = tile.weight_grad, tile.bias_grad
    for which in range(job.parameters if job.first_row == 0 else 0):
        memset(grads[which], 0, round_up(tile.cols, MOST_LANES) * sizeof(float))
    for row in range(job.batch_rows):
        _move_to(job, &tile, index, row)
        _emit_slice(job, &tile, _summaries(job, row), index)
    for which in range(job.parameters if tile.cols < SLICE else 0):
        memcpy(job.parameter_grads[which] + tile.col, grads[which], tile.cols * sizeof(float))
    kernels.fence()


cdef void _split_rows(Job* job, int team) noexcept nogil:
    cdef int64_t row
    while job.first_row < job.rows:
        job.batch_rows = min(job.batch_rows, job.rows - job.first_row)
        for_each_static(_measure_slices, job, job.slices, team)
        for row in range(job.batch_rows):
            _summaries(job, row)[job.slices] = _merged(&job.operands, _summaries(job, row), job.slices)
        for_each_static(_emit_slices, job, job.slices, team)
        job.first_row += job.batch_rows


cdef void _add_chunks(void* context, int64_t item, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef int64_t which = item % job.parameters, col = item // job.parameters * TILE
    kernels.add_up(
        job.parameter_grads[which] + col, job.partials + which * job.padded_cols + col,
        min(TILE, job.operands.cols - col), job.plan.chunks, job.parameters * job.padded_cols,
    )


cdef int _run(Job given) except -1:
    cdef Job* job = &given
    cdef int64_t cols = job.operands.cols
    cdef int team = team_size(<double>job.rows * max(cols, MOST_LANES // 2), GRAIN)
    job.plan = plan_for(job.rows, cols, job.parameters, team)
    if job.plan.method != SPLIT:
        team = min(team, job.plan.chunks)
    cdef int64_t in_hand = team, in_cache = BATCH
    cdef Block summaries, terms, partials
    if job.plan.method == SPLIT:
        in_cache *= team
        # Where a row leaves L2 anyway, a few rows may as well share each reading of the parameters.
        in_hand = 4 if job.operands.weight != NULL and cols > in_cache else safe_div(in_cache, cols)
        job.batch_rows = in_hand = min(in_hand, job.rows)
    job.stays_cached = cols <= in_cache
    job.operands.emits_soon = job.stays_cached and not job.operands.stream
    if cols > LONGEST_KEPT:
        job.slices = ceil_div(cols, SLICE)
        job.keeps_terms = job.operands.kind == SOFTMAX and not bypasses_caches(cols * sizeof(float))
        summaries = new_block(in_hand * (job.slices + 1) * sizeof(Summary))
        job.summaries = <Summary*>summaries.data
    if job.operands.kind == SOFTMAX:
        job.terms_each = job.plan.tile_rows * round_up(cols if job.keeps_terms else min(cols, LONGEST_KEPT), MOST_LANES)
        terms = new_block((in_hand if job.keeps_terms else team) * job.terms_each * sizeof(float))
        job.terms = <float*>terms.data
    if job.parameters:
        job.padded_cols = round_up(job.plan.tile_cols, MOST_LANES)
        partials = new_block(job.plan.chunks * job.parameters * job.padded_cols * sizeof(float))
        job.partials = <float*>partials.data

    if job.plan.method == SPLIT:
        with nogil:
            _split_rows(job, team)
        return 0
    with nogil:
        for_each_static(_do_chunk, job, job.plan.chunks, team)
    if job.parameters:
        team = team_size(<double>job.plan.chunks * cols, 2 * GRAIN)
        with nogil:
            for_each_static(_add_chunks, job, job.parameters * ceil_div(cols, TILE), team)
    return 0


cdef int _run_scaled_down(Job job, int itemsize) except -1:
    """A norm does not depend on the scale of a huge row, and its gradient only by that factor."""
    cdef Operands op = job.operands
    cdef int64_t row, row_bytes = op.cols * itemsize, factor_bytes = round_up(job.rows * sizeof(float), 64)
    cdef Block memory = new_block(factor_bytes + job.rows * row_bytes)
    cdef float* factors = <float*>memory.data
    cdef char* x = memory.data + factor_bytes
    cdef bint centers = op.kind == LAYER_NORM or op.kind == LAYER_NORM_GRAD
    with nogil:
        for row in range(job.rows):
            factors[row] = kernels.shrink(x + row * row_bytes, op.x + row * op.x_stride, op.cols, op.dtype, centers)
    job.operands.x, job.operands.x_stride = x, row_bytes
    _run(job)
    for row in range(job.rows if op.grad else 0):
        if factors[row] != 1:
            kernels.scale(op.out + row * row_bytes, op.out + row * row_bytes, op.cols, op.dtype, factors[row])
    return 0


cdef object _rows(object array, View* whole, Matrix* out):
    """Describes contiguous rows, which are also adjacent if they are short enough to share a vector."""
    array = view_and_matrix(array, whole, out)
    if out.dtype > FLOAT16:
        raise TypeError("normalization needs float32, bfloat16 or float16")
    if whole.ndim == 0:
        raise ValueError("normalization needs at least one axis")
    if out.col_stride != 1 or (2 * out.cols <= kernels.lanes and out.row_stride != out.cols):
        return view_and_matrix(contiguous(array, whole), whole, out)
    return array


cdef object _parameter(object array, int64_t cols, bint narrow, const void** out):
    """Points `out` at a weight or a bias, in float32 unless it may stay `narrow`, and returns what owns it."""
    if array is None:
        return None
    cdef View given
    array = contiguous(array, &given)
    if given.ndim != 1 or given.size != cols or given.dtype > FLOAT16:
        raise ValueError(f"a weight or a bias must have {cols} floating-point entries")
    if given.dtype == FLOAT32 or narrow:
        out[0] = given.data
        return array
    cdef Block widened = new_block(cols * sizeof(float))
    kernels.widen(<float*>widened.data, given.data, cols, given.dtype)
    out[0] = widened.data
    return widened


cdef object _reduce(int kind, object x, object grad, object weight, object bias, float eps, int parameters):
    """The result, or for a norm's gradient a list of it and of the first `parameters` of weight's and bias's."""
    cdef Job job
    cdef View whole, whole_grad
    cdef Matrix values, grads
    cdef int which
    memset(&job, 0, sizeof(job))
    x = _rows(x, &whole, &values)
    if grad is not None:
        grad = _rows(grad, &whole_grad, &grads)
        if grads.rows != values.rows or grads.cols != values.cols or grads.dtype != values.dtype:
            raise ValueError("the gradient must have the shape and dtype of the result")
        job.operands.grad, job.operands.grad_stride = grads.data, grads.row_stride * grads.itemsize
    # Widening once saves each row the work, but only as long as the copies stay in L1.
    job.operands.narrow_parameters = (
        values.cols > TILE and (weight is None or weight.dtype == x.dtype) and (bias is None or bias.dtype == x.dtype)
    )
    weight = _parameter(weight, values.cols, job.operands.narrow_parameters, &job.operands.weight)
    bias = _parameter(bias, values.cols, job.operands.narrow_parameters, &job.operands.bias)
    result = empty(x, whole.ndim, whole.shape, SAME_DTYPE, &job.operands.out)
    if kind == LAYER_NORM_GRAD or kind == RMS_NORM_GRAD:
        result = [result, None, None]
    for which in range(parameters):
        result[1 + which] = empty(x, 1, &values.cols, FLOAT32, <char**>&job.parameter_grads[which])
        if values.rows == 0:
            memset(job.parameter_grads[which], 0, values.cols * sizeof(float))
    if whole.size == 0:
        return result

    job.operands.kind, job.operands.dtype, job.operands.cols, job.operands.eps = kind, values.dtype, values.cols, eps
    job.operands.x, job.operands.x_stride = values.data, values.row_stride * values.itemsize
    job.operands.stream = bypasses_caches(whole.size * values.itemsize) and values.cols * values.itemsize % 64 == 0
    job.rows, job.parameters, job.batch_rows = values.rows, parameters, 1
    cdef bint overflowed = False
    job.overflowed = &overflowed
    _run(job)
    if overflowed:
        _run_scaled_down(job, values.itemsize)
    return result


def layer_norm(x, weight, bias, float eps):
    return _reduce(LAYER_NORM, x, None, weight, bias, eps, 0)


def rms_norm(x, weight, float eps):
    return _reduce(RMS_NORM, x, None, weight, None, eps, 0)


def softmax(x):
    return _reduce(SOFTMAX, x, None, None, None, 0, 0)


def layer_norm_backward(grad not None, x, weight, float eps, bint with_parameters):
    return tuple(_reduce(LAYER_NORM_GRAD, x, grad, weight, None, eps, 2 * with_parameters))


def rms_norm_backward(grad not None, x, weight, float eps, bint with_parameters):
    return tuple(_reduce(RMS_NORM_GRAD, x, grad, weight, None, eps, with_parameters)[:2])


def softmax_backward(grad not None, output):
    return _reduce(SOFTMAX_GRAD, output, grad, None, None, 0, 0)
