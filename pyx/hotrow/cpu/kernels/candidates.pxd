"""Selects and sorts candidates. Their order is total: by score, and then by the lower id. No score is NaN."""

from libc.math cimport INFINITY, sqrtf
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.kernels.shortlist_types cimport SEARCH_GROUP, Candidate, Candidates
from hotrow.cpu.kernels.simd cimport (
    LANES, first_lanes, vadd, vec, vlargest, vless, vload, vload_part, vmax, vneg, vselect, vsplat, vzero,
)
from hotrow.cpu.kernels.simd_indices cimport istore, vtruncate
from hotrow.cpu.kernels.simd_masks cimport at_least_bits, copy_marked, count_bits
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp


cdef enum:
    MOST_GUESSES = 12
    RANKED_VECTORS = 2  # side by side
    MOST_RANKED = 160  # candidates, in whole steps of those vectors; ranking compares every pair


cdef inline bint beats(Candidate a, Candidate b) noexcept nogil:
    """Without branches, whose outcome would be a coin toss."""
    return (a.score > b.score) | ((a.score == b.score) & (a.id < b.id))


cdef inline Candidate candidate_at(Candidates run, int64_t place) noexcept nogil:
    return Candidate(run.ids[place], run.scores[place])


cdef inline void put(Candidates run, int64_t place, Candidate candidate) noexcept nogil:
    run.ids[place], run.scores[place] = candidate.id, candidate.score


cdef inline Candidates _part(Candidates run, int64_t start, int64_t stop) noexcept nogil:
    return Candidates(run.scores + start, run.ids + start, stop - start)


cdef inline int64_t _partition(Candidates run) noexcept nogil:
    """Returns the final place of one candidate. Those that beat it come before."""
    cdef int64_t last = run.count - 1, low = run.count // 4, middle = run.count // 2, high = last - low, better = 0, i
    cdef Candidate a = candidate_at(run, low), b = candidate_at(run, middle), c = candidate_at(run, high), moved
    cdef int64_t median = middle if beats(a, b) == beats(b, c) else high if beats(a, b) == beats(a, c) else low
    cdef Candidate pivot = candidate_at(run, median)
    put(run, median, candidate_at(run, last))
    for i in range(last):
        moved = candidate_at(run, i)
        put(run, i, candidate_at(run, better))
        put(run, better, moved)
        better += beats(moved, pivot)
    put(run, last, candidate_at(run, better))
    put(run, better, pivot)
    return better


cdef inline void _select(Candidates run, int64_t k) noexcept nogil:
    """Puts the kth best in its place, after those that beat it."""
    cdef int64_t start = 0, end = run.count, place
    while end - start > 1:
        place = start + _partition(_part(run, start, end))
        if place == k - 1:
            break
        start, end = (place + 1 if place < k else start), (end if place < k else place)


