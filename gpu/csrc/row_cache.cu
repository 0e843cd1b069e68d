// The row cache's slots and lines: probing, ranking and copying. The rules are in policy.h, and the driver is
// pyx/hotrow/cpu/cache/device_cache.pyx.
//
// These kernels run one after another. A line is filled before the next batch is probed, so no slot is ever loading.
#include "hotrow/cpu/cache/device.h"
#include "hotrow/cpu/cache/policy.h"
#include "floats.cuh"
#include "tables.cuh"

namespace hotrow {
namespace {

using Word = unsigned long long;

struct Slot {
    Word key, state;
};

struct Member : DeviceMember {
    __device__ uint16_t& tag(int64_t line) const { return reinterpret_cast<uint16_t*>(tags)[line]; }
    __device__ Slot& slot(int64_t line) const { return reinterpret_cast<Slot*>(slots)[line]; }
    __device__ int64_t place(int64_t line) const { return lines + line * line_bytes; }
    __device__ uint64_t spot(uint64_t key) const { return cache_spot(key, sets, int(window_bits)); }

    // The line that has the key, or -1.
    __device__ int64_t find(uint64_t key, int64_t set) const {
        const int64_t first = set * ways;
        const uint16_t wanted = cache_tag(key);
        unsigned alike = 0;
        if (ways == MOST_WAYS) {
            const auto all = *reinterpret_cast<const Pack<uint16_t, MOST_WAYS>*>(&tag(first));
            UNROLLED(way, MOST_WAYS) alike |= unsigned(all.at[way] == wanted) << way;
        } else {
            for (int way = 0; way < ways; ++way) alike |= unsigned(tag(first + way) == wanted) << way;
        }
        while (alike && slot(first + __ffs(alike) - 1).key != key) alike &= alike - 1;
        return alike ? first + __ffs(alike) - 1 : -1;
    }
};

// Some of a batch's ids, all of one table.
struct Run {
    int64_t begin, end, table;
};

struct Probed {
    Member member;
    int64_t begin, end;
};

// Of the ids of one row, one takes the lock. Only it gets the slot in `held`.
__global__ void __launch_bounds__(TABLE_THREADS)
    probe_kernel(const __grid_constant__ Jobs<Probed> jobs, Array given, uint32_t now, Word use, int64_t* places,
                 Slot** held, Listed* listed, Tally* tally) {
    const Worker worker = jobs.worker();
    const Probed& job = jobs.at[worker.job];
    for (int64_t at = job.begin + worker.thread; at < job.end; at += worker.threads) {
        const int64_t id = given.as<const int64_t>()[at];
        places[at] = -1, held[at] = nullptr;
        if (id < 0) continue;
        const uint64_t key = job.member.first_key + id;
        const int64_t set = spot_set(job.member.spot(key)), line = job.member.find(key, set);
        if (line < 0) {
            listed[atomicAdd(&tally->misses, Word(1))] = {at, id};
            continue;
        }
        Slot& slot = job.member.slot(line);
        places[at] = job.member.place(line);
        const Word state = slot.state;
        if (is_locked_by(state, now)) continue;
        if (atomicCAS(&slot.state, state, Word(slot_used(state, now, use) + SLOT_ONE_LOCK)) != state) continue;
        held[at] = &slot;
        atomicAdd(&tally->hits, Word(1));
        if (!(state & SLOT_LOCKS)) atomicAdd(&tally->locked_lines, Word(1));
        if (set < job.member.sampled_sets) listed[given.size - 1 - atomicAdd(&tally->sampled_hits, Word(1))] = {at, id};
    }
}

__global__ void report_kernel(Tally* tally, Tally* report) { *report = *tally, *tally = {}; }

void report_tally(cudaStream_t stream, Tally* tally, Tally* report) {
    launch(report_kernel, {1, 1, stream}, tally, report);
}
HOTROW_EXPORT(report_tally);

void probe_lines(cudaStream_t stream, HostBytes members, HostBytes runs, Array ids, uint32_t now, bool counts_uses,
                 int64_t* places, Slot** held, Listed* listed, Tally* tally, Tally* report) {
    JobList<Probed> jobs;
    for (const Run& run : HostRows<const Run>(runs))
        jobs.add({HostRows<const Member>(members)[run.table], run.begin, run.end}, run.end - run.begin);
    jobs.run(probe_kernel, stream, ids, now, counts_uses * SLOT_ONE_USE, places, held, listed, tally);
    report_tally(stream, tally, report);
}
HOTROW_EXPORT(probe_lines);

struct Released {
    int64_t begin, end;
    bool changed;
};

__global__ void release_kernel(const __grid_constant__ Jobs<Released> jobs, Slot* const* held, Tally* tally) {
    const Worker worker = jobs.worker();
    const Released& job = jobs.at[worker.job];
    for (int64_t at = job.begin + worker.thread; at < job.end; at += worker.threads) {
        if (!held[at]) continue;
        const Word state = held[at]->state = (held[at]->state | (job.changed ? SLOT_DIRTY : 0)) - SLOT_ONE_LOCK;
        if (!(state & SLOT_LOCKS)) atomicAdd(&tally->locked_lines, ~Word(0));
    }
}

// `changed` has a byte for each table.
void release_lines(cudaStream_t stream, HostBytes runs, HostBytes changed, Slot* const* held, Tally* tally) {
    JobList<Released> jobs;
    for (const Run& run : HostRows<const Run>(runs))
        jobs.add({run.begin, run.end, HostRows<const char>(changed)[run.table] != 0}, run.end - run.begin);
    jobs.run(release_kernel, stream, held, tally);
}
HOTROW_EXPORT(release_lines);

// By a warp. The loads from the host come first, so that their latencies overlap.
__device__ void move_record(int64_t to, int64_t from, int64_t bytes, bool swaps) {
    constexpr int AT_ONCE = 4;
    uint32_t *target = reinterpret_cast<uint32_t*>(to), *source = reinterpret_cast<uint32_t*>(from);
    for (int64_t first = threadIdx.x % WARP; first < bytes / 4; first += AT_ONCE * WARP) {
        uint32_t words[AT_ONCE];
        UNROLLED(i, AT_ONCE) words[i] = first + i * WARP < bytes / 4 ? source[first + i * WARP] : 0;
        UNROLLED(i, AT_ONCE) {
            if (first + i * WARP >= bytes / 4) break;
            if (swaps) source[first + i * WARP] = target[first + i * WARP];
            target[first + i * WARP] = words[i];
        }
    }
}

// A warp takes the arrivals of some sets in turn, with a lane for each way. No lane touches another's slot.
__global__ void assign_kernel(const Member* members, Arrival* arrivals, const int32_t* starts, int64_t stripes,
                              uint32_t now, Slot** held) {
    const int way = threadIdx.x % WARP;
    for (int64_t stripe = thread_in_grid() / WARP; stripe < stripes; stripe += threads_in_grid() / WARP) {
        for (int number = starts[stripe], end = starts[stripe + 1]; number < end; ++number) {
            const Arrival arrival = arrivals[number];
            const Member member = members[arrival.table];
            const uint64_t spot = member.spot(arrival.key);
            const int64_t first = spot_set(spot) * member.ways;
            const int preferred = spot_way(spot, int(member.ways));
            const Slot own = way < member.ways ? member.slot(first + way) : Slot{0, SLOT_ONE_LOCK};
            const Word rank = slot_rank(own.state, now, arrival.patience, way, preferred);
            const Word least = Team{WARP}.reduce(rank, [](Word a, Word b) { return a < b ? a : b; });
            const int chosen = ranked_way(least, preferred);
            if (chosen < 0) continue;
            const unsigned evicted = __shfl_sync(ALL_LANES, unsigned(own.state), chosen);
            move_record(member.place(first + chosen), arrival.place, member.line_bytes, evicted & SLOT_DIRTY);
            __syncwarp();  // every lane has read the arrival
            if (way == chosen) {
                member.tag(first + way) = cache_tag(arrival.key);
                member.slot(first + way) = {arrival.key, slot_used(SLOT_READY | SLOT_ONE_LOCK, now, 0)};
                held[arrival.position] = &member.slot(first + way);
                arrivals[number].key = own.key, arrivals[number].place = member.place(first + way);
                arrivals[number].outcome = evicted & SLOT_DIRTY   ? EVICTED_DIRTY_ROW
                                           : evicted & SLOT_READY ? EVICTED_CLEAN_ROW
                                                                  : TOOK_EMPTY_LINE;
            } else if (way < member.ways && evicted & SLOT_READY && halves_uses(arrival.key, now, arrival.patience)) {
                member.slot(first + way).state = own.state - forgotten_uses(own.state);
            }
        }
    }
}

__global__ void place_kernel(const Listed* misses, int64_t count, const Arrival* arrivals, int64_t* places) {
    for (int64_t i = thread_in_grid(); i < count; i += threads_in_grid()) {
        const Listed miss = misses[i];
        places[miss.position] = miss.value < 0 ? arrivals[~miss.value].place : miss.value;
    }
}

// The arrivals come in stripes, which share no set, each in order of first appearance.
void assign_lines(cudaStream_t stream, const Member* members, Arrival* arrivals, const int32_t* starts, int64_t stripes,
                  const Listed* misses, int64_t count, uint32_t now, int64_t* places, Slot** held) {
    launch(assign_kernel, {grid_for(stripes * WARP, 256), 256, stream}, members, arrivals, starts, stripes, now, held);
    launch(place_kernel, {grid_for(count, 256), 256, stream}, misses, count, arrivals, places);
}
HOTROW_EXPORT(assign_lines);

__global__ void find_kernel(Member member, Array ids, int64_t* places, int64_t* states) {
    for (int64_t i = thread_in_grid(); i < ids.size; i += threads_in_grid()) {
        const uint64_t key = member.first_key + ids.as<const int64_t>()[i];
        const int64_t line = member.find(key, spot_set(member.spot(key)));
        places[i] = line < 0 ? -1 : member.place(line), states[i] = line < 0 ? 0 : member.slot(line).state;
    }
}

void find_lines(cudaStream_t stream, HostBytes member, Array ids, int64_t* places, int64_t* states) {
    launch(find_kernel, {grid_for(ids.size, 256), 256, stream}, member.read<Member>(), ids, places, states);
}
HOTROW_EXPORT(find_lines);

__global__ void empty_kernel(Member member, Array places, Word spared) {
    for (int64_t i = thread_in_grid(); i < places.size; i += threads_in_grid()) {
        if (places.as<const int64_t>()[i] < 0) continue;
        const int64_t line = (places.as<const int64_t>()[i] - member.lines) / member.line_bytes;
        Slot& slot = member.slot(line);
        if (!(slot.state & spared)) member.tag(line) = 0, slot.state &= ~(SLOT_READY | SLOT_DIRTY);
    }
}

// Empties the slots of the lines at these addresses, but for those with any bit of `spared`. Their locks stay.
void empty_lines(cudaStream_t stream, HostBytes member, Array places, Word spared) {
    launch(empty_kernel, {grid_for(places.size, 256), 256, stream}, member.read<Member>(), places, spared);
}
HOTROW_EXPORT(empty_lines);

__global__ void gather_kernel(Array places, int64_t line_bytes, char* records) {
    for (int64_t i = thread_in_grid() / WARP; i < places.size; i += threads_in_grid() / WARP)
        move_record(int64_t(records + i * line_bytes), places.as<const int64_t>()[i], line_bytes, false);
}

void gather_lines(cudaStream_t stream, Array places, int64_t line_bytes, char* records) {
    launch(gather_kernel, {grid_for(places.size * WARP, 256), 256, stream}, places, line_bytes, records);
}
HOTROW_EXPORT(gather_lines);

}  // namespace
}  // namespace hotrow
