/* The row cache's rules, as plain C that nvcc compiles too: where a row belongs, and what evicting a slot costs.

   A batch locks its hits first. Then its misses, in the order in which they first appear, each take the slot of their
   set with the smallest rank. If that slot is locked, the row is a conflict miss.

   A bank's *patience* says how long past uses count: a set halves its use counts once in about so many evictions.
   With a patience of 0 they count for nothing, and the least recently used row makes way. */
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
/* So many slots share a line of the processor's cache. */
#define GROUP_WAYS 4

/* A slot's state is one word, so that one atomic operation changes all of it. From the lowest bit up it has these
   flags, the use count, which of its set's lines it has, the lock count, and the timestamp of its last use.
   An empty slot is all zeros. */
#define SLOT_READY 1ull   /* the line holds the row */
#define SLOT_LOADING 2ull /* somebody is reading the row into the line */
#define SLOT_DIRTY 4ull   /* the line is newer than the store */
#define SLOT_IN_PAD 8ull
#define SLOT_ABSENT 16ull /* in place of SLOT_READY: the row awaits admission, and the line holds zeros */
#define SLOT_ONE_USE (1ull << 5)
#define SLOT_USES (15 * SLOT_ONE_USE)
#define SLOT_ONE_LINE (1ull << 9)
#define SLOT_LINES ((MOST_WAYS - 1) * SLOT_ONE_LINE)
#define SLOT_ONE_LOCK (1ull << 14)
#define MOST_LOCKS ((1 << 20) - 1)
#define SLOT_LOCKS (MOST_LOCKS * SLOT_ONE_LOCK)
#define SLOT_ONE_TICK (1ull << 34)

#define COST_OF_LOCKED (1ull << 35)
#define PATIENCE_OF_RECENCY 32 /* the counts are kept all the same, for when they matter again */

/* Keys are taken in windows of 2^bits: at least eight times as many as there are sets. */
CACHE_RULE int cache_window_bits(uint64_t sets) {
    int bits = 3;
    while ((1ull << bits) < 8 * sets) bits++;
    return bits;
}

/* A key's *spot* is its set, with 32 bits of a fraction below it. There are fewer than 2^32 sets.
   Multiples of the golden ratio spread one window almost evenly, so that a table which fits has no conflicts. Each
   window starts at a random place, so that no stride can crowd a set. */
CACHE_RULE uint64_t cache_spot(uint64_t key, uint64_t sets, int window_bits) {
    uint64_t start = (key >> window_bits) * 0xff51afd7ed558ccdull;
    start = (start ^ start >> 32) * 0xc4ceb9fe1a85ec53ull;
    return ((start + key * 0x9e3779b97f4a7c15ull) >> 32) * sets;
}

CACHE_RULE uint32_t spot_set(uint64_t spot) { return (uint32_t)(spot >> 32); }

/* The first of the GROUP_WAYS ways that a row prefers. Until a cache is full, most rows are found there. */
CACHE_RULE int spot_way(uint64_t spot, int ways) {
    return ways == MOST_WAYS ? (int)((uint32_t)spot >> 27 & (MOST_WAYS - GROUP_WAYS)) : 0;
}

/* Sixteen bits of a key, never zero. A set's tags fill one line of the processor's cache. */
CACHE_RULE uint16_t cache_tag(uint64_t key) { return (uint16_t)(key * 0xd6e8feb86659fd93ull >> 48 | 1); }

CACHE_RULE int slot_line(uint64_t state) { return (int)((state & SLOT_LINES) / SLOT_ONE_LINE); }

/* `now` is a batch's number. A timestamp keeps its low bits, and may wrap around. */
CACHE_RULE int is_stamped(uint64_t state, uint32_t now) { return (state ^ now * SLOT_ONE_TICK) < SLOT_ONE_TICK; }

CACHE_RULE int is_locked_by(uint64_t state, uint32_t now) { return is_stamped(state, now) & !!(state & SLOT_LOCKS); }

/* `use` is SLOT_ONE_USE, or 0 for an update, whose lookup has counted already. */
CACHE_RULE uint64_t slot_used(uint64_t state, uint32_t now, uint64_t use) {
    return now * SLOT_ONE_TICK + state % SLOT_ONE_TICK + ((state & SLOT_USES) == SLOT_USES ? 0 : use);
}

/* Nothing for a slot without a row, then more for more uses, and then for a later last use. */
CACHE_RULE uint64_t slot_cost(uint64_t state, uint32_t clock, int patience) {
    uint64_t recency = (state - (clock + 1) * SLOT_ONE_TICK) / SLOT_ONE_TICK;
    uint64_t uses = (state & (patience ? SLOT_USES : 0)) / SLOT_ONE_USE;
    return state & SLOT_LOCKS ? COST_OF_LOCKED : state & SLOT_READY ? 1 + (uses << 30 | recency) : 0;
}

/* Orders the slots of a set, by cost and then by their distance from the preferred way. */
CACHE_RULE uint64_t slot_rank(uint64_t state, uint32_t clock, int patience, int way, int preferred) {
    return slot_cost(state, clock, patience) * MOST_WAYS + (way ^ preferred);
}

/* The way that has this rank, or -1 if it is locked. */
CACHE_RULE int ranked_way(uint64_t rank, int preferred) {
    return rank >= COST_OF_LOCKED * MOST_WAYS ? -1 : (int)(rank % MOST_WAYS) ^ preferred;
}

/* Whether the eviction that makes way for this key halves its set's use counts. A hash stands in for a counter. */
CACHE_RULE int halves_uses(uint64_t key, uint32_t now, int patience) {
    uint64_t mixed = (key + now * 0x9e3779b97f4a7c15ull) * 0xbf58476d1ce4e5b9ull;
    mixed = (mixed ^ mixed >> 32) * 0x94d049bb133111ebull;
    return (mixed >> 32) * (patience ? patience : PATIENCE_OF_RECENCY) >> 32 == 0;
}

/* What halving takes from a state. */
CACHE_RULE uint64_t forgotten_uses(uint64_t state) { return ((state & SLOT_USES) + SLOT_ONE_USE) / 2 & SLOT_USES; }

#endif
