/* The row cache's rules, as plain C that nvcc compiles too: which set a row belongs to, and what evicting a slot costs.

   A batch locks its hits first. Then its misses, in the order in which they first appear, each take the slot of their
   set with the smallest rank. If that slot is locked, the row is a conflict miss. */
#ifndef HOTROW_CACHE_POLICY_H
#define HOTROW_CACHE_POLICY_H

#include <stdint.h>

#ifdef __CUDACC__
#define CACHE_RULE static inline __host__ __device__
#else
#define CACHE_RULE static inline
#endif

/* One for each lane of a warp. A small cache has fewer. */
#define MOST_WAYS 32

/* A slot's state is one word, so that one atomic operation changes all of it: the timestamp of its last use in the
   upper half, then its lock count, then these flags. An empty slot is all zeros. */
#define SLOT_READY 1ull   /* the line holds the row */
#define SLOT_LOADING 2ull /* somebody is reading the row into the line */
#define SLOT_DIRTY 4ull   /* the line is newer than the store */
#define SLOT_IN_PAD 8ull
#define SLOT_ABSENT 16ull /* in place of SLOT_READY: the row awaits admission, and the line holds zeros */
#define SLOT_ONE_LOCK 32ull
#define SLOT_LOCKS 0xffffffe0ull

#define COST_OF_LOCKED (1ull << 33)

/* Keys are taken in windows of 2^bits: at least eight times as many as there are sets. */
CACHE_RULE int cache_window_bits(uint64_t sets) {
    int bits = 3;
    while ((1ull << bits) < 8 * sets) bits++;
    return bits;
}

/* Multiples of the golden ratio spread one window almost evenly, so that a table which fits has no conflicts. Each
   window starts at a random place, so that no stride can crowd a set. There are fewer than 2^32 sets. */
CACHE_RULE uint64_t cache_set(uint64_t key, uint64_t sets, int window_bits) {
    uint64_t start = (key >> window_bits) * 0xff51afd7ed558ccdull;
    start = (start ^ start >> 32) * 0xc4ceb9fe1a85ec53ull;
    return ((start + key * 0x9e3779b97f4a7c15ull) >> 32) * sets >> 32;
}

/* Sixteen bits of a key, never zero. A set's tags fill one line of the processor's cache. */
CACHE_RULE uint16_t cache_tag(uint64_t key) { return (uint16_t)(key * 0xd6e8feb86659fd93ull >> 48 | 1); }

/* Nothing for a slot without a row, then more the later its last use. The clock may wrap around. */
CACHE_RULE uint64_t slot_cost(uint64_t state, uint32_t clock) {
    uint64_t recency = 1 + (uint64_t)(uint32_t)((state >> 32) - clock - 1);
    return state & SLOT_LOCKS ? COST_OF_LOCKED : state & SLOT_READY ? recency : 0;
}

/* Orders the slots of a set, by cost and then by way. */
CACHE_RULE uint64_t slot_rank(uint64_t state, uint32_t clock, int way) {
    return slot_cost(state, clock) * MOST_WAYS + way;
}

#endif
