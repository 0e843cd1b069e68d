"""Checked views of the arguments that the retrieval drivers share."""

from libc.stdint cimport int64_t

from hotrow.cpu.dense.operands cimport check_operand
from hotrow.cpu.runtime.arrays cimport contiguous, rows, view, view_and_matrix
from hotrow.cpu.runtime.dtypes cimport INT32, INT64, load_index
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.views cimport Matrix, View


cdef inline object float_rows(object array, int axes, Matrix* out):
    """As `rows`, for a floating array that must have so many axes."""
    cdef View whole
    array = view_and_matrix(array, &whole, out)
    check_operand(&whole, axes, axes)
    return array if out.col_stride == 1 else rows(array, out)


cdef inline Block copy_ids(str name, object ids, int axes, int64_t items, int64_t no_item, View* out):
    """An int64 copy, which no other thread can change after its check. It has -1 in place of `no_item`."""
    ids = view(ids, out)
    if out.dtype != INT32 and out.dtype != INT64:
        raise TypeError(f"{name} must be int32 or int64")
    if out.ndim != axes:
        raise ValueError(f"{name} must have {axes} axes, not {out.ndim}")
    ids = contiguous(ids, out)
    cdef Block memory = new_block(8 * out.size)
    cdef int64_t* copy = <int64_t*>memory.data
    cdef int64_t position, item
    for position in range(out.size):
        item = load_index(out.data, position, out.dtype)
        if item != no_item and not 0 <= item < items:
            raise IndexError(f"{name} holds {item}, but there are {items} items, and only {no_item} stands for none")
        copy[position] = -1 if item == no_item else item
    out.data, out.dtype, out.itemsize = memory.data, INT64, 8
    return memory
