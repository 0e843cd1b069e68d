"""Between jagged and padded form, and the elementwise operations that mix the two.

Nested levels are resolved first, into the innermost sequence that belongs in each slot of the padded array. After that
every operation is one series of runs.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from hotrow.cpu.jagged.offsets cimport ANY_TOTAL, Offsets, checked_offsets
from hotrow.cpu.jagged.runs cimport empty_with, jagged_values, write_all
from hotrow.cpu.kernels.jagged cimport ADD, COPY, MULTIPLY, Runs
from hotrow.cpu.runtime.arrays cimport SAME_DTYPE, contiguous, empty, view
from hotrow.cpu.runtime.dtypes cimport FLOAT16, FLOAT32, INT32, INT64
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.views cimport View


cdef list _checked_levels(tuple offsets, int64_t total):
    """Each level divides the sequences of the next, and the last divides `total` rows."""
    if len(offsets) == 1:
        return [checked_offsets(offsets[0], total)]
    if not offsets:
        raise ValueError("there must be at least one level of offsets")
    cdef list levels = list(offsets)
    for depth in reversed(range(len(levels))):
        levels[depth] = checked_offsets(levels[depth], total, f"offsets[{depth}]")
        total = (<Offsets>levels[depth]).count
    return levels


@cython.final
cdef class Slots:
    """For each slot of a padded array, one step above its rows, the innermost sequence that it holds or -1."""

    cdef int64_t* sequences
    cdef int64_t count
    cdef Block memory

    def __init__(self, list levels, lengths):
        cdef Offsets level = levels[0]
        cdef int64_t length, slot, step, parent, first, children
        cdef const int64_t* parents = NULL
        self.count = level.count
        for depth in range(len(levels) - 1):
            level, length, _above = levels[depth], lengths[depth], self.memory
            self.memory = new_block(self.count * length * sizeof(int64_t))
            self.sequences = <int64_t*>self.memory.data
            for slot in range(self.count):
                parent = slot if parents == NULL else parents[slot]
                first = 0 if parent < 0 else level.starts[parent]
                children = 0 if parent < 0 else level.starts[parent + 1] - first
                for step in range(length):
                    self.sequences[slot * length + step] = first + step if step < children else -1
            self.count *= length
            parents = self.sequences


cdef object _element(object like, int dtype, object value):
    """`value` as one element of the dtype of `like`; None stands for the integer 0."""
    if type(value) is int and value == 0:
        return None
    cdef int64_t one = 1
    cdef char* data
    element = empty(like, 1, &one, SAME_DTYPE, &data)
    if dtype == FLOAT32:
        (<float*>data)[0] = value
    elif dtype == INT32:
        (<int32_t*>data)[0] = value
    elif dtype == INT64:
        (<int64_t*>data)[0] = value
    elif hasattr(element, "fill_"):
        element.fill_(value)
    else:
        element[0] = value
    return element


cdef object _second_operand(object other, Runs* runs, const View* first, int64_t total):
    cdef View second
    cdef int64_t row_bytes
    other = jagged_values(other, &second, &row_bytes)
    if second.dtype != first.dtype or second.dtype > FLOAT16 or second.shape[0] != total or row_bytes != runs.row_bytes:
        raise ValueError("the operands must have one floating dtype, and rows of one shape")
    runs.other, runs.dtype = second.data, second.dtype
    return other


cdef object _to_dense(int operation, object values, object other, object lengths, object padding, tuple offsets):
    cdef Runs runs
    cdef View source
    memset(&runs, 0, sizeof(runs))
    values = jagged_values(values, &source, &runs.row_bytes)
    cdef list levels = _checked_levels(offsets, source.shape[0])
    if operation != COPY:
        other = _second_operand(other, &runs, &source, source.shape[0])
    cdef list leading = [(<Offsets>levels[0]).count, *lengths]
    if len(leading) != len(levels) + 1:
        raise ValueError("there must be one length for each level of offsets")
    padding = _element(values, source.dtype, padding)
    out = empty_with(values, leading, &source, 1, &runs.out)
    if 0 in leading or runs.row_bytes == 0:
        return out

    cdef Offsets inner = levels[len(levels) - 1]
    cdef int64_t length = leading[len(levels)], count = inner.count, slot, sequence
    cdef int64_t* bounds
    cdef Slots slots
    runs.begins, runs.ends = inner.starts, inner.starts + 1
    if len(levels) > 1:
        slots = Slots(levels, leading[1:])
        count = slots.count
        memory = new_block(2 * count * sizeof(int64_t))
        bounds = <int64_t*>memory.data
        for slot in range(count):
            sequence = slots.sequences[slot]
            bounds[slot], bounds[count + slot] = inner.starts[max(sequence, 0)], inner.starts[sequence + 1]
        runs.begins, runs.ends = bounds, bounds + count
    runs.operation, runs.to_dense, runs.dense_bytes = operation, True, length * runs.row_bytes
    runs.source, runs.source_bytes = source.data, source.size * source.itemsize
    write_all(&runs, count, length, padding)
    return out


cdef object _dense_source(object dense, View* out, int depth):
    """Describes a padded array. With one level it is used in place if each sequence is contiguous, as in `x[:, :n]`."""
    dense = view(dense, out)
    if out.ndim <= depth:
        raise ValueError(f"dense must have at least {depth + 1} axes")
    cdef int64_t step = 1
    cdef bint in_place = depth == 1 and out.strides[0] >= 0
    cdef int axis
    for axis in range(out.ndim - 1, 0, -1):
        in_place &= out.shape[axis] == 1 or out.strides[axis] == step
        step *= out.shape[axis]
    if not in_place:
        dense = contiguous(dense, out)
        out.strides[0] = step
    return dense


cdef object _to_jagged(int operation, object dense, object other, int64_t total, tuple offsets):
    cdef Runs runs
    cdef View source
    memset(&runs, 0, sizeof(runs))
    cdef list levels = _checked_levels(offsets, total)
    cdef int depth = len(levels), axis
    cdef Offsets inner = levels[depth - 1]
    dense = _dense_source(dense, &source, depth)
    if source.shape[0] != (<Offsets>levels[0]).count:
        raise ValueError(f"dense has {source.shape[0]} sequences, but the offsets have {(<Offsets>levels[0]).count}")
    runs.row_bytes = source.itemsize
    for axis in range(depth + 1, source.ndim):
        runs.row_bytes *= source.shape[axis]
    if operation != COPY:
        other = _second_operand(other, &runs, &source, inner.total)
    out = empty_with(dense, [inner.total], &source, depth + 1, &runs.out)

    cdef int64_t slot
    cdef int64_t* places
    cdef Slots slots
    runs.operation, runs.source, runs.begins, runs.ends = operation, source.data, inner.starts, inner.starts + 1
    if source.size:
        runs.dense_bytes, runs.stride = source.shape[depth] * runs.row_bytes, source.strides[0] * source.itemsize
        runs.source_bytes = (source.shape[0] - 1) * runs.stride + source.size // source.shape[0] * source.itemsize
    if source.size and depth > 1:
        slots = Slots(levels, [source.shape[axis] for axis in range(1, depth)])
        memory = new_block(inner.count * sizeof(int64_t))
        runs.places = places = <int64_t*>memory.data
        memset(places, -1, inner.count * sizeof(int64_t))
        for slot in range(slots.count):
            if slots.sequences[slot] >= 0:
                places[slots.sequences[slot]] = slot * runs.dense_bytes
    write_all(&runs, inner.count, inner.longest, None)
    return out


def jagged_to_padded_dense(values, max_lengths, padding_value, *offsets):
    return _to_dense(COPY, values, None, max_lengths, padding_value, offsets)


def jagged_padded_product(x, y, max_lengths, *offsets):
    return _to_dense(MULTIPLY, x, y, max_lengths, 0, offsets)


def dense_to_jagged(dense, total, *offsets):
    return _to_jagged(COPY, dense, None, ANY_TOTAL if total is None else total, offsets)


def jagged_dense_add(values, dense, *offsets):
    return _to_jagged(ADD, dense, values, values.shape[0], offsets)


def jagged_dense_mul(values, dense, *offsets):
    return _to_jagged(MULTIPLY, dense, values, values.shape[0], offsets)
