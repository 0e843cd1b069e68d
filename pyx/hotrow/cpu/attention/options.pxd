"""Reads the arrays among attention's options. Each function checks one, and leaves a private copy with `owners`."""

from libc.stdint cimport int64_t

from hotrow.cpu.jagged.offsets cimport Offsets, integer_vector
from hotrow.cpu.kernels.attention_rules cimport TIME_BUCKETS, Bias
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport Panels, block_of
from hotrow.cpu.runtime.arrays cimport view_and_matrix
from hotrow.cpu.runtime.dtypes cimport FLOAT16, load_index
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport round_up
from hotrow.cpu.runtime.views cimport Matrix, View


cdef inline char* owned_memory(double size, list owners) except NULL:
    cdef Block block = new_block(<int64_t>min(size, 2.0 ** 62))
    owners.append(block)
    return block.data


cdef inline int64_t* read_integers(object array, str name, int64_t size, list owners) except NULL:
    cdef View given
    array = integer_vector(array, &given, name)
    if given.size != size:
        raise ValueError(f"{name} must have the shape [{size}], not {list(array.shape)}")
    cdef int64_t* copy = <int64_t*>owned_memory(8.0 * size, owners)
    cdef int64_t i
    for i in range(size):
        copy[i] = load_index(given.data, i, given.dtype)
    return copy


cdef inline int64_t* read_targets(object num_targets, Offsets keys, list owners) except NULL:
    cdef int64_t* targets = read_integers(num_targets, "num_targets", keys.count, owners)
    cdef int64_t i, length
    for i in range(keys.count):
        length = keys.starts[i + 1] - keys.starts[i]
        if not 0 <= targets[i] <= length:
            raise ValueError(f"num_targets[{i}] is {targets[i]}, but must be from 0 to {length}, its sequence's keys")
    return targets


cdef inline Bias read_bias(object array, bint by_position, int64_t heads, int64_t longest, const GemmKernels* gemm,
                           list owners):
    """As float32, and only the entries that can be read: the middle ones by position, and the first ones by time."""
    cdef View whole
    cdef Matrix given
    name = "position_bias" if by_position else "time_bias"
    array = view_and_matrix(array, &whole, &given)
    if whole.dtype > FLOAT16:
        raise TypeError(f"{name} must be float32, bfloat16 or float16")
    if not (whole.ndim == 1 or whole.ndim == 2 and given.rows == heads) or not given.cols:
        raise ValueError(f"{name} must have the shape [entries] or [{heads}, entries], not {list(array.shape)}")
    if by_position and given.cols % 2 == 0:
        raise ValueError(f"{name} must have an odd number of entries, for distances from -R to R, not {given.cols}")
    cdef int64_t count = min(given.cols, 2 * longest + 1 if by_position else <int64_t>TIME_BUCKETS)
    cdef int64_t width = round_up(count, gemm.lanes)
    cdef float* entries = <float*>owned_memory(4.0 * given.rows * width, owners)
    given = block_of(&given, 0, given.rows, first_entry_kept(by_position, given.cols, count), count)
    gemm.pack(&given, Panels(entries, width, 0))
    return Bias(entries, count, width if whole.ndim == 2 else 0)


cdef inline int64_t first_entry_kept(bint by_position, int64_t entries, int64_t kept) noexcept nogil:
    return (entries - kept) // 2 if by_position else 0
