"""The softmax loss over all items, one tile of logits at a time.

Both passes have the same loops. A task holds a block of one operand along the lanes, and streams the other's rows past
it. For each tile it makes the logits, turns them into weights, and adds up the streamed rows by those weights.

    pass       holds        streams      and sums
    forward    rows of x    the items    the gradient of each row's loss by that row, with a running softmax
    backward   items        rows of x    the gradient of the items

So no two tasks add to one sum. Where there are few blocks, the stream is cut into slices that depend on the shape
alone, and their sums are joined in order. A row's target stays out of the sums, and comes in with the weight
-(1 - its probability), which keeps its precision when that probability is near 1.

That is four products, since the logits are made twice. Asked for the items' gradient too, the forward pass takes a few
rows at a time and keeps their tiles until the softmax is known, which leaves three products and no backward pass.
"""

from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, exp, log
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.dense.blocking cimport Range, run_of
from hotrow.cpu.dense.operands cimport check_same_dtype, refuse_shapes
from hotrow.cpu.dense.tile_runner cimport (
    TileRunner, Words, forget_wants, from_step, multiply, pace_fetching, pack_columns, pack_rows, start_runner, want,
    word_format,
)
from hotrow.cpu.dense.unblocked_product cimport left_operand
from hotrow.cpu.kernels.activation cimport IDENTITY, ActivationKernels
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport FLOAT_WORDS, Panels, block_of, float_matrix, transposed
from hotrow.cpu.kernels.retrieval cimport LOGIT_COLS, Logits, RetrievalKernels
from hotrow.cpu.retrieval.operands cimport copy_ids, float_rows
from hotrow.cpu.runtime.arrays cimport empty
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, round_up, safe_div
from hotrow.cpu.runtime.threads cimport for_each, for_each_static, team_size
from hotrow.cpu.runtime.views cimport Matrix, View


cdef enum:
    TILE_ROWS = 96  # whole register tiles and whole vectors
    TASKS_TO_FEED_THREADS = 64
    FEWEST_SLICE_ROWS = 2048
    STEPS_PER_THREAD = 300_000
    KEPT_BYTES = 16 << 20  # stays in a usual L3. One block's tiles are kept whatever they take.

cdef enum:  # the rows of `statistics`
    LARGEST  # logit
    INVERSE  # 1 / sum(exp(logit - largest))
    MISS  # 1 - the target's probability
    LOSS_WEIGHT  # in the result; 0 for an ignored row
    STATISTICS

cdef struct Sums:
    # What a task keeps for each of its columns. The weighted sums follow it, a row of LOGIT_COLS for each feature.
    double total[LOGIT_COLS]  # of the weights; in float32, a long tail of small ones would be lost
    float largest[LOGIT_COLS]
    float target_logit[LOGIT_COLS]

cdef struct KeptTile:
    float largest[LOGIT_COLS]  # so far, which the weights are relative to
    float weights[<int>TILE_ROWS * <int>LOGIT_COLS]

cdef struct Scratch:
    float* held
    float* streamed
    float* tile
    float* paired_tile

cdef struct Job:
    bint backward
    bint with_rows  # whether the streamed rows are summed
    bint with_totals
    Matrix held
    Matrix streamed
    Matrix out  # the weighted sums, a row for each held one
    float scale
    const float* bias
    # For each row that counts:
    const int64_t* places  # in x
    const int64_t* targets
    double* losses  # forward
    float* largest  # with the next two, once the softmax is known
    float* factors
    float* target_weights

    # Where the forward pass keeps its tiles:
    KeptTile* kept  # for each tile of items and each block; otherwise NULL
    float* weight_slopes
    Words packed_rows

    Matrix statistics
    float* grad_bias
    int64_t width  # the features, in whole vectors
    int64_t slices
    char* sums  # for each task if there are slices, else for each thread
    int64_t sums_bytes
    float* scratch
    int64_t scratch_floats

cdef const GemmKernels* gemm = <const GemmKernels*>load_kernels("gemm")
cdef const ActivationKernels* activations = <const ActivationKernels*>load_kernels("activation")
cdef const RetrievalKernels* kernels = <const RetrievalKernels*>load_kernels("retrieval")


