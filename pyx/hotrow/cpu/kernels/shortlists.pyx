"""Keeps each query's best items, out of tiles of scores.

A score that reaches its query's floor is a hit, and is appended to the query's shortlist. When that is full, it is
vetted, the worse half or so is dropped, and the floor rises. Hits fall at random, so a branch on them would often be
mispredicted: the groups of scores that have any are listed first, without one.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int64_t, uint32_t, uint64_t

from hotrow.cpu.kernels.candidates cimport append_group, beats, candidate_at, keep_best, put, sort_candidates
from hotrow.cpu.kernels.id_set cimport IdSet, contains
from hotrow.cpu.kernels.shortlist_types cimport (
    MOST_COLUMNS, MOST_ROW_GROUPS, SEARCH_GROUP, Candidate, Candidates, Limits, ScoreTile, Shortlist,
)
from hotrow.cpu.kernels.simd cimport LANES, vec, vload, vmax, vsplat
from hotrow.cpu.kernels.simd_masks cimport at_least_bits, lowest_bit


cdef enum:
    MOST_LISTED = 128  # groups

cdef struct Group:
    uint32_t row
    uint32_t col


cdef inline int64_t _most_kept(Limits limits) noexcept nogil:
    return limits.k + (limits.full - limits.k) // 4


cdef inline void _vet(Shortlist* shortlist, bint excludes) noexcept nogil:
    cdef Candidates kept = shortlist.kept  # copies, which the stores cannot alias
    cdef Candidate floor = shortlist.floor, each
    cdef IdSet excluded = shortlist.excluded[0] if excludes else IdSet(NULL, NULL, 0, NULL)
    cdef int64_t i = shortlist.vetted
    while i < kept.count:
        each = candidate_at(kept, i)
        if (each.score > floor.score or beats(each, floor)) and each.id >= 0:
            if not (excludes and contains(excluded, each.id)):
                i += 1
                continue
        kept.count -= 1
        put(kept, i, candidate_at(kept, kept.count))
    shortlist.kept.count = kept.count


cdef void _trim(Shortlist* shortlist, int64_t k, int64_t most) noexcept nogil:
    if shortlist.excluded:
        _vet(shortlist, True)
    else:
        _vet(shortlist, False)
    if shortlist.kept.count > most:
        keep_best(&shortlist.kept, k, most, &shortlist.floor)
    shortlist.vetted = shortlist.kept.count


cdef inline void _offer_group(Shortlist* shortlist, const float* scores, const int64_t* ids, int64_t count,
                              Limits limits) noexcept nogil:
    append_group(&shortlist.kept, scores, ids, count, shortlist.floor.score)
    if shortlist.kept.count >= limits.full:
        _trim(shortlist, limits.k, _most_kept(limits))


cdef inline bint _any_reaches(const float* scores, vec floor) noexcept nogil:
    cdef vec largest = vsplat(-INFINITY)
    cdef int vector
    for vector in range(<int>SEARCH_GROUP // LANES):
        largest = vmax(vload(scores + vector * LANES), largest)
    return at_least_bits(largest, floor) != 0


cdef void _offer_rows(ScoreTile tile, Shortlist* shortlists, Limits limits) noexcept nogil:
    cdef Group groups[<int>MOST_LISTED + <int>MOST_ROW_GROUPS]
    cdef Group group
    cdef int64_t row, col, count = 0, i
    cdef vec floor
    for row in range(tile.queries):
        col, floor = 0, vsplat(shortlists[row].floor.score)
        while col < tile.items:
            groups[count] = Group(row, col)
            count += _any_reaches(tile.scores + row * tile.stride + col, floor)
            col += SEARCH_GROUP
        if count >= MOST_LISTED or row == tile.queries - 1:
            for i in range(count):
                group = groups[i]
                _offer_group(shortlists + group.row, tile.scores + group.row * tile.stride + group.col,
                             tile.ids + group.col, tile.items - group.col, limits)
            count = 0


cdef inline void _set_floor(float* floors, int64_t col, int64_t stride, float floor) noexcept nogil:
    """The floors repeat themselves for one group, which may so reach into the next rows."""
    while col < stride + SEARCH_GROUP:
        floors[col] = floor
        col += stride


cdef inline uint64_t _hits(const float* scores, const float* floors) noexcept nogil:
    cdef uint64_t bits = 0
    cdef int vector
    for vector in range(<int>SEARCH_GROUP // LANES):
        bits |= at_least_bits(vload(scores + vector * LANES), vload(floors + vector * LANES)) << (vector * LANES)
    return bits


cdef inline void _offer_across(ScoreTile tile, uint32_t first, Shortlist* shortlists, float* floors,
                               Limits limits) noexcept nogil:
    """The group from the score `first` on, whose scores are of different queries."""
    cdef uint32_t stride = tile.stride, position, item, query
    cdef uint64_t bits = _hits(tile.scores + first, floors + first % stride)
    cdef Shortlist* shortlist
    while bits:
        position = first + lowest_bit(bits)
        bits &= bits - 1
        item, query = position // stride, position % stride
        if item >= tile.items:
            return
        shortlist = shortlists + query
        put(shortlist.kept, shortlist.kept.count, Candidate(tile.ids[item], tile.scores[position]))
        shortlist.kept.count += 1
        if shortlist.kept.count >= limits.full:
            _trim(shortlist, limits.k, _most_kept(limits))
            _set_floor(floors, query, stride, shortlist.floor.score)


cdef void _offer_columns(ScoreTile tile, Shortlist* shortlists, Limits limits) noexcept nogil:
    cdef float floors[<int>MOST_COLUMNS + <int>SEARCH_GROUP]
    cdef uint32_t firsts[MOST_LISTED]
    cdef int64_t at = 0, col = 0, step = <int64_t>SEARCH_GROUP % tile.stride, count, i
    for i in range(tile.stride):  # no score reaches NaN, so the unused columns are passed over
        _set_floor(floors, i, tile.stride, shortlists[i].floor.score if i < tile.queries else NAN)
    while at < tile.items * tile.stride:
        count = 0
        while at < tile.items * tile.stride and count < MOST_LISTED:
            firsts[count] = at
            count += _hits(tile.scores + at, floors + col) != 0
            at += SEARCH_GROUP
            col += step - tile.stride if col + step >= tile.stride else step
        for i in range(count):
            _offer_across(tile, firsts[i], shortlists, floors, limits)


cdef void offer_tile(const ScoreTile* tile, Shortlist* shortlists, Limits limits) noexcept nogil:
    if tile.by_column:
        _offer_columns(tile[0], shortlists, limits)
    else:
        _offer_rows(tile[0], shortlists, limits)


cdef void merge(Shortlist* shortlist, Candidates others, Limits limits) noexcept nogil:
    cdef int64_t at = 0
    while at < others.count:
        _offer_group(shortlist, others.scores + at, others.ids + at, others.count - at, limits)
        at += SEARCH_GROUP


cdef void sort(Shortlist* shortlist, Limits limits) noexcept nogil:
    _trim(shortlist, limits.k, max(_most_kept(limits), 2 * <int64_t>LANES))  # fewer are sorted no faster
    sort_candidates(shortlist.kept)


cdef ShortlistKernels kernels = ShortlistKernels(offer_tile, merge, sort)
table = PyCapsule_New(&kernels, NULL, NULL)
