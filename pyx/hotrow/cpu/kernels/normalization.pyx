"""LayerNorm, RMSNorm, softmax and their gradients, as one pattern: sum along the row, then map each element.

The rows of a tile are reduced together, each into its own lane, so they share the shuffles, the square root and the
division. The gradients measure the row again, which costs no memory traffic and leaves nothing to save.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.float cimport FLT_MAX
from libc.math cimport frexpf, ldexpf
from libc.stdint cimport int32_t, int64_t

from hotrow.cpu.kernels.normalization_formulas cimport (
    Factors, accumulate, centers, clear, factors_of, is_gradient, is_softmax, needs, normalized, parameter, result,
    term,
)
from hotrow.cpu.kernels.normalization_types cimport (
    LAYER_NORM, LAYER_NORM_GRAD, MOST_LANES, RMS_NORM, RMS_NORM_GRAD, SOFTMAX, SOFTMAX_GRAD, SQUARES, SUM, SUMS,
    Moments, Operands, Tile,
)
from hotrow.cpu.kernels.simd cimport (
    LANES, ivec, load_as, prefetch_l1, prefetch_l2, vadd, vdiv, vec, vfma, vlargest, vless, vload, vload_up_to, vmax,
    vmin, vmul, vneg, vselect, vsplat, vstore, vstore_part, vstore_up_to, vsum, vzero,
)
from hotrow.cpu.kernels.simd_lanes cimport iless, iload, vfold_groups, vfold_rows, vpermute, vspread
from hotrow.cpu.kernels.simd_stream cimport stream_fence, vkeep, vwrite
from hotrow.cpu.runtime.dtypes cimport BFLOAT16, FLOAT16, FLOAT32, dtype_bytes
from hotrow.cpu.runtime.rounding cimport ceil_div, round_up, round_up_pow2


cdef enum:
    MEASURE
    EMIT
    PACKED

cdef enum:
    SAFE_EXPONENT = 46  # the squares of 2^32 such values do not overflow, and beside their variance eps is nothing

cdef struct Row:
    const char* x
    const char* grad
    char* out
    float* terms
    const char* next_x
    const char* next_grad


# ---- Tiles ----

cdef inline Row row_of(int dtype, const Operands* op, const Tile* tile, int64_t index) noexcept nogil:
    """Pointers to the tile's first column."""
    cdef int64_t row = tile.row + index, size = dtype_bytes(dtype)
    cdef const char* x = op.x + row * op.x_stride + tile.col * size
    cdef const char* grad = op.grad + row * op.grad_stride + tile.col * size
    return Row(
        x, grad, op.out + (row * op.cols + tile.col) * size, tile.terms + index * round_up(tile.cols, MOST_LANES),
        x + tile.rows_ahead * op.x_stride + tile.cols_ahead * size,
        grad + tile.rows_ahead * op.grad_stride + tile.cols_ahead * size,
    )


cdef inline void fetch_ahead(int kind, int dtype, const Row* row, int64_t col) noexcept nogil:
    """Belongs in an operation's slowest pass, during which memory would otherwise idle."""
    prefetch_l2(row.next_x + col * dtype_bytes(dtype))
    if is_gradient(kind):
        prefetch_l2(row.next_grad + col * dtype_bytes(dtype))


cdef inline vec largest_in_row(int dtype, bint single, const char* x, int64_t cols) noexcept nogil:
    # Starting above -inf makes the terms of a slice that holds nothing else 0 rather than NaN.
    cdef vec even = vsplat(-FLT_MAX), odd = even
    cdef int64_t col = 0
    if single:
        return vmax(vkeep(vload_up_to(x, 0, cols, dtype), cols, even), even)
    while col + 2 * LANES <= cols:
        even = vmax(vload_up_to(x, col, LANES, dtype), even)
        odd = vmax(vload_up_to(x, col + LANES, LANES, dtype), odd)
        col += 2 * LANES
    if col + LANES <= cols:
        odd = vmax(vload_up_to(x, col, LANES, dtype), odd)
    if col < cols:
        even = vmax(vload_up_to(x, cols - LANES, LANES, dtype), even)  # seeing an element twice does no harm
    return vmax(even, odd)


cdef inline void measure_vector(int kind, int dtype, const Operands* op, const Tile* tile, const Row* row,
                                int64_t col, int count, vec shift, vec* sums) noexcept nogil:
    cdef vec d = vkeep(term(kind, vload_up_to(row.x, col, count, dtype), shift), count, vzero()), h = vzero()
    if kind == SOFTMAX:
        vstore(row.terms + col, d)
        fetch_ahead(kind, dtype, row, col)
    if is_gradient(kind):
        h = vmul(vload_up_to(row.grad, col, count, dtype), parameter(kind, dtype, op, False, tile.col + col, count))
    accumulate(sums, d, h)


