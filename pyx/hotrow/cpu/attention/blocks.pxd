"""What both passes do with a block of scores: walk it in strips that skip what is masked, and multiply by it."""

from libc.stdint cimport int64_t

from hotrow.cpu.attention.plan cimport Problem
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.tile_runner cimport TileRunner, Words, pack_columns, pack_rows
from hotrow.cpu.kernels.attention cimport BLOCK, Scores
from hotrow.cpu.kernels.gemm_types cimport FLOAT_WORDS, float_matrix


cdef enum:
    STRIP = 32  # keys at a time along the diagonal; narrower strips skip more, but in slower tiles


cdef inline Words score_columns(const TileRunner* runner, Scores scores, float* block, float* room) noexcept nogil:
    """A block laid out like `scores`, for sums over its keys."""
    if runner.tiles.format == FLOAT_WORDS:
        return Words(block, 1, BLOCK)
    return pack_columns(runner, float_matrix(block, scores.keys, scores.queries, BLOCK), room, BLOCK)


cdef inline Words score_rows(const TileRunner* runner, Scores scores, float* block, float* room) noexcept nogil:
    """A block laid out like `scores`, for sums over its queries."""
    if runner.tiles.format == FLOAT_WORDS:
        return Words(block, BLOCK, 1)
    return pack_rows(runner, float_matrix(block, scores.keys, scores.queries, BLOCK), room, BLOCK)


cdef inline Scores strip_at(const Problem* problem, Range queries, Range keys, float* room) noexcept nogil:
    """The first strip of `keys` against the last of `queries`: those that see any of it."""
    if not problem.causal:
        return Scores(room, keys.stop - keys.start, queries.stop - queries.start, keys.stop, problem.scale)
    cdef int64_t query = max(queries.start, keys.start), stop = min(keys.stop, query + STRIP)
    return Scores(room, stop - keys.start, queries.stop - query, query - keys.start, problem.scale)
