"""Sums the rows of bags.

A lookup waits for memory, so the loop over ids prefetches the rows some way ahead, across the ends of bags. A bag's sum
stays in registers: up to WIDEST vectors of it, and wider rows take several passes over a few bags at a time.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from hotrow.cpu.kernels.simd cimport LANES, prefetch_l1, vadd, vec, vfma, vmul, vsplat, vsum, vzero
from hotrow.cpu.kernels.simd_rows cimport prefetch_bytes, rarely, vload_row, vstore_row

from hotrow.cpu.embeddings.specs cimport (
    ROW_BFLOAT16, ROW_FLOAT16, ROW_FLOAT32, ROW_INT4, ROW_INT8, Addressing, state_at, weights_at,
)


cdef enum:
    WIDEST = 8
    BYTES_AHEAD = 16384  # twice what a core has in flight from memory, since popular rows are in a cache already
    MOST_ROWS_AHEAD = 128
    IDS_PER_PASS = 8
    BAGS_AHEAD = 8  # for the output, whose rows are too far apart for the hardware to follow


cdef inline int64_t _rows_ahead(const Bags* bags) noexcept nogil:
    return min(BYTES_AHEAD // bags.spec.weight_bytes + 1, <int64_t>MOST_ROWS_AHEAD)


cdef inline void _prefetch(const Addressing* table, int64_t place, int64_t size, bint quantized) noexcept nogil:
    prefetch_bytes(weights_at(table, place), size, size)
    if quantized:
        prefetch_l1(state_at(table, place))


cdef void announce(const Bags* bags) noexcept nogil:
    cdef int64_t position
    for position in range(bags.begin, min(bags.end, bags.begin + _rows_ahead(bags))):
        _prefetch(bags.addressing, bags.places[position], bags.spec.weight_bytes, bags.spec.format >= ROW_INT8)


cdef inline int64_t _start(const Bags* bags, int64_t bag) noexcept nogil:
    return bags.offsets[bag] if bags.offsets else bags.begin + bag


cdef inline int64_t _bytes_of(int64_t columns, int format) noexcept nogil:
    cdef int bits = 32 if format == ROW_FLOAT32 else 8 if format == ROW_INT8 else 4 if format == ROW_INT4 else 16
    return columns * bits >> 3


cdef inline void _pool_columns(const Bags* given, int64_t first, int64_t last, int64_t column, int64_t ahead,
                               int vectors, int format, bint plain) noexcept nogil:
    """`vectors` vectors of the bags [first, last), from `column` on. The last vector may be partial."""
    cdef Bags bags = given[0]  # copies, which stores cannot alias
    cdef Addressing table = bags.addressing[0]
    cdef int tail = LANES if plain else min(bags.spec.dim - column - (vectors - 1) * LANES, <int64_t>LANES)
    cdef int64_t size = _bytes_of((vectors - 1) * LANES + tail, format), prefetch_end = bags.end - ahead
    cdef const int64_t* places_ahead = bags.places + ahead
    cdef int64_t bag, stop, place, items, position = _start(&bags, first)
    cdef vec sums[WIDEST]
    cdef vec scale, bias
    cdef const char* row
    cdef char* out
    cdef int v
    table.weights += _bytes_of(column, format)
    for bag in range(first, last):
        stop = _start(&bags, bag + 1)
        items = stop - position
        out = <char*>(bags.out + bag * bags.out_stride + column)
        prefetch_bytes(out + BAGS_AHEAD * 4 * bags.out_stride, 4 * ((vectors - 1) * LANES + tail), 4 * vectors * LANES)
        bias = vzero()
        for v in range(vectors):
            sums[v] = vzero()
        while position < stop:
            if not rarely(position >= prefetch_end):
                prefetch_bytes(weights_at(&table, places_ahead[position]), size, _bytes_of(vectors * LANES, format))
                if format >= ROW_INT8:
                    prefetch_l1(state_at(&table, places_ahead[position]))
            place = bags.places[position]
            scale = vsplat(bags.weights[position]) if not plain and bags.weights else vsplat(1)
            position += 1
            if rarely(place < 0):
                items -= 1
                continue
            if format >= ROW_INT8:
                bias = vfma(scale, vsplat(state_at(&table, place)[1]), bias)
                scale = vmul(scale, vsplat(state_at(&table, place)[0]))
            row = weights_at(&table, place)
            for v in range(vectors):
                sums[v] = vfma(scale, vload_row(row, v * LANES, LANES if v < vectors - 1 else tail, format), sums[v])
        if format >= ROW_INT8:
            for v in range(vectors):
                sums[v] = vadd(sums[v], bias)
        if bags.mean and items > 1:
            for v in range(vectors):
                sums[v] = vmul(sums[v], vsplat(<float>1 / <float>items))
        for v in range(vectors):
            vstore_row(out, v * LANES, sums[v], LANES if v < vectors - 1 else tail, ROW_FLOAT32)


cdef inline void _pool_as(const Bags* bags, int format, bint plain) noexcept nogil:
    """`plain` rows are whole vectors, with no weights: a shorter loop lets the core look further ahead."""
    cdef int64_t first = 0, last, column, vectors, dim = bags.spec.dim, ahead = _rows_ahead(bags)
    cdef bint one_pass = dim <= 4 * LANES or (WIDEST - 1) * LANES < dim <= WIDEST * LANES
    while first < bags.count:
        last = bags.count if one_pass else first + 1
        while last < bags.count and _start(bags, last) - _start(bags, first) < IDS_PER_PASS:
            last += 1
        column = 0
        while column < dim:
            vectors = (dim - column + LANES - 1) // LANES
            if vectors >= WIDEST:
                vectors = WIDEST
                _pool_columns(bags, first, last, column, ahead, WIDEST, format, plain)
            elif vectors >= 4:
                vectors = 4
                _pool_columns(bags, first, last, column, ahead, 4, format, plain)
            elif vectors == 3:
                _pool_columns(bags, first, last, column, ahead, 3, format, plain)
            elif vectors == 2:
                _pool_columns(bags, first, last, column, ahead, 2, format, plain)
            else:
                _pool_columns(bags, first, last, column, ahead, 1, format, plain)
            column += vectors * LANES
        first = last


cdef void pool(const Bags* bags) noexcept nogil:
    if bags.spec.format == ROW_FLOAT32 and bags.spec.dim % LANES == 0 and not bags.weights:
        _pool_as(bags, ROW_FLOAT32, True)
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


cdef void dot(const Bags* bags, const float** sources, float* out) noexcept nogil:
    cdef int64_t position, place, column, dim = bags.spec.dim, ahead = _rows_ahead(bags)
    cdef int count, format = bags.spec.format
    cdef const float* state
    cdef vec total, values
    for position in range(bags.begin, bags.end):
        if position + ahead < bags.end:
            _prefetch(bags.addressing, bags.places[position + ahead], bags.spec.weight_bytes, format >= ROW_INT8)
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


cdef LookupKernels kernels = LookupKernels(announce, pool, dot)
table = PyCapsule_New(&kernels, NULL, NULL)