cdef inline void measure_row(int kind, int dtype, bint single, const Operands* op, const Tile* tile, Row row,
                             vec shift, vec* sums) noexcept nogil:
    cdef vec odd[SUMS]
    cdef int64_t col = 0, rest = tile.cols & (<int>LANES - 1)
    cdef int which
    clear(sums)
    if single:
        measure_vector(kind, dtype, op, tile, &row, 0, tile.cols, shift, sums)
        return
    clear(odd)
    while col + 2 * LANES <= tile.cols:
        measure_vector(kind, dtype, op, tile, &row, col, LANES, shift, sums)
        measure_vector(kind, dtype, op, tile, &row, col + LANES, LANES, shift, odd)
        if op.emits_soon:
            # A store has to fetch its CPU cache line first: better now than while the next tile is fetched.
            prefetch_l1(row.out + col * dtype_bytes(dtype))
            prefetch_l1(row.out + (col + LANES) * dtype_bytes(dtype))
        col += 2 * LANES
    if tile.cols & LANES:
        measure_vector(kind, dtype, op, tile, &row, col, LANES, shift, sums)
    if rest:
        measure_vector(kind, dtype, op, tile, &row, tile.cols - rest, rest, shift, odd)
    for which in range(SUMS):
        sums[which] = vadd(sums[which], odd[which])


cdef void store_sums(float* out, const vec* rows) noexcept nogil:
    vstore(out, vfold_rows(rows, False))


cdef bint recenter(Moments* moments, const Tile* tile) noexcept nogil:
    """Shifts each row whose mean exceeds its deviation, where the variance would cancel. Tells if there were any."""
    cdef vec mean = vdiv(vload(moments.sums[<int>SUM]), vsplat(tile.cols))
    cdef vec squares = vload(moments.sums[<int>SQUARES])
    cdef vec shift = vselect(vless(squares, vmul(vmul(mean, mean), vsplat(2 * tile.cols))), mean, vzero())
    shift = vkeep(vselect(vless(vsplat(FLT_MAX), squares), mean, shift), tile.rows, vzero())
    vstore(moments.shift, shift)
    return vsum(vmul(shift, shift)) != 0


cdef inline void measure_tile(int kind, int dtype, bint single, Operands op, Tile tile,
                              Moments* moments) noexcept nogil:
    cdef vec by_row[SUMS][LANES]
    cdef vec sums[SUMS]
    cdef int64_t index
    cdef int which, attempt
    cdef Row row
    for index in range(tile.rows, LANES):
        for which in range(SUMS):
            if needs(kind, which):
                by_row[which][index] = vsplat(1)
    vstore(moments.shift, vzero())
    if kind == SOFTMAX:
        for index in range(tile.rows):
            by_row[<int>SUM][index] = largest_in_row(dtype, single, row_of(dtype, &op, &tile, index).x, tile.cols)
        vstore(moments.shift, vfold_rows(by_row[<int>SUM], True))
    for attempt in range(2):
        for index in range(tile.rows):
            row = row_of(dtype, &op, &tile, index)
            measure_row(kind, dtype, single, &op, &tile, row, vsplat(moments.shift[index]), sums)
            for which in range(SUMS):
                if needs(kind, which):
                    by_row[which][index] = sums[which]
        for which in range(SUMS):
            if needs(kind, which):
                store_sums(moments.sums[which], by_row[which])
            else:
                vstore(moments.sums[which], vzero())
        if attempt or not centers(kind) or not recenter(moments, &tile):
            return


cdef inline void add_to(float* sums, vec a, vec b) noexcept nogil:
    vstore(sums, vfma(a, b, vload(sums)))


cdef inline void emit_vector(int kind, int dtype, const Operands* op, const Tile* tile, const Row* row, int64_t col,
                             int count, vec shift, const Factors* f) noexcept nogil:
    cdef vec d, grad = vzero(), weight = parameter(kind, dtype, op, False, tile.col + col, count)
    if kind == SOFTMAX and tile.has_terms:
        d = vload(row.terms + col)
    else:
        d = term(kind, vload_up_to(row.x, col, count, dtype), shift)
    if is_gradient(kind):
        grad = vload_up_to(row.grad, col, count, dtype)
        if not is_softmax(kind) and tile.weight_grad != NULL:
            add_to(tile.weight_grad + col, grad, normalized(kind, d, f))
            if centers(kind):
                add_to(tile.bias_grad + col, grad, vsplat(1))
    d = result(kind, d, vmul(grad, weight), weight, parameter(kind, dtype, op, True, tile.col + col, count), f)
    vwrite(row.out, col, d, count, dtype, op.stream)
    if kind != SOFTMAX:
        fetch_ahead(kind, dtype, row, col)


