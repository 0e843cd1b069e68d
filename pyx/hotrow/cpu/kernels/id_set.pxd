"""A set of ids, of which few that are asked for are members.

It is a hash table with chains. Each bucket also has two bits set for each of its ids, so that nearly every other id is
turned away by one branch that is easy to predict.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from hotrow.cpu.runtime.rounding cimport round_up_pow2


cdef struct Bucket:
    uint64_t bits
    int64_t last  # 1 + the index of its last id, or 0

cdef struct IdSet:
    const int64_t* ids
    Bucket* buckets
    int shift  # that leaves a bucket's number of a hash
    int64_t* before  # for each id, what its bucket's `last` had been


cdef inline int64_t _buckets_for(int64_t count) noexcept nogil:
    return round_up_pow2(count // 2 + 2)


cdef inline int64_t id_set_bytes(int64_t count) noexcept nogil:
    return _buckets_for(count) * sizeof(Bucket) + 8 * count


cdef inline uint64_t _hash(int64_t member) noexcept nogil:
    """Its highest bits choose the bucket, and two fields below those the bucket's bits."""
    return <uint64_t>member * 0x9E3779B97F4A7C15ULL


cdef inline IdSet new_id_set(const int64_t* ids, int64_t count, char* memory) noexcept nogil:
    """It keeps `ids`, and `id_set_bytes` of `memory`."""
    cdef int64_t buckets = _buckets_for(count), i
    cdef IdSet members = IdSet(ids, <Bucket*>memory, 64, <int64_t*>(<Bucket*>memory + buckets))
    cdef Bucket* bucket
    cdef uint64_t hashed
    while 1LL << (64 - members.shift) < buckets:
        members.shift -= 1
    memset(memory, 0, buckets * sizeof(Bucket))
    for i in range(count):
        if ids[i] >= 0:
            hashed = _hash(ids[i])
            bucket = members.buckets + (hashed >> members.shift)
            members.before[i], bucket.last = bucket.last, i + 1
            bucket.bits |= 1ULL << (hashed >> 32 & 63) | 1ULL << (hashed >> 38 & 63)
    return members


cdef inline bint contains(IdSet members, int64_t member) noexcept nogil:
    cdef uint64_t hashed = _hash(member)
    cdef const Bucket* bucket = members.buckets + (hashed >> members.shift)
    if not bucket.bits >> (hashed >> 32 & 63) & bucket.bits >> (hashed >> 38 & 63) & 1:
        return False
    cdef int64_t place = bucket.last
    while place and members.ids[place - 1] != member:
        place = members.before[place - 1]
    return place != 0
