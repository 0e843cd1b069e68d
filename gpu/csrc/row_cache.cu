// The row cache's directory and lines. Its rules are those of the CPU's, from policy.h; gpu/cache.py drives it.
//
// All of these kernels run on one stream, one batch at a time. A line is filled before the next batch is probed, so no
// slot is ever seen loading.
#include "hotrow/cpu/cache/policy.h"
#include "table_rows.cuh"

namespace hotrow {
namespace {

using Word = unsigned long long;

struct Slot {
    Word key, state;
};

// Each array is [sets, ways].
struct Bank {
    uint16_t* tags;
    Slot* slots;
    int64_t lines, sets, ways, line_bytes;
};

// A run of one table's ids.
struct Run {
    Bank bank;
    uint64_t first_key;
    int64_t begin, end, table;
};

struct Probed {
    Run run;
    int window_bits;
};

struct Miss {
    int64_t position, table, id, set;
};

struct Tally {
    Word locked_lines, hits, misses;
};

__device__ Word stamped(Word state, uint32_t now) { return Word(now) << 32 | uint32_t(state); }

// A bit for each way that has this tag.
__device__ unsigned candidates(const Bank& bank, int64_t first_slot, uint16_t tag) {
    unsigned ways = 0;
    if (bank.ways == MOST_WAYS) {
        const auto tags = *reinterpret_cast<const Pack<uint16_t, MOST_WAYS>*>(bank.tags + first_slot);
#pragma unroll
        for (int way = 0; way < MOST_WAYS; ++way) ways |= unsigned(tags.at[way] == tag) << way;
    } else {
        for (int way = 0; way < bank.ways; ++way) ways |= unsigned(bank.tags[first_slot + way] == tag) << way;
    }
    return ways;
}

// Of the ids of one row, one takes the lock. Only it gets the slot in `held`.
__global__ void __launch_bounds__(TABLE_THREADS)
    probe_kernel(const __grid_constant__ Jobs<Probed> jobs, const int64_t* ids, uint32_t now, int64_t* places,
                 Slot** held, Miss* misses, Tally* tally) {
    const Worker worker = jobs.worker();
    const Run& run = jobs.at[worker.job].run;
    for (int64_t at = run.begin + worker.thread; at < run.end; at += worker.threads) {
        places[at] = -1, held[at] = nullptr;
        if (ids[at] < 0) continue;
        const uint64_t key = run.first_key + ids[at];
        const int64_t set = cache_set(key, run.bank.sets, jobs.at[worker.job].window_bits), first = set * run.bank.ways;
        unsigned ways = candidates(run.bank, first, cache_tag(key));
        while (ways && run.bank.slots[first + __ffs(ways) - 1].key != key) ways &= ways - 1;
        if (!ways) {
            misses[atomicAdd(&tally->misses, Word(1))] = {at, run.table, ids[at], set};
            continue;
        }
        const int64_t line = first + __ffs(ways) - 1;
        Slot* slot = run.bank.slots + line;
        places[at] = run.bank.lines + line * run.bank.line_bytes;
        const Word state = slot->state;
        if (state >> 32 == now && state & SLOT_LOCKS) continue;
        if (atomicCAS(&slot->state, state, stamped(state, now) + SLOT_ONE_LOCK) != state) continue;
        held[at] = slot;
        atomicAdd(&tally->hits, Word(1));
        if (!(state & SLOT_LOCKS)) atomicAdd(&tally->locked_lines, Word(1));
    }
}

void probe_cache(cudaStream_t stream, HostBytes runs, const int64_t* ids, uint32_t now, int64_t* places, Slot** held,
                 Miss* misses, Tally* tally) {
    JobList<Probed> jobs;
    for (const Run& run : HostRows<const Run>(runs))
        jobs.add({run, cache_window_bits(run.bank.sets)}, run.end - run.begin);
    jobs.run(probe_kernel, stream, ids, now, places, held, misses, tally);
}
HOTROW_EXPORT(probe_cache);

struct Released {
    int64_t begin, end;
    bool changed;
};

__global__ void release_kernel(const __grid_constant__ Jobs<Released> jobs, Slot* const* held, bool unlock,
                               Tally* tally) {
    const Worker worker = jobs.worker();
    const Released& job = jobs.at[worker.job];
    for (int64_t at = job.begin + worker.thread; at < job.end; at += worker.threads) {
        if (!held[at]) continue;
        const Word state = (held[at]->state | (job.changed ? SLOT_DIRTY : 0)) - (unlock ? SLOT_ONE_LOCK : 0);
        held[at]->state = state;
        if (!(state & SLOT_LOCKS)) atomicAdd(&tally->locked_lines, ~Word(0));
    }
}

// `changed` has a byte for each table.
void release_lines(cudaStream_t stream, HostBytes runs, HostBytes changed, Slot* const* held, bool unlock,
                   Tally* tally) {
    JobList<Released> jobs;
    for (const Run& run : HostRows<const Run>(runs))
        jobs.add({run.begin, run.end, HostRows<const char>(changed)[run.table] != 0}, run.end - run.begin);
    jobs.run(release_kernel, stream, held, unlock, tally);
}
HOTROW_EXPORT(release_lines);

// A row that is in neither a line nor the pad.
struct Arrival {
    uint64_t key;
    int64_t set, table, id;
    int64_t source;  // its place among the records read from the store, or -1 if it was never written
    char* spare;     // a free row of the pad, for itself or for the dirty row that makes way
};

enum Outcome : int64_t { CONFLICT, TOOK_EMPTY_LINE, EVICTED_CLEAN_ROW, EVICTED_DIRTY_ROW };

struct Decision {
    Outcome outcome;
    char* place;
    Slot* slot;
    uint64_t evicted_key;
};

// A warp takes a set, with a lane for each way. The j-th arrival gets the j-th cheapest slot, unless that is locked.
__global__ void assign_kernel(Bank bank, const Arrival* arrivals, const int64_t* set_starts, int64_t sets, uint32_t now,
                              Decision* decisions, Tally* tally) {
    const int way = threadIdx.x % WARP;
    for (int64_t i = thread_in_grid() / WARP; i < sets; i += threads_in_grid() / WARP) {
        const int64_t first = set_starts[i], count = set_starts[i + 1] - first;
        const int64_t line = arrivals[first].set * bank.ways + way;
        const Slot old = way < bank.ways ? bank.slots[line] : Slot{0, SLOT_ONE_LOCK};
        const uint64_t rank = slot_rank(old.state, now, way);
        const bool free = slot_cost(old.state, now) != COST_OF_LOCKED;
        const int free_ways = __popc(__ballot_sync(ALL_LANES, free));
        int cheaper = 0;
        for (int other = 0; other < bank.ways; ++other) cheaper += __shfl_sync(ALL_LANES, rank, other) < rank;
        if (free && cheaper < count) {
            const uint64_t key = arrivals[first + cheaper].key;
            const Outcome outcome = old.state & SLOT_DIRTY   ? EVICTED_DIRTY_ROW
                                    : old.state & SLOT_READY ? EVICTED_CLEAN_ROW
                                                             : TOOK_EMPTY_LINE;
            bank.tags[line] = cache_tag(key);
            bank.slots[line] = {key, stamped(SLOT_READY | SLOT_ONE_LOCK, now)};
            char* place = reinterpret_cast<char*>(bank.lines + line * bank.line_bytes);
            decisions[first + cheaper] = {outcome, place, bank.slots + line, old.key};
        }
        for (int64_t j = free_ways + way; j < count; j += WARP)
            decisions[first + j] = {CONFLICT, arrivals[first + j].spare, nullptr, 0};
        if (way == 0) atomicAdd(&tally->locked_lines, Word(lesser(count, free_ways)));
    }
}

__global__ void fill_kernel(Team team, int64_t line_bytes, const TableSpec* specs, const Arrival* arrivals,
                            const Decision* decisions, int64_t count, const char* records) {
    for (int64_t i = thread_in_grid() / team.size; i < count; i += threads_in_grid() / team.size) {
        const Arrival arrival = arrivals[i];
        char* line = decisions[i].place;
        if (decisions[i].outcome == EVICTED_DIRTY_ROW) copy_words(team, arrival.spare, line, line_bytes);
        __syncwarp(team.mask());
        if (arrival.source >= 0) {
            copy_words(team, line, records + arrival.source * line_bytes, line_bytes);
            continue;
        }
        const TableSpec spec = specs[arrival.table];
        float* state = reinterpret_cast<float*>(line + spec.weight_bytes);
        if (spec.format < ROW_INT8) zero_words(team, state, spec.state_bytes);
        encode_row(team, spec, arrival.id, nullptr, reinterpret_cast<uint32_t*>(line), state);
    }
}

// The arrivals of one bank, in order of set and then of first appearance, get their places and their records.
void admit_rows(cudaStream_t stream, HostBytes given_bank, const TableSpec* specs, Array arrivals, Array set_starts,
                const char* records, uint32_t now, Decision* decisions, Tally* tally) {
    const Bank bank = given_bank.read<Bank>();
    const int64_t sets = set_starts.size - 1, count = arrivals.size * 8 / int64_t(sizeof(Arrival));
    const Team team = Team::for_items(bank.line_bytes / 16);
    launch(assign_kernel, {grid_for(sets * WARP, 256), 256, stream}, bank, arrivals.as<Arrival>(),
           set_starts.as<int64_t>(), sets, now, decisions, tally);
    launch(fill_kernel, {grid_for(count * team.size, 256), 256, stream}, team, bank.line_bytes, specs,
           arrivals.as<Arrival>(), decisions, count, records);
}
HOTROW_EXPORT(admit_rows);

__global__ void gather_kernel(Team team, const char* const* places, int64_t count, int64_t line_bytes, char* records) {
    for (int64_t i = thread_in_grid() / team.size; i < count; i += threads_in_grid() / team.size)
        copy_words(team, records + i * line_bytes, places[i], line_bytes);
}

void gather_records(cudaStream_t stream, Array places, int64_t line_bytes, char* records) {
    const Team team = Team::for_items(line_bytes / 4);
    launch(gather_kernel, {grid_for(places.size * team.size, 256), 256, stream}, team, places.as<const char*>(),
           places.size, line_bytes, records);
}
HOTROW_EXPORT(gather_records);

int64_t dirty_flag(cudaStream_t, const void* on_device) { return SLOT_DIRTY; }
HOTROW_EXPORT(dirty_flag);

}  // namespace
}  // namespace hotrow