cdef inline void emit_tile(int kind, int dtype, bint single, Operands op, Tile tile,
                           const Moments* moments) noexcept nogil:
    cdef vec sums[SUMS]
    cdef int which
    for which in range(SUMS):
        sums[which] = vload(moments.sums[which])
    cdef Factors by_row = factors_of(kind, &op, sums), f
    cdef int64_t index, col, rest = tile.cols if single else tile.cols & (<int>LANES - 1)
    cdef Row row
    cdef vec shift
    for index in range(tile.rows):
        row, shift, col = row_of(dtype, &op, &tile, index), vsplat(moments.shift[index]), 0
        f.mean, f.scale = vspread(&by_row.mean, index), vspread(&by_row.scale, index)
        f.grad_mean, f.grad_slope = vspread(&by_row.grad_mean, index), vspread(&by_row.grad_slope, index)
        while not single and col + LANES <= tile.cols:
            emit_vector(kind, dtype, &op, &tile, &row, col, LANES, shift, &f)
            col += LANES
        if single or rest:
            emit_vector(kind, dtype, &op, &tile, &row, col, rest, shift, &f)


# ---- Several rows to a vector ----

cdef struct Packing:
    # Each row gets a group of lanes, a power of two, within which it is reduced.
    int group
    ivec unpack  # for each lane, its element among the rows' contiguous ones; past them all for a spare lane
    ivec pack  # the reverse
    ivec column


cdef void plan_packing(int cols, Packing* packing) noexcept nogil:
    cdef int32_t unpack[LANES]
    cdef int32_t pack[LANES]
    cdef int32_t column[LANES]
    cdef int lane, group = round_up_pow2(cols)
    for lane in range(LANES):
        column[lane] = lane % group
        unpack[lane] = lane // group * cols + lane % group if lane % group < cols else LANES
        pack[lane] = lane // cols * group + lane % cols
    packing.group, packing.unpack, packing.pack, packing.column = group, iload(unpack), iload(pack), iload(column)


cdef void add_groups(float* out, vec sums, int cols, int group) noexcept nogil:
    cdef int lane
    for lane in range(LANES):
        if lane % group < cols:
            out[lane % group] += (<const float*>&sums)[lane]


cdef inline bint packed_rows(int kind, int dtype, Operands op, Tile tile) noexcept nogil:
    cdef Packing p
    plan_packing(op.cols, &p)
    cdef vec weight = vpermute(parameter(kind, dtype, &op, False, 0, op.cols), p.column)
    cdef vec bias = vpermute(parameter(kind, dtype, &op, True, 0, op.cols), p.column)
    cdef vec weight_grad = vzero(), bias_grad = vzero(), grad = vzero(), shift = vzero(), squares = vzero(), x, d
    cdef vec sums[SUMS]
    cdef Factors f
    cdef int64_t at = tile.row * op.cols, end = at + tile.rows * op.cols
    cdef int which, count, step = <int>LANES // p.group * op.cols
    cdef ivec used
    while at < end:
        count = min(step, end - at)
        used = iless(p.unpack, count)
        x = vpermute(vload_up_to(op.x, at, count, dtype), p.unpack)
        if is_gradient(kind):
            grad = vselect(used, vpermute(vload_up_to(op.grad, at, count, dtype), p.unpack), vzero())
        if kind == SOFTMAX:
            shift = vfold_groups(vselect(used, x, vsplat(-FLT_MAX)), p.group, True)
        elif centers(kind):
            shift = vmul(vfold_groups(vselect(used, x, vzero()), p.group, False), vsplat(<float>1 / op.cols))
        d = vselect(used, term(kind, x, shift), vzero())
        clear(sums)
        accumulate(sums, d, vmul(grad, weight))
        for which in range(SUMS):
            if needs(kind, which):
                sums[which] = vfold_groups(sums[which], p.group, False)
        f = factors_of(kind, &op, sums)
        squares = vadd(squares, vmul(sums[SQUARES], vzero()))
        weight_grad = vfma(grad, vselect(used, normalized(kind, d, &f), vzero()), weight_grad)
        bias_grad = vadd(bias_grad, grad)
        vwrite(op.out, at, vpermute(result(kind, d, vmul(grad, weight), weight, bias, &f), p.pack), count, dtype, False)
        at += step
    if is_gradient(kind) and not is_softmax(kind) and tile.weight_grad != NULL:
        add_groups(tile.weight_grad, weight_grad, op.cols, p.group)
        if centers(kind):
            add_groups(tile.bias_grad, bias_grad, op.cols, p.group)
    return needs(kind, SQUARES) and vsum(squares) != 0


# ---- One copy of each pass for every operation and dtype ----

cdef inline void run_tile(int step, int kind, int dtype, bint single, const Operands* op, const Tile* tile,
                          Moments* m) noexcept nogil:
    if step == MEASURE:
        measure_tile(kind, dtype, single, op[0], tile[0], m)
    else:
        emit_tile(kind, dtype, single, op[0], tile[0], m)


