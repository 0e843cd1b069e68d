"""Attention's products, on the GEMM's packing and tiles, and the walk over a causal block.

With BFLOAT16_WORDS a word holds two steps of a product's sum, so a matrix is laid out one way to sum along its rows and
another to sum down its columns. With FLOAT_WORDS one copy serves both.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from hotrow.cpu.attention.plan cimport Problem
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.kernels.attention cimport BLOCK, Scores
from hotrow.cpu.kernels.gemm cimport FLOAT_WORDS, GemmKernels, Panels, Tiles, word_depth
from hotrow.cpu.runtime.arrays cimport Matrix
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.rounding cimport ceil_div


cdef enum:
    STRIP = 32  # keys at a time along the diagonal; narrower strips skip more, but in slower tiles

cdef struct Words:
    # An operand. The word for its row or column i, at word k of the sum, is data[i * stride + k * step].
    const float* data
    int64_t stride
    int64_t step

cdef struct Multiplier:
    const GemmKernels* gemm
    Tiles tiles


cdef inline void start_multiplier(Multiplier* multiplier, const GemmKernels* gemm, int format) noexcept nogil:
    memset(multiplier, 0, sizeof(Multiplier))
    multiplier.gemm, multiplier.tiles.format, multiplier.tiles.panel_stride = gemm, format, gemm.tile_cols


cdef inline Words pack_columns(const Multiplier* multiplier, Matrix source, float* room, int64_t width) noexcept nogil:
    """`source` for sums down its columns, on either side of a product."""
    if multiplier.tiles.format == FLOAT_WORDS:
        multiplier.gemm.pack(&source, Panels(room, width, 0))
    else:
        multiplier.gemm.pack_pairs(&source, Panels(room, width, 0))
    return Words(room, 1, width)


cdef inline Words pack_rows(const Multiplier* multiplier, Matrix source, float* room, int64_t width) noexcept nogil:
    """`source` for sums along its rows, on the left of a product."""
    if multiplier.tiles.format == FLOAT_WORDS:
        multiplier.gemm.pack(&source, Panels(room, width, 0))
        return Words(room, width, 1)
    multiplier.gemm.narrow_rows(&source, room, width // 2)
    return Words(room, width // 2, 1)


cdef inline Words score_columns(const Multiplier* multiplier, Scores scores, float* block, float* room) noexcept nogil:
    """A block laid out like `scores`, for sums over its keys."""
    if multiplier.tiles.format == FLOAT_WORDS:
        return Words(block, 1, BLOCK)
    return pack_columns(multiplier, Matrix(<char*>block, FLOAT32, 4, scores.keys, scores.queries, BLOCK, 1), room, BLOCK)


cdef inline Words score_rows(const Multiplier* multiplier, Scores scores, float* block, float* room) noexcept nogil:
    """A block laid out like `scores`, for sums over its queries."""
    if multiplier.tiles.format == FLOAT_WORDS:
        return Words(block, BLOCK, 1)
    return pack_rows(multiplier, Matrix(<char*>block, FLOAT32, 4, scores.keys, scores.queries, BLOCK, 1), room, BLOCK)


cdef inline Words from_index(Words words, int64_t index) noexcept nogil:
    return Words(words.data + index * words.stride, words.stride, words.step)


cdef inline Words from_step(const Multiplier* multiplier, Words words, int64_t step) noexcept nogil:
    return Words(words.data + step // word_depth(multiplier.tiles.format) * words.step, words.stride, words.step)


cdef inline void multiply(Multiplier* multiplier, Words a, int64_t rows, Words b, int64_t cols, int64_t depth, float* c,
                          int64_t c_stride, bint accumulate) noexcept nogil:
    cdef Tiles* tiles = &multiplier.tiles
    tiles.rows, tiles.cols, tiles.depth = rows, cols, depth if tiles.format == FLOAT_WORDS else ceil_div(depth, 2)
    tiles.a, tiles.a_row_stride, tiles.a_step, tiles.b, tiles.b_step = a.data, a.stride, a.step, b.data, b.step
    tiles.c, tiles.c_stride, tiles.accumulate = c, c_stride, accumulate
    multiplier.gemm.multiply(tiles)


cdef inline Scores strip_at(const Problem* problem, Range queries, Range keys, float* room) noexcept nogil:
    """The first strip of `keys` against the last of `queries`: those that see any of it."""
    if not problem.causal:
        return Scores(room, keys.stop - keys.start, queries.stop - queries.start, keys.stop, problem.scale)
    cdef int64_t query = max(queries.start, keys.start)
    return Scores(room, min(keys.stop, query + STRIP) - keys.start, queries.stop - query, query - keys.start, problem.scale)
