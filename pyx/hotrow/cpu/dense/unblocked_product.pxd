"""One whole product whose operands fit in the caches, without the planning of `Product`, which would take longer."""

from libc.stdint cimport int64_t

from hotrow.cpu.dense.tile_runner cimport TileRunner, Words, from_step, multiply, pack_columns, pack_rows
from hotrow.cpu.kernels.activation cimport IDENTITY, ActivationKernels
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport BFLOAT16_WORDS, transposed
cimport hotrow.cpu.runtime.machine as machine
from hotrow.cpu.runtime.dtypes cimport BFLOAT16, FLOAT32
from hotrow.cpu.runtime.rounding cimport ceil_div, round_up
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    SMALL_FLOATS = 1 << 16  # in any one operand
    SMALL_ROOM_BYTES = 3 * 4 * SMALL_FLOATS
    MOST_UNPLANNED_FLOATS = 6400  # in an operand of a product that is too small to block or to share
    FEWEST_STEPS = 32  # of a sum, to pay for loading and storing its tile
    FEW_USES = 24  # too few rows to pay for packing the other operand


cdef inline int64_t _whole_vectors(const GemmKernels* gemm, int64_t count) noexcept nogil:
    return (count + gemm.lanes - 1) & -gemm.lanes


cdef inline double largest_operand(const GemmKernels* gemm, Matrix a, Matrix b) noexcept nogil:
    """In floats, as it would be packed. It must not exceed SMALL_FLOATS."""
    cdef double m = _whole_vectors(gemm, a.rows), n = _whole_vectors(gemm, b.cols), k = _whole_vectors(gemm, a.cols)
    return max(m * k, k * n, m * n)


cdef inline const char* end_if_contiguous(Matrix each, int64_t count, int64_t spacing) noexcept nogil:
    """Where `count` matrices end that lie `spacing` bytes apart, or NULL if there are gaps."""
    cdef int64_t size = each.rows * each.cols * each.itemsize
    cdef bint packed = each.col_stride == 1 and (each.row_stride == each.cols or each.rows == 1)
    return each.data + count * size if packed and (count == 1 or spacing == size) else NULL


cdef inline Words left_operand(const TileRunner* runner, Matrix a, float* room) noexcept nogil:
    if a.dtype == FLOAT32:
        return Words(<float*>a.data, a.row_stride, a.col_stride)
    if a.col_stride != 1 or a.cols == a.row_stride == 1:
        return pack_columns(runner, transposed(a), room, _whole_vectors(runner.gemm, a.rows))
    if runner.tiles.format == BFLOAT16_WORDS and (a.cols | a.row_stride) % 2 == 0:
        return Words(<float*>a.data, a.row_stride // 2, 1)
    return pack_rows(runner, a, room, _whole_vectors(runner.gemm, a.cols))


cdef inline Words _right_operand(const TileRunner* runner, Matrix b, const char* b_end, int64_t uses,
                                 float* room) noexcept nogil:
    # Tiles read whole vectors. What they find past a row's end is harmless, as long as it lies within the array.
    cdef int64_t width = _whole_vectors(runner.gemm, b.cols)
    cdef bint readable = width == b.cols or (b_end and 4 * ((b.rows - 1) * b.row_stride + width) <= b_end - b.data)
    if b.dtype == FLOAT32 and b.col_stride == 1 and readable and (b.row_stride == b.cols or uses <= FEW_USES):
        return Words(<float*>b.data, 1, b.row_stride)
    return pack_columns(runner, b, room, width)


cdef inline void multiply_unblocked(TileRunner* runner, const ActivationKernels* activations, Matrix a, Matrix b,
                                    const char* b_end, Matrix out, float* room) noexcept nogil:
    """`out` is contiguous, `b_end` is from `end_if_contiguous`, and `room` has SMALL_ROOM_BYTES."""
    cdef Words left = left_operand(runner, a, room)
    cdef Words right = _right_operand(runner, b, b_end, a.rows, room + SMALL_FLOATS)
    cdef bint narrows = runner.tiles.format == BFLOAT16_WORDS and out.dtype == BFLOAT16
    cdef float* sums = <float*>out.data if out.dtype == FLOAT32 else room + 2 * SMALL_FLOATS
    # Every row of tiles reads all of `b`, so that is taken in pieces that fill no more than three quarters of L1.
    cdef int64_t done = 0, steps = a.cols, resident = 3 * machine.l1_bytes // 16
    if steps * b.cols > resident:
        steps = max(round_up(ceil_div(steps, ceil_div(steps * b.cols, resident)), 2), <int64_t>FEWEST_STEPS)
    runner.tiles.narrow_c, runner.tiles.narrow_stride = NULL, out.cols
    while done + steps < a.cols:
        multiply(runner, left, a.rows, right, b.cols, steps, sums, out.cols, done > 0)
        left, right = from_step(runner, left, steps), from_step(runner, right, steps)
        done += steps
    if narrows:
        runner.tiles.narrow_c = out.data
    multiply(runner, left, a.rows, right, b.cols, a.cols - done, sums, out.cols, done > 0)
    if out.dtype != FLOAT32 and not narrows:
        activations.finish(sums, out.cols, NULL, IDENTITY, &out, NULL)
