"""Points each id of a query at its bag's gradient.

A gradient is used where it lies, unless it needs converting or dividing for a mean, or will be read many times: one
feature's columns of a wide matrix may fall into few cache sets, while a packed copy stays in L2.

The same pass screens the gradients for large values. It reads a joined one in the order of its memory, which is several
times as fast as feature by feature.
"""

from libc.stdint cimport int64_t

from hotrow.cpu.embeddings.portions cimport for_each_in_portions
from hotrow.cpu.embeddings.queries cimport (
    Cut, QueryView, Slice, Window, id_count, joined_shape, output_rows, spec_of, split_window,
)
from hotrow.cpu.embeddings.specs cimport POOL_MEAN
from hotrow.cpu.kernels.update cimport UpdateKernels
from hotrow.cpu.runtime.arrays cimport rows
from hotrow.cpu.runtime.dtypes cimport FLOAT32, dtype_bytes
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport portion_start, round_up
from hotrow.cpu.runtime.views cimport Matrix


cdef extern from * nogil:
    void __builtin_prefetch(const void* memory)

cdef enum:
    READS_WORTH_PACKING = 4
    CROWDING_WORTH_PACKING = 16  # a feature's columns fall into no more than one cache set in so many
    ROWS_AHEAD = 8
    AT_ONCE = 8

cdef struct Job:
    const QueryView* query
    Cut cut
    const Window* windows
    float** packed  # for each feature, or NULL
    const float** sources
    float limit
    bint joined
    int64_t shape[2]  # if joined
    bint harmless

cdef const UpdateKernels* kernels = <const UpdateKernels*>load_kernels("update")


cdef class Sources:
    pass


cdef inline float _inverse_count(const int64_t* ids, int64_t begin, int64_t end) noexcept nogil:
    cdef int64_t position, items = 0
    for position in range(begin, end):
        items += ids[position] >= 0
    return <float>1 / <float>max(items, 1)


cdef void _locate_slice(const Job* job, Slice piece) noexcept nogil:
    cdef Window window = job.windows[piece.feature]
    cdef float* packed = job.packed[piece.feature]
    cdef const float** sources = job.sources
    cdef bint mean = job.query.features[piece.feature].pooling == POOL_MEAN
    cdef int64_t row, offset, stop, position = piece.begin, dim = spec_of(job.query, piece.feature).dim
    cdef int64_t last_overrun = piece.end - AT_ONCE if piece.end - piece.begin > piece.count else -1
    cdef const char* source
    for row in range(piece.first, piece.first + piece.count):
        stop = piece.offsets[row - piece.first + 1] if piece.offsets else position + 1
        source = window.data + row * window.stride * dtype_bytes(window.dtype)
        if packed:
            if row + ROWS_AHEAD < piece.first + piece.count:
                for offset in range(0, min(dim * dtype_bytes(window.dtype), <int64_t>1024), 64):
                    __builtin_prefetch(source + ROWS_AHEAD * window.stride * dtype_bytes(window.dtype) + offset)
            kernels.rescale(
                source, window.dtype, dim, _inverse_count(job.query.indices, position, stop) if mean else 1,
                packed + row * dim,
            )
            source = <const char*>(packed + row * dim)
        if position <= last_overrun:  # past the bag's end too, so that short bags take no branch on their length
            for offset in range(AT_ONCE):
                sources[position + offset] = <const float*>source
            position += AT_ONCE
        while position < stop:
            sources[position] = <const float*>source
            position += 1
        position = stop


cdef inline bint _rows_below(Window window, int64_t first, int64_t count, int64_t columns, float limit) noexcept nogil:
    cdef const char* data = window.data + first * window.stride * dtype_bytes(window.dtype)
    return kernels.all_below(data, window.dtype, count, columns, window.stride, limit)


cdef bint _is_harmless(const Job* job, int64_t task) noexcept nogil:
    cdef Window weights = Window(<char*>job.query.weights, 1, FLOAT32)
    cdef int64_t number, dim, first = portion_start(job.shape[0], job.cut.tasks, task)
    cdef int64_t count = portion_start(job.shape[0], job.cut.tasks, task + 1) - first
    cdef bint harmless = not job.joined or _rows_below(job.windows[0], first, count, job.shape[1], job.limit)
    cdef Slice piece
    for number in range(job.cut.task_starts[task], job.cut.task_starts[task + 1]):
        piece = job.cut.slices[number]
        if not job.joined:
            dim = spec_of(job.query, piece.feature).dim
            harmless &= _rows_below(job.windows[piece.feature], piece.first, piece.count, dim, job.limit)
        if weights.data:
            harmless &= _rows_below(weights, piece.begin, piece.end - piece.begin, 1, job.limit)
    return harmless


cdef void _locate(void* given, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>given
    cdef int64_t number
    if job.limit > 0 and not _is_harmless(job, task):
        job.harmless = False
    for number in range(job.cut.task_starts[task], job.cut.task_starts[task + 1]):
        _locate_slice(job, job.cut.slices[number])


cdef Window _window(object gradient, list held) except *:
    cdef Matrix seen
    held.append(rows(gradient, &seen))
    return Window(seen.data, seen.row_stride, seen.dtype)


cdef int64_t _packed_floats(const QueryView* query, int64_t feature, Window window) noexcept:
    cdef int64_t count = output_rows(query, feature), dim = spec_of(query, feature).dim
    cdef bint reread = id_count(query, feature) >= READS_WORTH_PACKING * count
    cdef bint crowded = window.stride & -window.stride >= CROWDING_WORTH_PACKING * dim
    if reread and crowded or window.dtype != FLOAT32 or query.features[feature].pooling == POOL_MEAN:
        return round_up(count * dim, 16)
    return 0


cdef Sources locate_gradients(const QueryView* query, Cut cut, object gradients, float limit=0):
    cdef Sources found = Sources.__new__(Sources)
    cdef Block plan = new_block(query.feature_count * (sizeof(Window) + sizeof(float*)))
    cdef Window* windows = <Window*>plan.data
    cdef float** packed = <float**>(windows + query.feature_count)
    cdef int64_t feature, floats = 0
    found.held = []
    if isinstance(gradients, list):
        for feature in range(query.feature_count):
            windows[feature] = _window((<list>gradients)[feature], found.held)
    else:
        split_window(query, _window(gradients, found.held), windows)
    for feature in range(query.feature_count):
        floats += _packed_floats(query, feature, windows[feature])
    cdef Block memory = new_block(floats * sizeof(float) + query.size * sizeof(float*))
    found.held.append(memory)
    cdef float* unused = <float*>memory.data
    for feature in range(query.feature_count):
        floats = _packed_floats(query, feature, windows[feature])
        packed[feature] = unused if floats else NULL
        unused += floats
    found.rows = <const float**>unused
    cdef Job job
    job.query, job.cut, job.windows, job.packed, job.sources = query, cut, windows, packed, found.rows
    job.limit, job.harmless, job.joined = limit, limit > 0, not isinstance(gradients, list)
    joined_shape(query, job.shape)
    with nogil:
        for_each_in_portions(_locate, &job, cut.tasks, cut.team if query.size > 1024 else 1)
    found.harmless = job.harmless
    return found
