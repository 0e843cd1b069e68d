"""Writes rows: optimizer steps, first values, and values that the caller gives.

A step sums a row's gradient into a buffer that stays in L1, or uses a lone entry where it lies, and then passes over
the row and its state once. Rows and gradients are prefetched some way ahead.

A row-wise rate ends a long chain: a sum across lanes, a root and a division. So each turn of the loop sums one row,
finds the rate of the row LAG turns older, and steps a row that is as much older again.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY, isfinite
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memset

from hotrow.cpu.kernels.simd cimport (
    LANES, first_lanes, prefetch_l1, vdiv, vec, vfma, vlane, vlargest, vload_as, vload_up_to, vmax, vmin, vmul, vneg,
    vround, vselect, vsplat, vsub, vsum, vzero,
)
from hotrow.cpu.kernels.simd_rows cimport (
    column_bits, columns_from, covered_bytes, initial_value, prefetch_bytes, rarely, round_stochastically, row_key,
    rowwise_rate, saturated, step_key, stepped_weight, vload_row, vmax_magnitude, vstore_row,
)

from hotrow.cpu.embeddings.specs cimport (
    NO_STATE, ONE_PER_ROW, ONE_PER_WEIGHT, ROW_BFLOAT16, ROW_FLOAT16, ROW_FLOAT32, ROW_INT8, TWO_PER_WEIGHT,
    Addressing, StepSpec, TableSpec, state_at, weights_at,
)
from hotrow.cpu.runtime.rounding cimport ceil_div


cdef enum:
    WIDEST = 8
    BYTES_AHEAD = 6144
    MOST_ROWS_AHEAD = 64
    ENTRIES_AHEAD = 16
    LAG = 3
    ROWS_IN_FLIGHT = 8  # a power of two above 2 * LAG


cdef inline vec _load(const float* row, int64_t column, int count) noexcept nogil:
    return vload_row(<const char*>row, column, count, ROW_FLOAT32)


cdef inline void _store(float* row, int64_t column, vec values, int count) noexcept nogil:
    vstore_row(<char*>row, column, values, count, ROW_FLOAT32)


cdef inline void _prefetch_entry(const Terms* terms, int64_t entry, int64_t end, int64_t column, int64_t columns,
                                 int64_t most_columns) noexcept nogil:
    """A later entry's gradient, and the pointer to that of a still later one."""
    if entry + 3 * ENTRIES_AHEAD < end:
        prefetch_l1(terms.sources + terms.positions[entry + 3 * ENTRIES_AHEAD])
    if entry + ENTRIES_AHEAD < end:
        prefetch_bytes(
            terms.sources[terms.positions[entry + ENTRIES_AHEAD]] + column, 4 * columns, 4 * most_columns, True, False
        )


cdef inline void _sum_columns(const Terms* terms, int64_t first, int64_t last, int64_t end, int64_t dim, int64_t column,
                              float* out, int vectors) noexcept nogil:
    cdef int v, tail = min(dim - column - (vectors - 1) * LANES, <int64_t>LANES)
    cdef int64_t entry, position
    cdef vec sums[WIDEST]
    cdef vec scale = vsplat(1)
    cdef const float* source
    for v in range(vectors):
        sums[v] = vzero()
    for entry in range(first, last):
        _prefetch_entry(terms, entry, end, column, (vectors - 1) * LANES + tail, vectors * LANES)
        position = terms.positions[entry]
        source = terms.sources[position]
        if terms.scales:
            scale = vsplat(terms.scales[position])
        for v in range(vectors):
            sums[v] = vfma(scale, _load(source, column + v * LANES, LANES if v < vectors - 1 else tail), sums[v])
    for v in range(vectors):
        _store(out, column + v * LANES, sums[v], LANES if v < vectors - 1 else tail)


cdef inline void _sum_inline(const Terms* terms, int64_t first, int64_t last, int64_t end, int64_t dim,
                             float* out) noexcept nogil:
    """Sums the entries [first, last), and prefetches later ones up to `end`."""
    cdef int64_t column = 0
    while dim - column > (WIDEST - 1) * LANES:
        _sum_columns(terms, first, last, end, dim, column, out, WIDEST)
        column += WIDEST * LANES
    if dim - column > 3 * LANES:
        _sum_columns(terms, first, last, end, dim, column, out, 4)
        column += 4 * LANES
    if dim - column > 2 * LANES:
        _sum_columns(terms, first, last, end, dim, column, out, 3)
    elif dim - column > LANES:
        _sum_columns(terms, first, last, end, dim, column, out, 2)
    elif dim > column:
        _sum_columns(terms, first, last, end, dim, column, out, 1)


