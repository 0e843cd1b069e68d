"""A small set of ids that are not negative: a hash table with linear probing, at most a third full."""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from hotrow.cpu.runtime.rounding cimport round_up_pow2


cdef struct IdSet:
    int64_t* slots  # -1 where empty
    int64_t mask


cdef inline int64_t slots_for(int64_t count) noexcept nogil:
    return round_up_pow2(3 * count)


cdef inline int64_t* _slot_of(IdSet members, int64_t member) noexcept nogil:
    cdef int64_t slot = ((<uint64_t>member * 0x9E3779B97F4A7C15ULL) >> 32) & members.mask
    while members.slots[slot] >= 0 and members.slots[slot] != member:
        slot = (slot + 1) & members.mask
    return members.slots + slot


cdef inline IdSet new_id_set(const int64_t* ids, int64_t count, int64_t* slots) noexcept nogil:
    cdef IdSet members = IdSet(slots, slots_for(count) - 1)
    cdef int64_t i
    memset(slots, -1, 8 * (members.mask + 1))
    for i in range(count):
        if ids[i] >= 0:
            _slot_of(members, ids[i])[0] = ids[i]
    return members


cdef inline bint contains(IdSet members, int64_t member) noexcept nogil:
    return _slot_of(members, member)[0] >= 0
