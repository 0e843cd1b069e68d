/* What the cache's driver and the kernels of gpu/csrc/row_cache.cu tell each other, through pinned memory. */
#ifndef HOTROW_CACHE_DEVICE_H
#define HOTROW_CACHE_DEVICE_H

#include <stdint.h>

/* A table's bank, whose three arrays are [sets, ways], and the table's first key there. */
typedef struct {
    int64_t tags, slots, lines; /* addresses */
    int64_t sets, ways, line_bytes, window_bits, sampled_sets;
    uint64_t first_key;
} DeviceMember;

/* Since the last report. The change in locked lines may be negative, and wraps around. */
typedef struct {
    unsigned long long locked_lines, hits, misses, sampled_hits;
} Tally;

/* A probe lists its misses from the start of an array, and its hits in sampled sets from the end, each with its id.
   The driver answers each miss with its row's address in the pad, or with the complement of an arrival's number. */
typedef struct {
    int64_t position, value;
} Listed;

enum { CONFLICT, TOOK_EMPTY_LINE, EVICTED_CLEAN_ROW, EVICTED_DIRTY_ROW };

/* A row that the driver has loaded into the pad. The device moves it to a line, and leaves a dirty row in its place. */
typedef struct {
    uint64_t key;    /* afterwards, that of the evicted row */
    int64_t place;   /* in the pad; afterwards, wherever the row is */
    int64_t position;
    int32_t table;
    int16_t patience, outcome;
} Arrival;

#endif
