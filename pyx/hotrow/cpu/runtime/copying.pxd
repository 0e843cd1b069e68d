"""Copies a strided array into contiguous memory. NumPy and torch do that on one thread, and transpose slowly."""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy

from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.views cimport MAX_DIMS, View


cdef enum:
    TILE_ELEMENTS = 4096
    TRANSPOSED_COLS = 32  # CPU cache lines of the source that a tile has open at once
    ELEMENTS_PER_THREAD = 16_384

cdef struct Copy:
    # The last two axes are cut into tiles. Strides are in bytes.
    const char* source
    char* out
    int64_t itemsize
    int ndim
    int64_t* shape
    int64_t* strides
    int64_t tile_rows
    int64_t tile_cols


cdef inline void _copy_row(char* out, const char* source, int64_t count, int64_t step, int64_t size) noexcept nogil:
    cdef int64_t at
    for at in range(count):
        memcpy(out + at * size, source + at * step, size)


cdef inline void _copy_rows(Copy copy, int64_t rows, int64_t cols, int64_t size) noexcept nogil:
    cdef int64_t step = copy.strides[copy.ndim - 1]
    for _ in range(rows):
        # Constant steps let the compiler use vectors.
        if step == size and cols * size >= 64:
            memcpy(copy.out, copy.source, cols * size)
        elif step == 0:
            _copy_row(copy.out, copy.source, cols, 0, size)
        elif step == 2 * size:
            _copy_row(copy.out, copy.source, cols, 2 * size, size)
        else:
            _copy_row(copy.out, copy.source, cols, step, size)
        copy.source += copy.strides[copy.ndim - 2]
        copy.out += copy.shape[copy.ndim - 1] * size


cdef inline void _copy_tile(void* context, int64_t item, int _worker) noexcept nogil:
    cdef Copy copy = (<Copy*>context)[0]
    cdef int64_t rows = copy.shape[copy.ndim - 2], cols = copy.shape[copy.ndim - 1]
    cdef int64_t across = ceil_div(cols, copy.tile_cols), down = ceil_div(rows, copy.tile_rows)
    cdef int64_t col = item % across * copy.tile_cols, row = item // across % down * copy.tile_rows
    cdef int64_t plane = item // (across * down)
    cdef int axis
    copy.out += ((plane * rows + row) * cols + col) * copy.itemsize
    copy.source += row * copy.strides[copy.ndim - 2] + col * copy.strides[copy.ndim - 1]
    for axis in range(copy.ndim - 3, -1, -1):
        copy.source += plane % copy.shape[axis] * copy.strides[axis]
        plane //= copy.shape[axis]
    rows, cols = min(rows - row, copy.tile_rows), min(cols - col, copy.tile_cols)
    if copy.itemsize == 4:
        _copy_rows(copy, rows, cols, 4)
    elif copy.itemsize == 2:
        _copy_rows(copy, rows, cols, 2)
    elif copy.itemsize == 8:
        _copy_rows(copy, rows, cols, 8)
    else:
        _copy_rows(copy, rows, cols, copy.itemsize)


cdef inline int copy_contiguously(const View* source, char* out) except -1:
    """`source` is not empty."""
    cdef int64_t shape[MAX_DIMS + 1]
    cdef int64_t strides[MAX_DIMS + 1]
    cdef Copy copy = Copy(source.data, out, source.itemsize, 1, &shape[0], &strides[0], 0, 0)
    cdef int64_t stride
    cdef int axis
    copy.shape[0], copy.strides[0] = 1, 0
    for axis in range(source.ndim):
        stride = source.strides[axis] * source.itemsize
        if source.shape[axis] == 1:
            continue
        if copy.ndim == 1 or copy.strides[copy.ndim - 1] != stride * source.shape[axis]:  # or it extends the last axis
            copy.shape[copy.ndim] = 1
            copy.ndim += 1
        copy.shape[copy.ndim - 1] *= source.shape[axis]
        copy.strides[copy.ndim - 1] = stride
    if copy.ndim == 1:
        memcpy(out, source.data, source.itemsize)
        return 0
    cdef int64_t rows = copy.shape[copy.ndim - 2], cols = copy.shape[copy.ndim - 1]
    cdef bint transposes = 0 < llabs(copy.strides[copy.ndim - 2]) < llabs(copy.strides[copy.ndim - 1])
    copy.tile_cols = min(cols, max(<int64_t>TILE_ELEMENTS // (rows if transposes else 1), <int64_t>TRANSPOSED_COLS))
    copy.tile_rows = <int64_t>TILE_ELEMENTS // copy.tile_cols
    cdef int64_t tiles = source.size // (rows * cols) * ceil_div(rows, copy.tile_rows) * ceil_div(cols, copy.tile_cols)
    cdef int team = team_size(source.size, ELEMENTS_PER_THREAD)
    with nogil:
        for_each_static(_copy_tile, &copy, tiles, team)
    return 0