cdef inline float* _rows_of(Sums* sums) noexcept nogil:
    return <float*>(sums + 1)


cdef inline Sums* _sums_at(const Job* job, int64_t index) noexcept nogil:
    return <Sums*>(job.sums + index * job.sums_bytes)


cdef inline float* _statistic(const Job* job, int which) noexcept nogil:
    return <float*>job.statistics.data + which * job.statistics.row_stride


cdef inline Matrix _rows_from(const Matrix* whole, int64_t first, int64_t most, int64_t end) noexcept nogil:
    return block_of(whole, first, min(most, end - first), 0, whole.cols)


cdef inline Scratch _scratch_of(const Job* job, int worker) noexcept nogil:
    cdef float* held = job.scratch + worker * job.scratch_floats
    cdef float* tile = held + (<int>LOGIT_COLS + <int>TILE_ROWS) * job.width
    return Scratch(held, held + LOGIT_COLS * job.width, tile, tile + <int>TILE_ROWS * <int>LOGIT_COLS)


cdef inline KeptTile* _kept_tile(const Job* job, int64_t block, int64_t tile) noexcept nogil:
    return job.kept + tile * ceil_div(job.held.rows, LOGIT_COLS) + block


cdef void _weigh_items(const Job* job, Logits tile, int64_t first_item, int64_t first_row, int64_t count,
                       Sums* sums) noexcept nogil:
    cdef float decay[LOGIT_COLS]
    cdef float totals[LOGIT_COLS]
    cdef int64_t col, row
    tile.bias = job.bias + first_item
    if kernels.make_logits(tile, sums.largest, decay) and job.with_rows:
        kernels.scale_columns(_rows_of(sums), job.held.cols, tile.cols, decay)
    for col in range(count):
        row = job.targets[first_row + col] - first_item
        if <size_t>row < <size_t>tile.rows:
            sums.target_logit[col] = tile.data[row * LOGIT_COLS + col]
            tile.data[row * LOGIT_COLS + col] = -INFINITY
    kernels.exponentiate(tile, sums.largest, totals)
    for col in range(count):
        sums.total[col] = sums.total[col] * decay[col] + totals[col]


cdef void _weigh_rows(const Job* job, Logits tile, int64_t first_row, int64_t first_item, int64_t count,
                      Sums* sums) noexcept nogil:
    cdef float totals[LOGIT_COLS]
    cdef int64_t row, col
    cdef Matrix weights = float_matrix(tile.data, tile.rows, tile.cols, LOGIT_COLS)
    tile.bias = job.bias + first_item
    kernels.weigh_logits(tile, job.largest + first_row, job.factors + first_row)
    for row in range(tile.rows):
        col = job.targets[first_row + row] - first_item
        if <size_t>col < <size_t>count:
            tile.data[row * LOGIT_COLS + col] = job.target_weights[first_row + row]
    if job.with_totals:
        activations.backward(&weights, &weights, IDENTITY, &weights, totals)
        for col in range(count):
            sums.total[col] += totals[col]


