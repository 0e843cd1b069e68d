"""The arithmetic of CUDA launch plans. It needs neither a GPU nor torch.

A row reduction is bound by memory, so a plan's aim is bytes in flight: each thread holds as much of a row as its
registers allow, and a row gets only as many threads as that leaves necessary. Short rows so share a warp, and most
rows are reduced with nothing but shuffles. A row that is too long for a block gets a cluster of them, if there are any.
"""

from libc.math cimport sqrt
from libc.stdint cimport int64_t

from hotrow.cpu.runtime.rounding cimport ceil_div, clamp, round_up, round_up_pow2, safe_div


cdef enum:
    VECTOR_BYTES = 16
    WORD_BYTES = 4
    FEW_LANES = 8  # the kernels for narrow vectors are compiled for one lane, this many, and whole warps
    BLOCK_THREADS = 256
    # Elements of each operand that a thread holds, and the registers that it is compiled for. gpu/csrc/rows.cuh agrees.
    FORWARD_HELD = 32
    FORWARD_HELD_NARROW = 16
    FORWARD_REGISTERS = 64
    BACKWARD_HELD = 16
    BACKWARD_REGISTERS = 128
    COMPILED_FOR_REGISTERS = 65536


cdef int64_t _vector_width(int64_t cols, int64_t itemsize, bint aligned, int64_t vector_bytes=VECTOR_BYTES):
    return vector_bytes // itemsize if aligned and cols * itemsize % vector_bytes == 0 else 1


def plan_rows(
    int64_t rows, int64_t cols, int64_t itemsize, bint aligned, bint backward, bint sums_columns,
    int64_t multiprocessors, int64_t warp, int64_t block_limit, int64_t register_file, int64_t cluster_limit,
):
    """The vector width, a thread's vectors, the block's x and y, a row's slices, the row blocks and the cluster."""
    cdef int64_t width = max(_vector_width(cols, itemsize, aligned), _vector_width(cols, itemsize, aligned, WORD_BYTES))
    cdef bint narrow = width * itemsize < VECTOR_BYTES
    if narrow and cols <= FORWARD_HELD_NARROW:
        width = 1  # one thread takes the whole row
    cdef int64_t vectors = max(cols // width, 1)
    cdef int64_t held = BACKWARD_HELD if backward else FORWARD_HELD_NARROW if narrow else FORWARD_HELD
    cdef int64_t most_batch = held // width
    cdef int64_t registers = BACKWARD_REGISTERS if backward else FORWARD_REGISTERS
    cdef int64_t largest = min(block_limit, min(register_file, COMPILED_FOR_REGISTERS) // registers) // warp * warp
    cdef int64_t threads = min(BLOCK_THREADS, largest), along = ceil_div(vectors, most_batch), slices = 1

    # Small blocks share a multiprocessor, and some load while the others reduce.
    cdef bint clustered = cluster_limit > 1 and min(2 * threads, largest) < along <= cluster_limit * largest
    if clustered:
        slices = min(ceil_div(along, threads), cluster_limit)
        along = round_up(ceil_div(along, slices), warp)
    elif along > largest:
        slices = ceil_div(vectors, threads * most_batch)
        along = threads
    elif along > warp:
        along = round_up(along, warp)
    elif narrow:
        along = 1 if along == 1 else FEW_LANES if along <= FEW_LANES else warp
    else:
        # Too few lanes on a row would use a sliver of each sector that they touch.
        along = round_up_pow2(clamp(ceil_div(vectors, 2), along, max(along, 4)))
    cdef int64_t batch = ceil_div(ceil_div(vectors, slices), along)
    slices = ceil_div(vectors, batch * along)

    # Few rows go in small blocks, to reach every multiprocessor. A block is always whole warps.
    cdef int64_t down = round_up(clamp(rows // multiprocessors, 1, safe_div(threads, along)), safe_div(warp, along))
    down = 1 if clustered else down
    cdef int64_t row_blocks = ceil_div(rows, down) if cols else 0
    if sums_columns:
        # Each block leaves a row of sums, so there are only as many as run at once.
        resident = multiprocessors * safe_div(register_file, registers * along * down)
        row_blocks = min(row_blocks, safe_div(resident, slices))
    return width, batch, along, down, slices, row_blocks, slices if clustered else 1


def plan_strips(int64_t total, int64_t cols, int64_t sequences, int64_t itemsize, bint aligned, int64_t warp):
    """For a jagged softmax: the vector width, the lanes across a strip, its team, and the rows of a long sequence."""
    cdef int64_t width = _vector_width(cols, itemsize, aligned)
    cdef int64_t lanes = clamp(round_up_pow2(cols // width), 1, 8 if width > 1 else warp)
    cdef int64_t down = round_up_pow2(clamp(safe_div(total, max(sequences, 1)) // 8, 1, BLOCK_THREADS // lanes))
    # Every slice reads the statistics of all the others, which the square root keeps below the cost of its own rows.
    return width, lanes, lanes * down, max(128 * down, <int64_t>sqrt(total))
