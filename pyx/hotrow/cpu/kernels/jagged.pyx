"""Moving runs of rows between jagged and dense form, as they are or with one elementwise operation.

A sequence's rows are adjacent on both sides, so a run is plain bytes: the width of a row and the dtype of a copy do not
matter. Short runs, as with one value per row, are written without a branch on their length: whole vectors are read past
the run's end, spliced with the padding, and stored past its end too, where the next run overwrites them.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from hotrow.cpu.kernels.jagged_columns cimport dot_sequences, scale_sequences
from hotrow.cpu.kernels.jagged_reduce cimport reduce_sequences, route_to_largest
from hotrow.cpu.kernels.simd cimport (
    LANES, prefetch_l2, vadd, vec, vload, vload_as, vload_up_to, vmul, vstore, vstore_as, vzero,
)
from hotrow.cpu.kernels.simd_stream cimport VECTOR_BYTES, stream_fence, vsplice, vwrite
from hotrow.cpu.runtime.dtypes cimport BFLOAT16, FLOAT16, FLOAT32, dtype_bytes
from hotrow.cpu.runtime.rounding cimport clamp, round_up


cdef enum:
    CPU_LINE = 64
    CHAINS = 4
    LOOKAHEAD = 8192
    BYTES = -1  # in place of a dtype


cdef struct Run:
    # In bytes: the first three in the output, and then where it starts in `source` and in `other`.
    int64_t start
    int64_t size
    int64_t filled
    int64_t source
    int64_t jagged

cdef struct Lookahead:
    # The processor's own prefetcher loses its way at the end of each run, so reads are announced `distance` bytes
    # early: in the run itself, and from byte `turn` on in the next one.
    int64_t turn
    const char* within
    const char* beyond


cdef inline Lookahead lookahead(const char* source, int64_t size, const char* following) noexcept nogil:
    cdef int64_t distance = min(size, LOOKAHEAD)
    return Lookahead(size - distance, source + distance, following - (size - distance))


cdef inline void look(const Lookahead* ahead, int64_t at) noexcept nogil:
    prefetch_l2((ahead.within if at < ahead.turn else ahead.beyond) + at)


cdef inline void put_vector(char* out, const char* source, int64_t at, const Lookahead* ahead, bint repeats,
                            bint stream) noexcept nogil:
    if not repeats:
        look(ahead, at)
    vwrite(out + at, 0, vload(<const float*>(source if repeats else source + at)), LANES, FLOAT32, stream)


cdef inline void put(char* out, const char* source, int64_t size, const char* following, bint repeats,
                     bint stream) noexcept nogil:
    """Copies `size` bytes. If it `repeats`, the source is one vector that looks the same from every element."""
    cdef int64_t at = -<uintptr_t>out % CPU_LINE
    cdef Lookahead ahead = lookahead(source, size, following)
    if size < VECTOR_BYTES:
        memcpy(out, source, size)
    elif stream and size >= 4 * CPU_LINE:
        # No CPU cache line may get both kinds of store.
        if at:
            memcpy(out, source, at)
        while at < size - <int64_t>(<uintptr_t>(out + size) % CPU_LINE):
            put_vector(out, source, at, &ahead, repeats, True)
            at += VECTOR_BYTES
        if at < size:
            memcpy(out + at, source if repeats else source + at, size - at)
    else:
        put_vector(out, source, 0, &ahead, repeats, False)
        at = <int>VECTOR_BYTES - <uintptr_t>out % <int>VECTOR_BYTES
        while at + VECTOR_BYTES < size:
            put_vector(out, source, at, &ahead, repeats, False)
            at += VECTOR_BYTES
        put_vector(out, source, size - <int>VECTOR_BYTES, &ahead, repeats, False)


cdef void copy(char* out, const char* source, int64_t size, const char* following, bint stream) noexcept nogil:
    put(out, source, size, following, False, stream)


cdef void write_padding(const Runs* runs, int64_t begin, int64_t end) noexcept nogil:
    cdef char pattern[PATTERN_BYTES]
    cdef int64_t at
    if not runs.odd_padding_bytes:
        memcpy(pattern, runs.padding, PATTERN_BYTES)  # which no store can then change
        put(runs.out + begin, pattern, end - begin, pattern, True, runs.stream)
    else:
        for at in range(begin, end):
            runs.out[at] = runs.padding[at % runs.odd_padding_bytes]


cdef inline void combine_vector(int operation, int dtype, char* out, const char* a, const char* b, int64_t at,
                                int count, bint stream) noexcept nogil:
    cdef vec x = vload_up_to(a, at, count, dtype), y = vload_up_to(b, at, count, dtype)
    vwrite(out, at, vadd(x, y) if operation == ADD else vmul(x, y), count, dtype, stream)


cdef inline void combine_as(int dtype, const Runs* runs, char* out, const char* a, const char* b, int64_t size,
                            const char* following) noexcept nogil:
    cdef int operation = runs.operation
    cdef bint stream = runs.stream and runs.row_bytes % CPU_LINE == 0
    cdef int64_t at = 0, count = size // dtype_bytes(dtype)
    cdef Lookahead ahead = lookahead(a, size, following)
    while at + LANES <= count:
        look(&ahead, at * dtype_bytes(dtype))
        prefetch_l2(b + at * dtype_bytes(dtype) + <int>LOOKAHEAD)
        combine_vector(operation, dtype, out, a, b, at, LANES, stream)
        at += LANES
    if at < count:
        combine_vector(operation, dtype, out, a, b, at, count - at, False)


cdef void combine(const Runs* runs, char* out, const char* a, const char* b, int64_t size,
                  const char* following) noexcept nogil:
    if runs.dtype == FLOAT32:
        combine_as(FLOAT32, runs, out, a, b, size, following)
    elif runs.dtype == BFLOAT16:
        combine_as(BFLOAT16, runs, out, a, b, size, following)
    else:
        combine_as(FLOAT16, runs, out, a, b, size, following)


cdef void write_run(const Runs* runs, int64_t source, int64_t jagged, int64_t begin, int64_t filled, int64_t end,
                    const char* following) noexcept nogil:
    """Writes the bytes [begin, filled) from the operands, then pads up to `end`.

    `source` and `jagged` are how many bytes further on than the output the run lies in `source` and in `other`.
    """
    if begin < filled and runs.operation == COPY:
        copy(runs.out + begin, runs.source + (source + begin), filled - begin, following, runs.stream)
    elif begin < filled:
        combine(runs, runs.out + begin, runs.source + (source + begin), runs.other + (jagged + begin), filled - begin,
                following)
    if filled < end and runs.operation == ADD:
        copy(runs.out + filled, runs.other + (jagged + filled), end - filled, runs.other + (jagged + end), runs.stream)
    elif filled < end:
        write_padding(runs, filled, end)


cdef inline int64_t source_of(bint to_dense, const Runs* runs, int64_t run) noexcept nogil:
    if to_dense:
        return runs.begins[run] * runs.row_bytes
    return run * runs.stride if runs.places == NULL else runs.places[run]


cdef inline Run run_at(bint to_dense, const Runs* runs, int64_t index) noexcept nogil:
    cdef int64_t jagged = runs.begins[index] * runs.row_bytes, size = runs.ends[index] * runs.row_bytes - jagged
    cdef Run run = Run(jagged, size, min(size, runs.dense_bytes), source_of(to_dense, runs, index), jagged)
    if to_dense:
        run.start, run.size = index * runs.dense_bytes, runs.dense_bytes
    return run


cdef inline void write_short_run(const Runs* runs, int dtype, Run run, int64_t span, vec padding) noexcept nogil:
    """Writes `span` bytes. `dtype` is that of the arithmetic, or BYTES for a copy."""
    cdef const char* source = runs.source + run.source
    cdef char* out = runs.out + run.start
    cdef int64_t at = 0
    cdef vec a, b
    while at < span:
        if dtype == BYTES:
            vstore(<float*>(out + at), vsplice(vload(<const float*>(source + at)), padding, run.filled - at))
            at += VECTOR_BYTES
        else:
            a, b = vload_as(source + at, 0, dtype), vload_as(runs.other + run.jagged + at, 0, dtype)
            a = vadd(a, b) if runs.operation == ADD else vmul(a, b)
            vstore_as(out + at, 0, vsplice(a, vzero(), (run.filled - at) * (4 // dtype_bytes(dtype))), dtype)
            at += LANES * dtype_bytes(dtype)


cdef inline int64_t write_short_runs(bint to_dense, int dtype, const Runs* runs, int64_t index, int64_t end,
                                     int64_t span) noexcept nogil:
    """Returns the first run that is not short, or too near an end. With no call in it, the loop keeps its registers."""
    # A sum is not padded with zeros, so one whose dense operand ends early takes the long way.
    cdef int64_t longest = min(span, runs.dense_bytes) if runs.operation == ADD else span
    cdef vec padding = vload(<const float*>runs.padding)
    cdef Run run = run_at(to_dense, runs, index)
    while run.size <= longest and run.start < end - span and 0 <= run.source <= runs.source_bytes - span:
        write_short_run(runs, dtype, run, span, padding)
        index += 1
        run = run_at(to_dense, runs, index)
    return index


cdef inline void write_in_direction(bint to_dense, int dtype, const Runs* shared, int64_t index, int64_t begin,
                                    int64_t end) noexcept nogil:
    cdef Runs runs = shared[0]
    cdef int64_t step = VECTOR_BYTES if dtype == BYTES else LANES * dtype_bytes(dtype)
    cdef int64_t span = round_up(runs.short_bytes, step), done = begin, filled
    cdef Run run
    while done < end:
        run = run_at(to_dense, &runs, index)
        begin, done = max(run.start, done), min(run.start + run.size, end)
        filled = begin if run.source < 0 else clamp(run.start + run.filled, begin, end)
        index += done < end
        write_run(shared, run.source - run.start, run.jagged - run.start, begin, filled, done,
                  runs.source + source_of(to_dense, &runs, index))
        if done < end and span == step:
            index = write_short_runs(to_dense, dtype, &runs, index, end, step)
        elif done < end and span:
            index = write_short_runs(to_dense, dtype, &runs, index, end, span)


cdef inline void write_as(int dtype, const Runs* runs, int64_t first, int64_t begin, int64_t end) noexcept nogil:
    if runs.to_dense:
        write_in_direction(True, dtype, runs, first, begin, end)
    else:
        write_in_direction(False, dtype, runs, first, begin, end)


cdef void write_runs(const Runs* runs, int64_t first, int64_t begin, int64_t end) noexcept nogil:
    if runs.operation == COPY:
        write_as(BYTES, runs, first, begin, end)
    elif runs.dtype == FLOAT32:
        write_as(FLOAT32, runs, first, begin, end)
    elif runs.dtype == BFLOAT16:
        write_as(BFLOAT16, runs, first, begin, end)
    else:
        write_as(FLOAT16, runs, first, begin, end)
    if runs.stream:
        stream_fence()


cdef inline void add_vectors(int dtype, char* out, const char* source, const int64_t* places, int64_t count,
                             int64_t at, int vectors, int lanes) noexcept nogil:
    cdef vec sums[CHAINS]
    cdef int64_t k
    cdef int v
    for v in range(vectors):
        sums[v] = vzero()
    for k in range(count):
        for v in range(vectors):
            sums[v] = vadd(sums[v], vload_up_to(source, places[k] + at + v * LANES, lanes, dtype))
    for v in range(vectors):
        vwrite(out, at + v * LANES, sums[v], lanes, dtype, False)


cdef inline void add_runs_as(int dtype, char* out, const char* source, const int64_t* places, int64_t count,
                             int64_t at, int64_t end) noexcept nogil:
    while at + CHAINS * LANES <= end:
        add_vectors(dtype, out, source, places, count, at, CHAINS, LANES)
        at += CHAINS * LANES
    while at < end:
        add_vectors(dtype, out, source, places, count, at, 1, min(end - at, LANES))
        at += LANES


cdef void add_runs(char* out, const char* source, const int64_t* places, int64_t count, int64_t begin, int64_t end,
                   int dtype) noexcept nogil:
    if dtype == FLOAT32:
        add_runs_as(FLOAT32, out, source, places, count, begin, end)
    elif dtype == BFLOAT16:
        add_runs_as(BFLOAT16, out, source, places, count, begin, end)
    else:
        add_runs_as(FLOAT16, out, source, places, count, begin, end)


cdef Kernels kernels = Kernels(write_runs, add_runs, reduce_sequences, route_to_largest, scale_sequences, dot_sequences)
table = PyCapsule_New(&kernels, NULL, NULL)
