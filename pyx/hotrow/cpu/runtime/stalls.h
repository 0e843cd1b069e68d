/* Measures how long a member of a team was kept from running. All times are in nanoseconds. */
#pragma once

#include <stdint.h>
#include <sys/resource.h>
#include <time.h>

/* Longer than waking a thread takes, and shorter than a time slice. */
#define SHORTEST_STALL 700000

typedef struct {
    int64_t wall, cpu, sleeps;
} ThreadClocks;

/* Reading them takes two system calls, so a thread does it no more often than it could stall. */
static __thread ThreadClocks last_reading;

static inline int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static inline int64_t wall_time(void) { return read_clock(CLOCK_MONOTONIC); }

static inline void read_thread_clocks(int64_t now) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    last_reading = (ThreadClocks){now, read_clock(CLOCK_THREAD_CPUTIME_ID), usage.ru_nvcsw};
}

static inline int is_new_thread(void) { return !last_reading.wall; }

/* Returns the time. */
static inline int64_t begin_work(void) {
    int64_t now = wall_time();
    if (now - last_reading.wall > SHORTEST_STALL) read_thread_clocks(now);
    return now;
}

/* The time since `began` in which this thread had no core. Work that slept, as for a disk, did not want one. */
static inline int64_t end_work(int64_t began) {
    int64_t now = wall_time();
    if (now - began < SHORTEST_STALL) return 0;
    ThreadClocks before = last_reading;
    read_thread_clocks(now);
    int64_t lost = now - began - (last_reading.cpu - before.cpu);
    return lost > 0 && last_reading.sleeps == before.sleeps ? lost : 0;
}