cdef inline bint run(int step, int kind, int dtype, const Operands* op, const Tile* tile, Moments* m) noexcept nogil:
    if step == PACKED:
        return packed_rows(kind, dtype, op[0], tile[0])
    if tile.cols <= LANES:
        # With a single vector to a row, loops along it would cost more than the arithmetic.
        run_tile(step, kind, dtype, True, op, tile, m)
    else:
        run_tile(step, kind, dtype, False, op, tile, m)
    return step == EMIT and needs(kind, SQUARES) and vsum(vmul(vload(m.sums[<int>SQUARES]), vzero())) != 0


cdef inline bint for_dtype(int step, int kind, const Operands* op, const Tile* tile, Moments* m) noexcept nogil:
    if op.dtype == FLOAT32:
        return run(step, kind, FLOAT32, op, tile, m)
    elif op.dtype == BFLOAT16:
        return run(step, kind, BFLOAT16, op, tile, m)
    else:
        return run(step, kind, FLOAT16, op, tile, m)


cdef inline bint for_kind(int step, const Operands* op, const Tile* tile, Moments* m) noexcept nogil:
    if op.kind == LAYER_NORM:
        return for_dtype(step, LAYER_NORM, op, tile, m)
    elif op.kind == RMS_NORM:
        return for_dtype(step, RMS_NORM, op, tile, m)
    elif op.kind == SOFTMAX:
        return for_dtype(step, SOFTMAX, op, tile, m)
    elif op.kind == LAYER_NORM_GRAD:
        return for_dtype(step, LAYER_NORM_GRAD, op, tile, m)
    elif op.kind == RMS_NORM_GRAD:
        return for_dtype(step, RMS_NORM_GRAD, op, tile, m)
    else:
        return for_dtype(step, SOFTMAX_GRAD, op, tile, m)


cdef void measure(const Operands* op, const Tile* tile, Moments* moments) noexcept nogil:
    for_kind(MEASURE, op, tile, moments)


cdef bint emit(const Operands* op, const Tile* tile, const Moments* moments) noexcept nogil:
    return for_kind(EMIT, op, tile, <Moments*>moments)


cdef bint packed(const Operands* op, const Tile* tile) noexcept nogil:
    return for_kind(PACKED, op, tile, NULL)


cdef void fence() noexcept nogil:
    stream_fence()


cdef void widen_all(float* out, const void* values, int64_t count, int dtype) noexcept nogil:
    cdef int64_t at = 0
    cdef int lanes
    while at < count:
        lanes = min(count - at, LANES)
        vstore_part(out + at, vload_up_to(values, at, lanes, dtype), lanes)
        at += LANES


cdef void scale_row(char* out, const char* x, int64_t cols, int dtype, float factor) noexcept nogil:
    cdef int64_t vector, at
    for vector in range(ceil_div(cols, LANES)):
        at = vector * LANES
        vstore_up_to(out, at, vmul(vload_up_to(x, at, cols - at, dtype), vsplat(factor)), cols - at, dtype)


cdef float shrink(char* out, const char* x, int64_t cols, int dtype, bint centered) noexcept nogil:
    cdef vec first = vsplat(load_as(x, 0, dtype)), low = first, high = first, values
    cdef int64_t vector, rest
    cdef int exponent = 0
    for vector in range(ceil_div(cols, LANES)):
        rest = min(cols - vector * LANES, <int64_t>LANES)
        values = vkeep(vload_up_to(x, vector * LANES, rest, dtype), rest, first)
        low, high = vmin(values, low), vmax(values, high)
    cdef float lowest = -vlargest(vneg(low)), highest = vlargest(high), factor = 1
    if max(-lowest, highest) <= FLT_MAX:
        frexpf(max(-lowest, highest), &exponent)
    if exponent > SAFE_EXPONENT:
        factor = ldexpf(1, <int>SAFE_EXPONENT - exponent)
    # What is left of a constant row is eps, which must keep its scale. Zeros do as well as any other constant.
    cdef bint vanishes = centered and factor != 1 and lowest == highest
    scale_row(out, x, cols, dtype, 0 if vanishes else factor)
    return 1 if vanishes else factor


cdef void add_up(float* out, const float* partials, int64_t count, int64_t parts, int64_t stride) noexcept nogil:
    cdef int64_t at = 0, part
    cdef vec total
    while at < count:
        total = vzero()
        for part in range(parts):
            total = vadd(total, vload(partials + part * stride + at))
        vstore_part(out + at, total, min(count - at, LANES))
        at += LANES


cdef Kernels kernels = Kernels(LANES, measure, emit, packed, fence, widen_all, shrink, scale_row, add_up)
table = PyCapsule_New(&kernels, NULL, NULL)
