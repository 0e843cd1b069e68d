"""Pools the rows of bags.

A lookup waits for memory, so the loop over ids prefetches the rows some way ahead, across the ends of bags. A bag's sum
stays in registers. Rows too wide for them take several passes over a few bags at a time: as few passes as the registers
allow, because memory is fastest in long runs.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int32_t, int64_t, uintptr_t

from hotrow.cpu.kernels.simd cimport (
    LANES, REGISTERS, isplat, ivec, vadd, vec, vfma, vless, vmax, vmul, vselect, vsplat, vsum, vzero,
)
from hotrow.cpu.kernels.simd_rows cimport (
    covered_bytes, prefetch_bytes, prefetch_cpu_line, rarely, vload_row, vstore_row,
)

from hotrow.cpu.embeddings.specs cimport (
    ROW_BFLOAT16, ROW_FLOAT16, ROW_FLOAT32, ROW_INT4, ROW_INT8, Addressing, state_at, weights_at,
)
from hotrow.cpu.runtime.rounding cimport clamp


cdef enum:
    GROUP = 8
    OVERLAPPING = 4
    MAX_GROUP = 4  # vectors of a max, each with its winners
    BYTES_AHEAD = 16384  # twice what a core has in flight from memory, since popular rows are in a cache already
    FEWEST_ROWS_AHEAD = 16  # a pass over wide rows asks for only a part of each
    USUAL_ROWS_AHEAD = 128
    MOST_ROWS_AHEAD = 256
    QUANTIZED_STATE_BYTES = 8  # the scale and the bias, which on the CPU always follow the codes
    IDS_PER_PASS = 8
    BAGS_AHEAD = 8  # for the output, whose rows are too far apart for the hardware to follow

cdef float ONE = 1


cdef inline int64_t _rows_ahead(const Bags* bags) noexcept nogil:
    """Memory idles while the last of those rows are pooled, so they are a small part of all."""
    cdef int64_t most = clamp((bags.end - bags.begin) // 16, USUAL_ROWS_AHEAD, MOST_ROWS_AHEAD)
    return clamp(BYTES_AHEAD // bags.spec.weight_bytes + 1, FEWEST_ROWS_AHEAD, most)


cdef inline int64_t _reach(int64_t size, int64_t to_state, int format) noexcept nogil:
    """The bytes to prefetch for `size` bytes of a row, whose state begins `to_state` bytes after their start.

    One span has a quantized row's state too: with two more requests for each row, narrow ones take up to twice as long.
    """
    return to_state + QUANTIZED_STATE_BYTES if format >= ROW_INT8 else covered_bytes(size, format)


cdef inline void _prefetch_row(const Bags* bags, int64_t position) noexcept nogil:
    cdef int64_t size = _reach(bags.spec.weight_bytes, bags.spec.weight_bytes, bags.spec.format)
    prefetch_bytes(weights_at(bags.addressing, bags.places[position]), size, size, True, False)


cdef void announce(const Bags* bags) noexcept nogil:
    cdef int64_t position
    for position in range(bags.begin, min(bags.end, bags.begin + _rows_ahead(bags))):
        _prefetch_row(bags, position)


cdef inline int64_t _start(const Bags* bags, int64_t bag) noexcept nogil:
    return bags.offsets[bag] if bags.offsets else bags.begin + bag


cdef inline int64_t _bytes_of(int64_t columns, int format) noexcept nogil:
    cdef int bits = 32 if format == ROW_FLOAT32 else 8 if format == ROW_INT8 else 4 if format == ROW_INT4 else 16
    return columns * bits >> 3


cdef inline int _column_of(int v, int vectors, int width) noexcept nogil:
    """The last few vectors of a wide pass overlap where `width` is short of them, so that it needs no mask."""
    return min(v * LANES, width - LANES) if vectors > GROUP and v >= vectors - OVERLAPPING else v * LANES


cdef inline void _add_group(vec* sums, int first, int vectors, int width, int tail, vec scale, const char* row,
                            const char* later_row, int format) noexcept nogil:
    """Adds up to GROUP of a row's `vectors` vectors, from the one numbered `first` on.

    A later wide row is prefetched 64 bytes at a time, since asking for all of it at once would stall the loads.
    """
    cdef int v, column
    for v in range(min(vectors - first, <int>GROUP)):
        column = _column_of(first + v, vectors, width)
        sums[v] = vfma(scale, vload_row(row, column, LANES if first + v < vectors - 1 else tail, format), sums[v])
        if vectors > GROUP and _bytes_of((first + v) * LANES, format) % 64 == 0:
            prefetch_cpu_line(<uintptr_t>later_row + _bytes_of(column, format), False)


cdef inline void _store_group(vec* sums, int first, int vectors, int width, int tail, vec bias, int64_t divisor,
                              char* out, int format) noexcept nogil:
    """Writes the sums, and clears them for the next bag."""
    cdef int v, column, count = min(vectors - first, <int>GROUP)
    for v in range(count if format >= ROW_INT8 else 0):
        sums[v] = vadd(sums[v], bias)
    if divisor > 1:
        for v in range(count):
            sums[v] = vmul(sums[v], vsplat(<float>1 / <float>divisor))
    for v in range(count):
        column = _column_of(first + v, vectors, width)
        vstore_row(out, column, sums[v], LANES if first + v < vectors - 1 else tail, ROW_FLOAT32)
        sums[v] = vzero()


cdef inline int _pool_columns(const Bags* given, int64_t first, int64_t last, int64_t column, int64_t ahead,
                              int vectors, int lanes, int format, bint plain) noexcept nogil:
    """One pass over the bags [first, last), from `column` on. Returns how many columns it took.

    It has `vectors` vectors, of which the last has at most `lanes` columns.
    """
    cdef Bags bags = given[0]  # copies, which stores cannot alias
    cdef Addressing table = bags.addressing[0]
    cdef int v, width = min(bags.spec.dim - column, <int64_t>(vectors - 1) * LANES + lanes)
    if plain and vectors <= GROUP:
        width = vectors * LANES
    elif format == ROW_INT4 and vectors > GROUP:  # every vector must begin at a byte
        width &= ~1
    cdef int tail = LANES if vectors > GROUP else width - (vectors - 1) * LANES
    cdef int64_t size = _bytes_of(width, format), prefetch_end = bags.end - ahead
    cdef const int64_t* places_ahead = bags.places + ahead
    cdef const float* weights = bags.weights if bags.weights else &ONE
    cdef int64_t bag, stop, place, items, position = _start(&bags, first)
    cdef int64_t weight_mask = -1 if bags.weights else 0, out_ahead = BAGS_AHEAD * 4 * bags.out_stride
    cdef bint straddles = not plain or table.weight_stride & 63
    cdef int64_t to_state = bags.spec.weight_bytes - _bytes_of(column, format)
    cdef int64_t reach = _reach(size, to_state, format)
    cdef int64_t unrolled = _bytes_of(vectors * LANES, format) * (vectors <= GROUP)
    cdef vec low[GROUP]  # the compiler would keep one longer array in memory
    cdef vec middle[GROUP]
    cdef vec high[GROUP]
    cdef vec scale, bias
    cdef const char* row
    cdef const char* later_row
    cdef char* out = <char*>(bags.out + first * bags.out_stride + column)
    table.weights += _bytes_of(column, format)
    for v in range(GROUP):
        low[v] = middle[v] = high[v] = vzero()
    for bag in range(first, last):
        stop = _start(&bags, bag + 1)
        items, bias = stop - position, vzero()
        if vectors <= GROUP:
            prefetch_bytes(out + out_ahead, 4 * width, 4 * vectors * LANES, lanes == LANES, False)
        while position < stop:
            place = bags.places[position]
            row = later_row = weights_at(&table, place)
            if not rarely(position >= prefetch_end):
                later_row = weights_at(&table, places_ahead[position])
                prefetch_bytes(later_row, reach, unrolled, straddles, False)
            scale = vsplat(1 if plain else weights[position & weight_mask])
            position += 1
            if rarely(place < 0):
                prefetch_bytes(later_row, size, size * (vectors > GROUP), False, False)
                items -= 1
                continue
            if format >= ROW_INT8:
                bias = vfma(scale, vsplat((<const float*>(row + to_state))[1]), bias)
                scale = vmul(scale, vsplat((<const float*>(row + to_state))[0]))
            _add_group(low, 0, vectors, width, tail, scale, row, later_row, format)
            _add_group(middle, GROUP, vectors, width, tail, scale, row, later_row, format)
            _add_group(high, 2 * GROUP, vectors, width, tail, scale, row, later_row, format)
        items = items if bags.mean else 1
        _store_group(low, 0, vectors, width, tail, bias, items, out, format)
        _store_group(middle, GROUP, vectors, width, tail, bias, items, out, format)
        _store_group(high, 2 * GROUP, vectors, width, tail, bias, items, out, format)
        out += 4 * bags.out_stride
    return width


cdef inline void _pool_as(const Bags* bags, int format, bint plain) noexcept nogil:
    """`plain` rows are whole vectors, with no weights: a shorter loop lets the core look further ahead."""
    cdef int64_t first = 0, last, column, left, dim = bags.spec.dim, ahead = _rows_ahead(bags)
    cdef int widest = REGISTERS * 3 // 4
    cdef bint one_pass = dim <= min(widest, 16) * LANES and not (format == ROW_INT4 and dim % 2 and dim > GROUP * LANES)
    while first < bags.count:
        last = bags.count if one_pass else first + 1
        while last < bags.count and _start(bags, last) - _start(bags, first) < IDS_PER_PASS:
            last += 1
        column = 0
        while column < dim:
            left = dim - column
            if left > (widest - OVERLAPPING) * LANES:
                column += _pool_columns(bags, first, last, column, ahead, widest, LANES, format, plain)
            elif left > 12 * LANES:
                column += _pool_columns(bags, first, last, column, ahead, 16, LANES, format, plain)
            elif left > 8 * LANES:
                column += _pool_columns(bags, first, last, column, ahead, 12, LANES, format, plain)
            elif left > 7 * LANES:
                column += _pool_columns(bags, first, last, column, ahead, 8, LANES, format, plain)
            elif left > 6 * LANES:
                column += _pool_columns(bags, first, last, column, ahead, 7, LANES, format, plain)
            elif left > 5 * LANES:
                column += _pool_columns(bags, first, last, column, ahead, 6, LANES, format, plain)
            elif left > 4 * LANES:
                column += _pool_columns(bags, first, last, column, ahead, 5, LANES, format, plain)
            elif left > 3 * LANES:
                column += _pool_columns(bags, first, last, column, ahead, 4, LANES, format, plain)
            elif left > 2 * LANES:
                column += _pool_columns(bags, first, last, column, ahead, 3, LANES, format, plain)
            elif left > LANES:
                column += _pool_columns(bags, first, last, column, ahead, 2, LANES, format, plain)
            elif plain or left > 4 or LANES == 4:
                column += _pool_columns(bags, first, last, column, ahead, 1, LANES, format, plain)
            else:
                column += _pool_columns(bags, first, last, column, ahead, 1, 4, format, plain)
        first = last


cdef void pool(const Bags* bags) noexcept nogil:
    cdef bint plain = bags.spec.dim % LANES == 0 and not bags.weights
    if bags.spec.format == ROW_FLOAT32 and plain:
        _pool_as(bags, ROW_FLOAT32, True)
    elif bags.spec.format == ROW_INT8 and plain:
        _pool_as(bags, ROW_INT8, True)
    elif bags.spec.format == ROW_FLOAT32:
        _pool_as(bags, ROW_FLOAT32, False)
    elif bags.spec.format == ROW_BFLOAT16:
        _pool_as(bags, ROW_BFLOAT16, False)
    elif bags.spec.format == ROW_FLOAT16:
        _pool_as(bags, ROW_FLOAT16, False)
    elif bags.spec.format == ROW_INT8:
        _pool_as(bags, ROW_INT8, False)
    else:
        _pool_as(bags, ROW_INT4, False)


cdef inline void _max_columns(const Bags* bags, int64_t bag, int64_t column, int64_t width, int64_t ahead,
                              bint gives_winners, int64_t origin, int format) noexcept nogil:
    """`width` columns of one bag, from `column` on: at most MAX_GROUP vectors."""
    cdef Addressing table = bags.addressing[0]
    cdef vec best[MAX_GROUP]
    cdef vec winners[MAX_GROUP]  # the bits of integers
    cdef vec values
    cdef ivec number
    cdef int64_t position, place
    cdef bint first = True
    cdef int v
    for v in range(MAX_GROUP):
        best[v] = winners[v] = vzero()
    for position in range(bags.offsets[bag], bags.offsets[bag + 1]):
        if column == 0 and position + ahead < bags.end:
            _prefetch_row(bags, position + ahead)
        place = bags.places[position]
        if rarely(place < 0):
            continue
        number = isplat(<int32_t>(position - origin + 1))
        for v in range(MAX_GROUP):
            if v * LANES < width:
                values = vload_row(
                    weights_at(&table, place), column + v * LANES, min(width - v * LANES, <int64_t>LANES), format
                )
                if format >= ROW_INT8:  # rounded twice, as `pool` gives a single row
                    values = vadd(vmul(values, vsplat(state_at(&table, place)[0])), vsplat(state_at(&table, place)[1]))
                if first:
                    best[v], winners[v] = values, (<vec*>&number)[0]
                else:
                    winners[v] = vselect(vless(best[v], values), (<vec*>&number)[0], winners[v])
                    best[v] = vmax(values, best[v])
        first = False
    for v in range(MAX_GROUP):
        if v * LANES < width:
            vstore_row(
                <char*>(bags.out + bag * bags.out_stride), column + v * LANES, winners[v] if gives_winners else best[v],
                min(width - v * LANES, <int64_t>LANES), ROW_FLOAT32,
            )


cdef inline void _max_as(const Bags* bags, bint gives_winners, int64_t origin, int format) noexcept nogil:
    cdef int64_t bag, column, dim = bags.spec.dim, ahead = _rows_ahead(bags)
    for bag in range(bags.count):
        column = 0
        while column + MAX_GROUP * LANES <= dim:
            _max_columns(bags, bag, column, MAX_GROUP * LANES, ahead, gives_winners, origin, format)
            column += MAX_GROUP * LANES
        if column < dim:
            _max_columns(bags, bag, column, dim - column, ahead, gives_winners, origin, format)


cdef void pool_max(const Bags* bags, bint gives_winners, int64_t origin) noexcept nogil:
    if bags.spec.format == ROW_FLOAT32:
        _max_as(bags, gives_winners, origin, ROW_FLOAT32)
    else:
        _max_as(bags, gives_winners, origin, bags.spec.format)


cdef void dot(const Bags* bags, const float** sources, float* out) noexcept nogil:
    cdef int64_t position, place, column, dim = bags.spec.dim, ahead = _rows_ahead(bags)
    cdef int count, format = bags.spec.format
    cdef const float* state
    cdef vec total, values
    for position in range(bags.begin, bags.end):
        if position + ahead < bags.end:
            _prefetch_row(bags, position + ahead)
        place = bags.places[position]
        total = vzero()
        column = 0
        while column < dim and place >= 0:
            count = min(dim - column, <int64_t>LANES)
            values = vload_row(weights_at(bags.addressing, place), column, count, format)
            if format >= ROW_INT8:
                state = state_at(bags.addressing, place)
                values = vfma(values, vsplat(state[0]), vsplat(state[1]))
            total = vfma(values, vload_row(<const char*>sources[position], column, count, ROW_FLOAT32), total)
            column += LANES
        out[position] = vsum(total)


cdef LookupKernels kernels = LookupKernels(announce, pool, pool_max, dot)
table = PyCapsule_New(&kernels, NULL, NULL)