cdef void _sum(const Terms* terms, int64_t first, int64_t last, int64_t end, int64_t dim, float* out) noexcept nogil:
    _sum_inline(terms, first, last, end, dim, out)


cdef void add_up(const RowRun* run, const Terms* terms, float* out) noexcept nogil:
    cdef int64_t row
    for row in range(run.count):
        _sum(terms, run.starts[row], run.starts[row + 1], run.starts[run.count], run.spec.dim, out + row * run.spec.dim)


cdef inline void _step_vector(const StepSpec* step, float rate, const float* gradient, char* weights, float* state,
                              int64_t dim, uint64_t noise, int64_t column, int count, int shape,
                              int format) noexcept nogil:
    cdef vec first = vzero(), second = vzero(), g = vmul(_load(gradient, column, count), vsplat(step.gradient_scale))
    if shape == ONE_PER_WEIGHT or shape == TWO_PER_WEIGHT:
        first = _load(state, column, count)
    if shape == TWO_PER_WEIGHT:
        second = _load(state + dim, column, count)
    cdef vec weight = vload_row(weights, column, count, format)
    weight = stepped_weight(step, shape, rate, weight, g, &first, &second, format)
    if shape == ONE_PER_WEIGHT or shape == TWO_PER_WEIGHT:
        _store(state, column, first, count)
    if shape == TWO_PER_WEIGHT:
        _store(state + dim, column, second, count)
    if format != ROW_FLOAT32:
        weight = round_stochastically(weight, column_bits(noise, columns_from(column)), format)
    vstore_row(weights, column, weight, count, format)


cdef inline float _sum_of_squares(const float* gradient, float scale, int64_t whole, int tail) noexcept nogil:
    cdef vec values, total = vzero()
    cdef int64_t column = 0
    while column < whole:
        values = vmul(_load(gradient, column, LANES), vsplat(scale))
        total = vfma(values, values, total)
        column += LANES
    if tail:
        values = vmul(_load(gradient, whole, tail), vsplat(scale))
        total = vfma(values, values, total)
    return vsum(total)


cdef bint stays_finite(const RowRun* run, const Terms* terms, float scale, float* scratch) noexcept nogil:
    cdef int64_t row, dim = run.spec.dim
    for row in range(run.count):
        _sum(terms, run.starts[row], run.starts[row + 1], run.starts[run.count], dim, scratch)
        if not isfinite(_sum_of_squares(scratch, scale, dim - dim % LANES, dim % LANES)):
            return False
    return True


cdef inline vec _magnitudes(const char* data, int64_t start, int64_t end, vec most, int dtype) noexcept nogil:
    cdef int v
    while start + WIDEST * LANES <= end:
        for v in range(WIDEST):
            most = vmax_magnitude(most, vload_as(data, start + v * LANES, dtype))
        start += WIDEST * LANES
    while start < end:
        most = vmax_magnitude(most, vload_up_to(data, start, end - start, dtype))
        start += LANES
    return most


cdef bint all_below(const char* data, int dtype, int64_t rows, int64_t columns, int64_t stride,
                    float limit) noexcept nogil:
    cdef vec most = vzero()
    cdef int64_t row
    cdef int lane
    cdef bint below = True
    if stride == columns:
        rows, columns = 1, rows * columns
    for row in range(rows):
        if dtype == ROW_FLOAT32:
            most = _magnitudes(data, row * stride, row * stride + columns, most, ROW_FLOAT32)
        else:
            most = _magnitudes(data, row * stride, row * stride + columns, most, dtype)
    for lane in range(LANES):
        below &= vlane(most, lane) < limit
    return below


cdef inline void _prefetch_row(const Addressing* table, const TableSpec* spec, int64_t place, int shape,
                               int vectors) noexcept nogil:
    cdef int64_t size = covered_bytes(spec.weight_bytes, spec.format)
    prefetch_bytes(weights_at(table, place), size, 4 * LANES * vectors or size, table.weight_stride & 63, True)
    if shape == ONE_PER_ROW:
        prefetch_bytes(state_at(table, place), 4, 4, False, True)
    elif shape != NO_STATE:
        prefetch_bytes(state_at(table, place), spec.state_bytes, spec.state_bytes, table.state_stride & 63, True)


