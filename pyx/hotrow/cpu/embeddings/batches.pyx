"""Batches from their usual forms, at a cost for each feature that is small beside a lookup's.

Nothing here raises over an argument. What is unusual or wrong is left to the facade, which knows how to name it.
"""

import sys

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t

from hotrow.cpu.embeddings.queries cimport new_vector
from hotrow.cpu.kernels.bounds cimport BoundsKernels
from hotrow.cpu.runtime.arrays cimport view
from hotrow.cpu.runtime.dtypes cimport INT32, INT64, load_index
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.views cimport View

cnp.import_array()


cdef enum:
    MOST_IDS = 1 << 30  # of a feature. With zero strides an array can be of any size, and the sum must not overflow
    MOST_COPIED_ALONE = 4096  # ids and bags; more are worth the threads of `snapshot_ids`

cdef struct Ids:
    # One axis, or two with a bag in each row. For a list, only `rows` and `size` are set.
    const char* data
    int dtype
    int64_t size
    int64_t rows
    int64_t columns
    int64_t row_stride
    int64_t column_stride

cdef struct Part:
    Ids ids
    Ids offsets  # of size 0 unless the feature has some
    int64_t bags

cdef const BoundsKernels* kernels = <const BoundsKernels*>load_kernels("bounds")
cdef dict _modules = sys.modules
cdef object _tensor = None


cdef inline bint _is_tensor(object given) except -1:
    global _tensor
    if _tensor is None:
        _tensor = getattr(_modules.get("torch"), "Tensor", None)
    return type(given) is _tensor


cdef object _describe(object given, int most_axes, Ids* ids):
    """The array that owns the memory, or None unless it is a plain one of ids on the host."""
    cdef View seen
    if not (cnp.PyArray_CheckExact(given) or _is_tensor(given) and given.is_cpu):
        return None
    try:
        given = view(given, &seen)
    except (TypeError, ValueError, RuntimeError):
        return None
    if seen.dtype != INT64 and seen.dtype != INT32 or not 1 <= seen.ndim <= most_axes:
        return None
    ids[0] = Ids(seen.data, seen.dtype, seen.size, seen.shape[0], 1, seen.strides[0], 1)
    if seen.ndim == 2:
        ids.columns, ids.column_stride = seen.shape[1], seen.strides[1]
    return given


def are_host_indices(*arrays):
    """Whether all are int32 or int64 with one axis, not empty, and either all ndarrays or all tensors on the CPU."""
    cdef Ids ids
    for array in arrays:
        if type(array) is not type(arrays[0]) or _describe(array, 1, &ids) is None or not ids.size:
            return False
    return True


cdef object _measure(object given, Part* part):
    """What has to live until the feature is copied, or None if it is not usual."""
    part.offsets.size = 0
    if type(given) is list:
        part.bags = part.ids.size = len(<list>given)
        if part.bags and type((<list>given)[0]) is list:
            part.ids.size = 0
            for bag in <list>given:
                part.ids.size += len(<list>bag) if type(bag) is list else 0
        return given
    if not isinstance(given, tuple):
        given = _describe(given, 2, &part.ids)
        part.bags = part.ids.rows
        return given
    if len(<tuple>given) != 2:
        return None
    ids, offsets = _describe((<tuple>given)[0], 1, &part.ids), _describe((<tuple>given)[1], 1, &part.offsets)
    part.bags = part.offsets.size - 1
    return None if ids is None or offsets is None or part.bags < 0 else (ids, offsets)


cdef void _copy(const Ids* ids, int64_t* out) noexcept:
    cdef int64_t row, column
    if ids.column_stride == 1 and ids.row_stride == ids.columns:
        kernels.widen(ids.data, ids.dtype, ids.size, out)
        return
    for row in range(ids.rows):
        for column in range(ids.columns):
            out[row * ids.columns + column] = load_index(
                ids.data, row * ids.row_stride + column * ids.column_stride, ids.dtype
            )


cdef bint _copy_integers(list given, int64_t* out) except -1:
    cdef int overflow
    for value in given:
        if type(value) is int:
            out[0] = PyLong_AsLongLongAndOverflow(value, &overflow)
            if overflow:
                return False
        elif value is None:
            out[0] = -1
        else:
            return False
        out += 1
    return True


cdef bint _copy_bags(list bags, int64_t* ids, int64_t* offsets, int64_t end) except -1:
    for bag in bags:
        if type(bag) is not list or offsets[0] + len(<list>bag) > end or not _copy_integers(bag, ids + offsets[0]):
            return False
        offsets[1] = offsets[0] + len(<list>bag)
        offsets += 1
    return offsets[0] == end


cdef bint _fill(object given, const Part* part, int64_t* ids, int64_t* offsets) except -1:
    """Adds a feature's bags after the one that ends at offsets[0]."""
    cdef int64_t bag, bags = part.bags, width = 1, first = offsets[0]
    if type(given) is list:
        if len(<list>given) != bags:  # another thread has changed it
            return False
        if bags and type((<list>given)[0]) is list:
            return _copy_bags(given, ids, offsets, first + part.ids.size)
        if part.ids.size != bags or not _copy_integers(given, ids + first):
            return False
    else:
        _copy(&part.ids, ids + first)
        width = part.ids.columns
    if not part.offsets.size:
        for bag in range(bags):
            first += width
            offsets[bag + 1] = first
        return True
    _copy(&part.offsets, offsets)
    if offsets[0] or offsets[bags] != part.ids.size or kernels.any_bad_offset(<char*>offsets, INT64, bags + 1):
        return False
    for bag in range(bags + 1):
        offsets[bag] += first
    return True


def snapshot_few(indices, offsets):
    """What `snapshot_ids` gives for two short ndarrays; or None."""
    cdef Part part
    if not (cnp.PyArray_CheckExact(indices) and cnp.PyArray_CheckExact(offsets)):
        return None
    held = _measure((indices, offsets), &part)
    if held is None or max(part.ids.size, part.bags) > MOST_COPIED_ALONE:
        return None
    cdef int64_t* ids
    cdef int64_t* bounds
    copies = new_vector(part.ids.size, INT64, &ids), new_vector(part.bags + 1, INT64, &bounds)
    bounds[0] = 0
    return copies if _fill(held, &part, ids, bounds) else None


def join_features(features):
    """`Batch.from_dict`'s ids, offsets, runs of bags by name, and whether any was a tensor; or None.

    The usual features are host arrays of ids, pairs of them, lists of integers and lists of such lists.
    """
    cdef list items = list(features.items()), held = []
    cdef Block memory = new_block(len(items) * sizeof(Part))
    cdef Part* parts = <Part*>memory.data
    cdef Py_ssize_t number
    cdef int64_t size = 0, bags = 0
    cdef bint tensors = False
    cdef dict runs = {}
    for number in range(len(items)):
        name, given = items[number]
        held.append(_measure(given, parts + number))
        if held[number] is None or type(name) is not str or max(parts[number].ids.size, parts[number].bags) > MOST_IDS:
            return None
        tensors |= _is_tensor((<tuple>given)[0] if isinstance(given, tuple) else given)
        runs[name] = bags, parts[number].bags
        size, bags = size + parts[number].ids.size, bags + parts[number].bags
    cdef int64_t* ids
    cdef int64_t* offsets
    joined = new_vector(size, INT64, &ids), new_vector(bags + 1, INT64, &offsets), runs, tensors
    offsets[0] = 0
    for number in range(len(items)):
        if not _fill(held[number], parts + number, ids, offsets):
            return None
        offsets += parts[number].bags
    return joined