cdef void _stream(void* context, int64_t task, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef int64_t first = task // job.slices * LOGIT_COLS, features = job.held.cols, col
    cdef Range part = run_of(job.streamed.rows, TILE_ROWS, job.slices, task % job.slices)
    cdef int64_t row = part.start, end = part.stop
    cdef KeptTile* kept = NULL
    cdef Matrix block = _rows_from(&job.held, first, LOGIT_COLS, job.held.rows), rows
    cdef Scratch scratch = _scratch_of(job, worker)
    cdef Sums* sums = _sums_at(job, task if job.slices > 1 else worker)
    cdef Logits tile = Logits(scratch.tile, 0, round_up(block.rows, gemm.lanes), job.scale, NULL)
    cdef TileRunner runner
    start_runner(&runner, gemm, word_format(gemm, block.dtype))
    cdef Words held = pack_columns(&runner, transposed(block), scratch.held, LOGIT_COLS)
    cdef Words weights = Words(tile.data, 1, LOGIT_COLS)
    memset(sums, 0, job.sums_bytes)
    for col in range(LOGIT_COLS):
        sums.largest[col] = -FLT_MAX  # a finite start keeps logits of minus infinity from making NaNs
        sums.target_logit[col] = -INFINITY
    while row < end:
        rows = _rows_from(&job.streamed, row, TILE_ROWS, end)
        tile.rows = rows.rows
        if job.kept:
            kept = _kept_tile(job, task // job.slices, row // TILE_ROWS)
            weights.data = tile.data = kept.weights
        forget_wants(&runner)
        want(&runner, _rows_from(&job.streamed, row + rows.rows, TILE_ROWS, end))
        pace_fetching(&runner, tile.rows * tile.cols * features)
        multiply(&runner, left_operand(&runner, rows, scratch.streamed), tile.rows, held, tile.cols, features,
                 tile.data, LOGIT_COLS, False)
        if job.backward:
            _weigh_rows(job, tile, row, first, block.rows, sums)
        else:
            _weigh_items(job, tile, row, first, block.rows, sums)
        if kept:
            memcpy(kept.largest, sums.largest, sizeof(sums.largest))
        if job.with_rows:
            if runner.tiles.format != FLOAT_WORDS:
                weights = pack_columns(&runner, float_matrix(tile.data, tile.rows, tile.cols, LOGIT_COLS),
                                       scratch.paired_tile, LOGIT_COLS)
            multiply(&runner, left_operand(&runner, transposed(rows), scratch.streamed), features, weights, tile.cols,
                     tile.rows, _rows_of(sums), LOGIT_COLS, True)
        row += rows.rows
    if job.slices == 1:
        _finish(job, first, sums, scratch.held)


cdef void _join_slices(void* context, int64_t block, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Sums* joined = _sums_at(job, block * job.slices)
    cdef Sums* part
    cdef float largest[LOGIT_COLS]
    cdef float decay[LOGIT_COLS]
    cdef int64_t index, col
    for col in range(LOGIT_COLS):
        largest[col] = joined.largest[col]
        for index in range(1, job.slices):
            part = _sums_at(job, block * job.slices + index)
            largest[col] = max(largest[col], part.largest[col])
            if part.target_logit[col] != -INFINITY:
                joined.target_logit[col] = part.target_logit[col]
    for index in range(job.slices):  # in the backward pass `largest` never moves, and so nothing decays
        part = _sums_at(job, block * job.slices + index)
        for col in range(LOGIT_COLS):
            decay[col] = exp(<double>part.largest[col] - largest[col])
            joined.total[col] = (joined.total[col] if index else 0) + part.total[col] * decay[col]
        if job.with_rows:
            kernels.scale_columns(_rows_of(part), job.held.cols, LOGIT_COLS, decay)
            if index:
                activations.add(_rows_of(joined), _rows_of(part), job.held.cols * LOGIT_COLS)
    memcpy(joined.largest, largest, sizeof(largest))
    _finish(job, block * LOGIT_COLS, joined, _scratch_of(job, worker).held)


cdef void _finish(const Job* job, int64_t first, Sums* sums, float* turned) noexcept nogil:
    """Stores the results of the block that starts at `first`."""
    cdef int64_t count = min(job.held.rows - first, <int64_t>LOGIT_COLS), col, place
    cdef float factors[LOGIT_COLS]
    cdef float target_weight
    cdef double gap, total
    for col in range(LOGIT_COLS):
        factors[col] = job.scale
    for col in range(count):
        if not job.backward:
            place, gap = job.places[first + col], <double>sums.largest[col] - sums.target_logit[col]
            total = sums.total[col] + exp(-gap)
            job.losses[first + col] = gap + log(total)
            _statistic(job, LARGEST)[place] = sums.largest[col]
            _statistic(job, INVERSE)[place] = 1 / total
            _statistic(job, MISS)[place] = sums.total[col] / total
            factors[col] = job.scale / total
        elif job.with_totals:
            job.grad_bias[first + col] = sums.total[col]
    if not job.with_rows:
        return
    kernels.scale_columns(_rows_of(sums), job.held.cols, LOGIT_COLS, factors)
    cdef Matrix out = transposed(float_matrix(_rows_of(sums), job.held.cols, count, LOGIT_COLS))
    gemm.pack(&out, Panels(turned, job.width, 0))
    if job.backward:
        out = block_of(&job.out, first, count, 0, job.out.cols)
        activations.finish(turned, job.width, NULL, IDENTITY, &out, NULL)
        return
    for col in range(count):
        place = job.places[first + col]
        target_weight = -job.scale * _statistic(job, MISS)[place]
        kernels.add_rows(turned + col * job.width, &job.streamed, job.targets + first + col, &target_weight, 1)
        out = block_of(&job.out, place, 1, 0, job.out.cols)
        activations.finish(turned + col * job.width, 0, NULL, IDENTITY, &out, NULL)


cdef void _add_kept_tiles(void* context, int64_t index, int worker) noexcept nogil:
    """Adds the held rows to the slopes of one tile of items."""
    cdef const Job* job = <Job*>context
    cdef int64_t first_item = index * TILE_ROWS, features = job.held.cols, block, first, count, cols, col, row
    cdef int64_t items = min(job.streamed.rows - first_item, <int64_t>TILE_ROWS)
    cdef float factors[LOGIT_COLS]
    cdef KeptTile* kept
    cdef float* tile
    cdef Words weights
    cdef TileRunner runner
    start_runner(&runner, gemm, word_format(gemm, job.held.dtype))
    for block in range(ceil_div(job.held.rows, LOGIT_COLS)):
        kept, first = _kept_tile(job, block, index), block * LOGIT_COLS
        tile, count = kept.weights, min(job.held.rows - first, <int64_t>LOGIT_COLS)
        cols = round_up(count, gemm.lanes)
        kernels.exponentiate(Logits(&kept.largest[0], 1, cols, 1, NULL), job.largest + first, factors)
        kernels.scale_columns(factors, 1, cols, job.factors + first)
        kernels.scale_columns(tile, items, cols, factors)
        for col in range(count):
            row = job.targets[first + col] - first_item
            if <size_t>row < <size_t>items:
                tile[row * LOGIT_COLS + col] = job.target_weights[first + col]
        weights = Words(tile, LOGIT_COLS, 1)
        if runner.tiles.format != FLOAT_WORDS:
            weights = pack_rows(&runner, float_matrix(tile, items, count, LOGIT_COLS),
                                _scratch_of(job, worker).paired_tile, LOGIT_COLS)
        forget_wants(&runner)
        want(&runner, float_matrix(kept + 1, 1, sizeof(KeptTile) // 4, 0))
        pace_fetching(&runner, items * count * features)
        multiply(&runner, weights, items, from_step(&runner, job.packed_rows, first), features, count,
                 job.weight_slopes + first_item * features, features, True)


cdef int _team_for(const Job* job, int64_t tasks) except -1:
    cdef double steps = <double>job.held.rows * (job.streamed.rows + 16) * (job.width + 16)
    return min(<int64_t>team_size(steps, STEPS_PER_THREAD), tasks)


cdef int _run(Job* job) except -1:
    cdef int64_t blocks = ceil_div(job.held.rows, LOGIT_COLS)
    if not blocks:
        return 0
    job.slices = max(min(TASKS_TO_FEED_THREADS // blocks, job.streamed.rows // FEWEST_SLICE_ROWS), 1)
    cdef int64_t tasks = blocks * job.slices
    cdef int team = _team_for(job, tasks)
    job.sums_bytes = sizeof(Sums) + 4 * LOGIT_COLS * job.held.cols * job.with_rows
    job.scratch_floats = (<int>LOGIT_COLS + <int>TILE_ROWS) * job.width + 2 * <int>TILE_ROWS * <int>LOGIT_COLS
    cdef Block sums = new_block(job.sums_bytes * (tasks if job.slices > 1 else team))
    cdef Block scratch = new_block(4 * team * job.scratch_floats)
    job.sums, job.scratch = sums.data, <float*>scratch.data
    with nogil:
        for_each(_stream, job, tasks, team)
        if job.slices > 1:
            for_each(_join_slices, job, blocks, team)
    return 0


cdef Block _weigh_by(Job* job, int64_t count, const float* grads, int64_t grads_stride):
    """Sets what turns each counted row's logits into their gradient, given the gradients of the rows' losses."""
    cdef int64_t room = round_up(count, LOGIT_COLS), row, place
    cdef Block memory = new_block(12 * room)
    memset(memory.data, 0, 12 * room)
    job.largest = <float*>memory.data
    job.factors, job.target_weights = job.largest + room, job.largest + 2 * room
    for row in range(count):
        place = job.places[row]
        job.largest[row] = _statistic(job, LARGEST)[place]
        job.factors[row] = grads[place * grads_stride] * _statistic(job, INVERSE)[place]
        job.target_weights[row] = -grads[place * grads_stride] * _statistic(job, MISS)[place]
    return memory


cdef int _run_keeping_tiles(const Job* whole, float loss_weight) except -1:
    """The forward pass, which also adds the result's gradient by the items to `weight_slopes`."""
    cdef int64_t tiles = ceil_div(whole.streamed.rows, TILE_ROWS), first = 0
    cdef int64_t blocks = min(safe_div(KEPT_BYTES, tiles * sizeof(KeptTile)), ceil_div(whole.held.rows, LOGIT_COLS))
    cdef Block kept = new_block(blocks * tiles * sizeof(KeptTile))
    cdef Block packed = new_block(4 * blocks * LOGIT_COLS * whole.width), scratch
    cdef Job job = whole[0]
    cdef TileRunner runner
    cdef float factor = job.scale * loss_weight
    cdef int team
    start_runner(&runner, gemm, word_format(gemm, job.held.dtype))
    job.kept = <KeptTile*>kept.data
    while first < whole.held.rows:
        job.held = _rows_from(&whole.held, first, blocks * LOGIT_COLS, whole.held.rows)
        job.places, job.targets, job.losses = whole.places + first, whole.targets + first, whole.losses + first
        _run(&job)
        _factors = _weigh_by(&job, job.held.rows, &factor, 0)
        job.packed_rows = pack_columns(&runner, job.held, <float*>packed.data, job.width)
        team = _team_for(&job, tiles)
        scratch = new_block(4 * team * job.scratch_floats)
        job.scratch = <float*>scratch.data
        with nogil:
            for_each_static(_add_kept_tiles, &job, tiles, team)
        first += job.held.rows
    return 0


cdef Block _float_copy(Matrix vector, int64_t count):
    """In whole vectors, and zeros where `vector` ends."""
    cdef int64_t width = round_up(count + 1, gemm.lanes)
    cdef Block copy = new_block(4 * width)
    memset(copy.data, 0, 4 * width)
    gemm.pack(&vector, Panels(<float*>copy.data, width, 0))
    return copy


cdef Block _drop_ignored_rows(Job* job, int64_t* targets):
    """Leaves the rows that count in `held`, with their targets and places."""
    cdef Matrix x = job.held
    cdef int64_t row, count = 0, row_bytes = x.cols * x.itemsize
    for row in range(x.rows):
        count += targets[row] >= 0
    cdef bint copies = count < x.rows
    cdef Block memory = new_block(8 * count + copies * count * row_bytes)
    cdef int64_t* places = <int64_t*>memory.data
    if copies:
        job.held = Matrix(<char*>(places + count), x.dtype, x.itemsize, count, x.cols, x.cols, 1)
    count = 0
    for row in range(x.rows):
        if targets[row] >= 0:
            if copies:
                memcpy(job.held.data + count * row_bytes, block_of(&x, row, 1, 0, 0).data, row_bytes)
            places[count], targets[count] = row, targets[row]
            count += 1
    job.places, job.targets = places, targets
    return memory


cdef tuple _describe(Job* job, x, weight, bias, targets, double scale, int64_t ignore_index, int64_t* all_rows):
    """The job as the forward pass has it. Returns what must stay alive while it is in use."""
    cdef Matrix biases = float_matrix(NULL, 0, 0, 0)
    cdef View ids
    memset(job, 0, sizeof(Job))
    x, weight = float_rows(x, 2, &job.held), float_rows(weight, 2, &job.streamed)
    check_same_dtype(job.held.dtype, job.streamed.dtype)
    if job.held.cols != job.streamed.cols:
        refuse_shapes(x, weight)
    if bias is not None:
        bias = float_rows(bias, 1, &biases)
        if biases.cols != job.streamed.rows:
            refuse_shapes(weight, bias)
    copied = copy_ids("targets", targets, 1, job.streamed.rows, ignore_index, &ids)
    if ids.size != job.held.rows:
        refuse_shapes(x, targets)
    cdef Block widened = _float_copy(biases, job.streamed.rows)
    job.bias, job.scale, all_rows[0] = <float*>widened.data, scale, ids.size
    job.width = round_up(job.held.cols + 1, gemm.lanes)
    return x, weight, copied, widened, _drop_ignored_rows(job, <int64_t*>ids.data)


cdef object _new_matrix(object like, int64_t rows, int64_t cols, int dtype, int itemsize, Matrix* out):
    cdef int64_t[2] shape = [rows, cols]
    out[0] = Matrix(NULL, dtype, itemsize, rows, cols, cols, 1)
    return empty(like, 2, shape, dtype, &out.data)


def linear_cross_entropy(x, weight, bias, targets, double scale, int64_t ignore_index, str reduction, bint for_x,
                         bint for_weight):
    cdef Job job
    cdef Matrix by_item
    cdef int64_t rows, row
    cdef float* results
    cdef bint each = reduction == "none", mean = reduction == "mean"
    _held = _describe(&job, x, weight, bias, targets, scale, ignore_index, &rows)
    cdef int64_t count = job.held.rows
    cdef float loss_weight = 1.0 / count if mean else 1
    loss = empty(x, each, &rows, FLOAT32, <char**>&results)
    slopes = _new_matrix(x, rows if for_x else 0, job.held.cols, FLOAT32, 4, &job.out)
    weight_slopes = _new_matrix(x, job.streamed.rows if for_weight else 0, job.held.cols, FLOAT32, 4, &by_item)
    statistics = _new_matrix(x, STATISTICS, rows, FLOAT32, 4, &job.statistics)
    memset(job.statistics.data, 0, 4 * STATISTICS * rows)
    memset(by_item.data, 0, 4 * by_item.rows * by_item.cols)
    if count < rows:
        memset(results, 0, 4 * rows * each)
        memset(job.out.data, 0, 4 * job.out.rows * job.out.cols)
    cdef Block losses = new_block(8 * count)
    job.losses, job.with_rows, job.weight_slopes = <double*>losses.data, for_x, <float*>by_item.data
    if for_weight and count:
        _run_keeping_tiles(&job, loss_weight)
    else:
        _run(&job)
    cdef double total = 0
    for row in range(count):
        total += job.losses[row]
        _statistic(&job, LOSS_WEIGHT)[job.places[row]] = loss_weight
        if each:
            results[job.places[row]] = job.losses[row]
    if not each:
        results[0] = total / count if mean else total
    return loss, slopes, weight_slopes, statistics


def linear_cross_entropy_backward(grad, x, weight, bias, targets, statistics, double scale, int64_t ignore_index,
                                  bint for_weight, bint for_bias):
    cdef Job job
    cdef Matrix grads
    cdef int64_t rows
    _held = _describe(&job, x, weight, bias, targets, scale, ignore_index, &rows)
    grad, statistics = float_rows(grad, 1, &grads), float_rows(statistics, 2, &job.statistics)
    check_same_dtype(grads.dtype, FLOAT32)
    check_same_dtype(job.statistics.dtype, FLOAT32)
    if grads.cols != rows or job.statistics.cols != rows or job.statistics.rows != STATISTICS:
        refuse_shapes(grad, statistics)
    job.held, job.streamed = job.streamed, job.held
    job.backward, job.with_rows, job.with_totals = True, for_weight, for_bias
    _factors = _weigh_by(&job, job.streamed.rows, <float*>grads.data, 1)
    grad_weight = grad_bias = None
    if for_weight:
        grad_weight = _new_matrix(x, job.held.rows, job.held.cols, job.held.dtype, job.held.itemsize, &job.out)
    if for_bias:
        grad_bias = empty(x, 1, &job.held.rows, FLOAT32, <char**>&job.grad_bias)
    _run(&job)
    return grad_weight, grad_bias