cdef inline bint _has_place(const RowRun* run, int64_t row) noexcept nogil:
    """Whether the run has such a row, and it does not await admission."""
    return not rarely(<uint64_t>row >= <uint64_t>run.count or run.places[row] < 0)


cdef inline void _apply_as(const RowRun* given_run, const Terms* given_terms, const StepSpec* given_step,
                           float* scratch, int shape, int format, int vectors, int fixed_tail) noexcept nogil:
    """A float32 row has so many `vectors`, the last of `fixed_tail` columns: constants that unroll its loops, or 0."""
    cdef RowRun run = given_run[0]  # copies, which stores cannot alias
    cdef StepSpec step = given_step[0]
    cdef TableSpec spec = run.spec[0]
    cdef Addressing table = run.addressing[0]
    cdef Terms terms = given_terms[0]
    cdef int64_t whole = (vectors - 1 if vectors else (spec.dim - 1) // LANES) * LANES, width = whole + LANES
    cdef int tail = fixed_tail or spec.dim - whole
    spec.format = format
    if fixed_tail:
        spec.dim, spec.weight_bytes = whole + tail, 4 * (whole + tail)
    cdef int64_t turn, row, column, entry, end = run.starts[run.count]
    cdef int64_t ahead = min(BYTES_AHEAD // (spec.weight_bytes + spec.state_bytes) + 2, <int64_t>MOST_ROWS_AHEAD)
    cdef int lag = LAG if shape == ONE_PER_ROW and ROWS_IN_FLIGHT * width <= LEAST_SCRATCH else 0
    cdef int slot, last_slot = ROWS_IN_FLIGHT - 1 if lag else 0
    cdef float rate, per_column = <float>1 / <float>spec.dim
    cdef uint64_t noise = 0, noise_key = step_key(spec.key, step.number)
    cdef const float* gradients[ROWS_IN_FLIGHT]
    cdef float mean_squares[ROWS_IN_FLIGHT]
    cdef float rates[ROWS_IN_FLIGHT]
    cdef const float* gradient
    cdef char* weights
    cdef float* state
    for row in range(min(ahead, run.count)):
        _prefetch_row(&table, &spec, run.places[row], shape, vectors)
    for turn in range(run.count + 2 * lag):
        if not rarely(turn + ahead >= run.count):
            _prefetch_row(&table, &spec, run.places[turn + ahead], shape, vectors)
        if not rarely(turn >= run.count):
            slot, entry = turn & last_slot, run.starts[turn]
            gradient = scratch + slot * width
            if run.starts[turn + 1] == entry + 1 and not terms.scales:
                _prefetch_entry(&terms, entry, end, 0, spec.dim, width)
                gradient = terms.sources[terms.positions[entry]]
            elif vectors:
                _sum_columns(&terms, entry, run.starts[turn + 1], end, spec.dim, 0, <float*>gradient, vectors)
            else:
                _sum(given_terms, entry, run.starts[turn + 1], end, spec.dim, <float*>gradient)
            gradients[slot] = gradient
            if shape == ONE_PER_ROW:
                mean_squares[slot] = _sum_of_squares(gradient, step.gradient_scale, whole, tail) * per_column
        row = turn - lag
        if shape == ONE_PER_ROW and _has_place(&run, row):
            slot = row & last_slot
            rates[slot] = rowwise_rate(&step, mean_squares[slot], state_at(&table, run.places[row]))
        row -= lag
        if not _has_place(&run, row):
            continue
        weights, state = weights_at(&table, run.places[row]), state_at(&table, run.places[row])
        gradient, rate = gradients[row & last_slot], rates[row & last_slot] if shape == ONE_PER_ROW else step.rate
        if format != ROW_FLOAT32:
            noise = row_key(noise_key, run.ids[row])
        column = 0
        while column < whole:
            _step_vector(&step, rate, gradient, weights, state, spec.dim, noise, column, LANES, shape, format)
            column += LANES
        _step_vector(&step, rate, gradient, weights, state, spec.dim, noise, whole, tail, shape, format)


cdef inline void _apply_shape(const RowRun* run, const Terms* terms, const StepSpec* step, float* scratch,
                              int shape) noexcept nogil:
    cdef int64_t vectors = ceil_div(run.spec.dim, LANES)
    if run.spec.format == ROW_BFLOAT16:
        _apply_as(run, terms, step, scratch, shape, ROW_BFLOAT16, 0, 0)
    elif run.spec.format == ROW_FLOAT16:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT16, 0, 0)
    elif LANES > 4 and run.spec.dim == 4:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT32, 1, 4)
    elif LANES > 8 and run.spec.dim == 8:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT32, 1, 8)
    elif run.spec.dim == LANES:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT32, 1, LANES)
    elif vectors == 1:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT32, 1, 0)
    elif vectors == 2:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT32, 2, 0)
    elif vectors == 3:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT32, 3, 0)
    elif vectors == 4:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT32, 4, 0)
    elif vectors == 5:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT32, 5, 0)
    elif vectors == 6:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT32, 6, 0)
    elif vectors == 8:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT32, 8, 0)
    else:
        _apply_as(run, terms, step, scratch, shape, ROW_FLOAT32, 0, 0)