cdef inline uint64_t reaching(const float* scores, int64_t count, float floor) noexcept nogil:
    """A bit for each of the first `count` scores of a group that is at least `floor`."""
    cdef uint64_t bits = 0
    cdef int vector
    for vector in range(<int>SEARCH_GROUP // LANES):
        bits |= at_least_bits(vload(scores + vector * LANES), vsplat(floor)) << (vector * LANES)
    return bits & ~0ULL >> (SEARCH_GROUP - min(count, <int64_t>SEARCH_GROUP))


cdef inline void append_group(Candidates* run, const float* scores, const int64_t* ids, int64_t count,
                              float floor) noexcept nogil:
    """Those of the first `count` that reach `floor`."""
    cdef int64_t end = run.count
    run.count = end + copy_marked(reaching(scores, count, floor), scores, ids, run.scores + end, run.ids + end)


cdef inline int64_t _count_at_least(Candidates run, float floor) noexcept nogil:
    cdef int64_t count = 0, at = 0
    while at < run.count:
        count += count_bits(reaching(run.scores + at, run.count - at, floor))
        at += SEARCH_GROUP
    return count


cdef inline bint _guess_floor(Candidates run, int64_t fewest, int64_t most, float* floor) noexcept nogil:
    """Looks for a score that so many candidates reach. Ties and outliers can hide it."""
    cdef vec highest = vsplat(run.scores[0]), negated = vneg(highest), scores
    cdef int64_t vector, count, at_low = run.count, at_high = 1
    for vector in range(ceil_div(run.count, LANES)):
        scores = vload(run.scores + vector * LANES)
        scores = vselect(first_lanes(min(run.count - vector * LANES, <int64_t>LANES)), scores, vsplat(run.scores[0]))
        highest, negated = vmax(scores, highest), vmax(vneg(scores), negated)
    cdef float low = -vlargest(negated), high = vlargest(highest), wanted = 0.5 * (fewest + most)
    if not 0 < high - low < INFINITY:
        return False
    for _ in range(MOST_GUESSES):
        # In the tail of most distributions, it is the logarithm of the count that falls evenly with the score.
        floor[0] = low + (high - low) * _log_ratio(at_low, wanted) / _log_ratio(at_low, at_high)
        count = _count_at_least(run, floor[0])
        if fewest <= count <= most:
            return True
        low, at_low = (floor[0] if count > most else low), (count if count > most else at_low)
        high, at_high = (high if count > most else floor[0]), (at_high if count > most else count)
    return False


cdef inline float _log_ratio(float larger, float smaller) noexcept nogil:
    """Roughly in proportion to log(larger / smaller)."""
    return (larger - smaller) / (larger + smaller + 4 * sqrtf(larger * smaller))


cdef inline void keep_best(Candidates* kept, int64_t fewest, int64_t most, Candidate* floor) noexcept nogil:
    """Of more than `most` candidates, keeps so many of the best, and sets a floor that none of the others beats.

    Counting the scores above a few guesses takes whole vectors at a time, which an exact selection cannot.
    """
    cdef Candidates run = kept[0], best = _part(run, 0, 0)
    cdef int64_t at = 0
    cdef float score
    if not _guess_floor(run, fewest, most, &score):
        _select(run, fewest)
        kept.count, floor[0] = fewest, candidate_at(run, fewest - 1)
        return
    while at < run.count:
        append_group(&best, run.scores + at, run.ids + at, run.count - at, score)
        at += SEARCH_GROUP
    kept.count, floor[0] = best.count, Candidate(INT64_MAX, score)


cdef inline void _count_higher(Candidates run, int32_t* counts) noexcept nogil:
    """For each candidate, how many have a higher score."""
    cdef vec own[RANKED_VECTORS]
    cdef vec higher[RANKED_VECTORS]
    cdef int64_t first = 0, i
    cdef int v
    while first < run.count:
        for v in range(RANKED_VECTORS):
            own[v] = vload_part(run.scores + first + v * LANES, clamp(run.count - first - v * LANES, 0, LANES))
            higher[v] = vzero()
        for i in range(run.count):
            for v in range(RANKED_VECTORS):
                higher[v] = vadd(higher[v], vselect(vless(own[v], vsplat(run.scores[i])), vsplat(1), vzero()))
        for v in range(RANKED_VECTORS):
            istore(counts + first + v * LANES, vtruncate(higher[v]))
        first += RANKED_VECTORS * LANES


cdef inline void _sort_by_ranks(Candidates run) noexcept nogil:
    cdef float scores[MOST_RANKED]
    cdef int64_t ids[MOST_RANKED]
    cdef int32_t ranks[MOST_RANKED]
    cdef unsigned char ties[MOST_RANKED]
    cdef Candidates given = Candidates(&scores[0], &ids[0], run.count)
    cdef int64_t i, place
    memcpy(scores, run.scores, 4 * run.count)
    memcpy(ids, run.ids, 8 * run.count)
    memset(ties, 0, MOST_RANKED)
    _count_higher(given, ranks)
    for i in range(run.count):
        place = ranks[i] + ties[ranks[i]]
        ties[ranks[i]] += 1
        while place > ranks[i] and ids[i] < run.ids[place - 1]:
            put(run, place, candidate_at(run, place - 1))
            place -= 1
        put(run, place, candidate_at(given, i))


cdef inline void sort_candidates(Candidates run) noexcept nogil:
    """Best first."""
    cdef Candidates waiting[64]
    cdef Candidates better, worse
    cdef int64_t place, depth = 1
    waiting[0] = run
    while depth:
        depth -= 1
        run = waiting[depth]
        while run.count > MOST_RANKED:
            place = _partition(run)
            better, worse = _part(run, 0, place), _part(run, place + 1, run.count)
            # Going on with the shorter side bounds the depth.
            run, waiting[depth] = (better if place < worse.count else worse), (worse if place < worse.count else better)
            depth += 1
        _sort_by_ranks(run)
