"""The best k of the items that one query has been offered.

Offers are appended to a list with room for about 2 k. When it is full, the best k are selected, and the worst of those
becomes the floor that later offers must beat. That takes constant time for an offer, and fewer branches than a heap.
"""

from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, int64_t


cdef enum:
    FEWEST_SPARE_PLACES = 16
    MOST_INSERTED = 6  # a run this short is sorted by insertion

cdef struct Candidate:
    int64_t id
    float score

cdef struct Shortlist:
    Candidate floor
    int64_t count
    Candidate* candidates


cdef inline int64_t shortlist_room(int64_t k) noexcept nogil:
    return k + max(k, <int64_t>FEWEST_SPARE_PLACES)


cdef inline Candidate lowest_floor() noexcept nogil:
    return Candidate(INT64_MAX, -INFINITY)


cdef inline bint beats(Candidate a, Candidate b) noexcept nogil:
    """Without branches, whose outcome would be a coin toss. A NaN beats nothing."""
    return (a.score > b.score) | ((a.score == b.score) & (a.id < b.id))


cdef inline int64_t _partition(Candidate* run, int64_t count) noexcept nogil:
    """Returns the final place of one candidate. Those that beat it come before."""
    cdef int64_t low = count // 4, middle = count // 2, high = count - 1 - low, better = 0, i
    cdef bint first = beats(run[low], run[middle]), second = beats(run[middle], run[high])
    cdef int64_t median = middle if first == second else high if first == beats(run[low], run[high]) else low
    cdef Candidate pivot = run[median], moved
    run[median] = run[count - 1]
    for i in range(count - 1):
        # Field by field, for a wide load would stall on the narrower stores of the step before.
        moved = Candidate(run[i].id, run[i].score)
        run[i].id, run[i].score = run[better].id, run[better].score
        run[better].id, run[better].score = moved.id, moved.score
        better += beats(moved, pivot)
    run[count - 1] = run[better]
    run[better] = pivot
    return better


cdef inline void trim(Shortlist* shortlist, int64_t k) noexcept nogil:
    """Keeps the best k, in any order. k is at least 1."""
    cdef int64_t start = 0, end = shortlist.count, place
    if end < k:
        return
    while end - start > 1:
        place = start + _partition(shortlist.candidates + start, end - start)
        if place == k - 1:
            break
        start, end = (place + 1 if place < k else start), (end if place < k else place)
    shortlist.count, shortlist.floor = k, shortlist.candidates[k - 1]


cdef inline bint append(Shortlist* shortlist, Candidate candidate, int64_t k) noexcept nogil:
    """Returns whether that made it trim."""
    shortlist.candidates[shortlist.count] = candidate
    shortlist.count += 1
    if shortlist.count < shortlist_room(k):
        return False
    trim(shortlist, k)
    return True


cdef inline void sort(Candidate* run, int64_t count) noexcept nogil:
    """Best first."""
    cdef int64_t place, i
    cdef Candidate moved
    while count > MOST_INSERTED:
        place = _partition(run, count)
        if place < count // 2:  # recursing into the shorter side bounds the depth
            sort(run, place)
            run, count = run + place + 1, count - place - 1
        else:
            sort(run + place + 1, count - place - 1)
            count = place
    for i in range(1, count):
        moved, place = run[i], i
        while place and beats(moved, run[place - 1]):
            run[place] = run[place - 1]
            place -= 1
        run[place] = moved