cdef void apply(const RowRun* run, const Terms* terms, const StepSpec* step, float* scratch) noexcept nogil:
    if step.state == NO_STATE:
        _apply_shape(run, terms, step, scratch, NO_STATE)
    elif step.state == ONE_PER_WEIGHT:
        _apply_shape(run, terms, step, scratch, ONE_PER_WEIGHT)
    elif step.state == ONE_PER_ROW:
        _apply_shape(run, terms, step, scratch, ONE_PER_ROW)
    elif step.state == TWO_PER_WEIGHT:
        _apply_shape(run, terms, step, scratch, TWO_PER_WEIGHT)


cdef inline int _lanes_at(int64_t dim, int64_t column) noexcept nogil:
    return min(dim - column, <int64_t>LANES)


cdef void rescale(const char* row, int dtype, int64_t dim, float scale, float* out) noexcept nogil:
    cdef int64_t column = 0
    cdef int count
    while column < dim:
        count = _lanes_at(dim, column)
        _store(out, column, vmul(vsplat(scale), vload_row(row, column, count, dtype)), count)
        column += LANES


cdef inline vec _given_or_initial(const TableSpec* spec, uint64_t key, const float* values,
                                  int64_t column) noexcept nogil:
    if values:
        return _load(values, column, _lanes_at(spec.dim, column))
    return initial_value(key, columns_from(column), <float>spec.init_range)


cdef void _quantize(const TableSpec* spec, uint64_t key, const float* values, uint8_t* codes,
                    float* state) noexcept nogil:
    """Spreads the codes evenly from the row's least value to its greatest."""
    cdef vec given, scaled, low = vsplat(INFINITY), high = vsplat(-INFINITY)
    cdef float top = 255 if spec.format == ROW_INT8 else 15
    cdef int64_t column = 0
    cdef int lane
    while column < spec.dim:
        given = _given_or_initial(spec, key, values, column)
        given = vselect(first_lanes(_lanes_at(spec.dim, column)), given, vsplat(vlane(given, 0)))
        low, high = vmin(given, low), vmax(given, high)
        column += LANES
    state[1] = -vlargest(vneg(low))
    state[0] = (<double>vlargest(high) - state[1]) / top
    memset(codes, 0, spec.weight_bytes)
    column = 0
    while column < spec.dim and state[0] > 0:
        scaled = vdiv(vsub(_given_or_initial(spec, key, values, column), vsplat(state[1])), vsplat(state[0]))
        scaled = vround(vmin(scaled, vsplat(top)))
        for lane in range(_lanes_at(spec.dim, column)):
            if spec.format == ROW_INT8:
                codes[column + lane] = <int>vlane(scaled, lane)
            else:
                codes[(column + lane) // 2] |= <int>vlane(scaled, lane) << lane % 2 * 4
        column += LANES


cdef void encode(const TableSpec* spec, int64_t id, const float* values, char* weights, float* state) noexcept nogil:
    cdef uint64_t key = row_key(spec.key, id)
    cdef int64_t column = 0
    cdef vec given
    if spec.format >= ROW_INT8:
        _quantize(spec, key, values, <uint8_t*>weights, state)
        return
    memset(weights + spec.weight_bytes - 2, 0, 2)  # the padding after an odd number of 16-bit weights
    while column < spec.dim:
        given = _given_or_initial(spec, key, values, column)
        if spec.format != ROW_FLOAT32:
            given = saturated(given, spec.format)
        vstore_row(weights, column, given, _lanes_at(spec.dim, column), spec.format)
        column += LANES


cdef UpdateKernels kernels = UpdateKernels(add_up, stays_finite, all_below, apply, rescale, encode)
table = PyCapsule_New(&kernels, NULL, NULL)
