// The bounds check. It runs at the speed of memory, which takes full occupancy, and so at most 32 registers.
//
// A table's ids are contiguous, so they are read as one run, whatever the bags. The mode is a template argument, the
// ends of the offsets are checked by one thread before the loops, and a thread keeps its tally to itself until after
// them. Nothing traps or asserts: the host raises from the verdict, and the context stays usable.
#include "tables.cuh"

namespace hotrow {
namespace {

// A bad id is noticed, or counted and located, or becomes 0, or becomes -1. Noticing takes no atomics, so its verdict
// may be in host memory.
enum class Mode { notice, find, repair, drop };

using Counter = unsigned long long;
constexpr int POSITION_BITS = 40, TILE = 1 << 14, BYTES_IN_FLIGHT = 32;

// All zeros at first.
struct Verdict {
    Counter bad_arguments, bad_ids;
    Counter first;  // the complement of the least feature << POSITION_BITS | position
};

// At most TILE ids of one table, shared by the block.
template <Mode MODE, typename Id>
__device__ void check_tile(Id* ids, int64_t begin, int count, int64_t rows, Counter feature, Verdict* verdict) {
    constexpr int IN_FLIGHT = BYTES_IN_FLIGHT / sizeof(Id);
    Id* tile = ids + begin;
    int faults = 0, first = TILE;
#pragma unroll 1
    for (int base = threadIdx.x; base < count; base += IN_FLIGHT * TABLE_THREADS) {
        Id values[IN_FLIGHT];
        UNROLLED(k, IN_FLIGHT) values[k] = base + k * TABLE_THREADS < count ? tile[base + k * TABLE_THREADS] : -1;
        UNROLLED(k, IN_FLIGHT) {
            if (uint64_t(int64_t(values[k])) + 1 <= uint64_t(rows)) continue;
            if (MODE <= Mode::find) ++faults, first = min(first, base + k * TABLE_THREADS);
            else tile[base + k * TABLE_THREADS] = MODE == Mode::repair ? 0 : -1;
        }
    }
    if (MODE == Mode::notice && faults) verdict->bad_ids = 1;
    if (MODE == Mode::find && faults) {
        atomicAdd(&verdict->bad_ids, Counter(faults));
        atomicMax(&verdict->first, ~(feature << POSITION_BITS | Counter(begin + first)));
    }
}

__global__ void __launch_bounds__(TABLE_THREADS, 8)
    bounds_arguments_kernel(Indices rows, Indices offsets, int64_t total, Verdict* verdict) {
    bool bad = thread_in_grid() == 0 && (offsets[0] != 0 || offsets[offsets.size - 1] != total);
#pragma unroll 2
    for (int64_t i = thread_in_grid() + 1; i < offsets.size; i += threads_in_grid()) bad |= offsets[i] < offsets[i - 1];
#pragma unroll 1
    for (int64_t i = thread_in_grid(); i < rows.size; i += threads_in_grid()) bad |= rows[i] < 0;
    if (bad) verdict->bad_arguments = 1;
}

void check_arguments(cudaStream_t stream, Indices rows, Indices offsets, int64_t total, Verdict* verdict) {
    require(offsets.size > 0, "there are no offsets");
    launch(bounds_arguments_kernel, {grid_for(offsets.size, 1024), TABLE_THREADS, stream}, rows, offsets, total,
           verdict);
}
HOTROW_EXPORT(check_arguments);

// A block takes a tile of the ids, and finds the tables in it. It is safe with any offsets.
template <Mode MODE, typename Id>
__global__ void __launch_bounds__(TABLE_THREADS, 8)
    bounds_check_kernel(Indices rows, Id* ids, int64_t total, Indices offsets, int64_t bags, Verdict* verdict) {
    const int64_t tile = int64_t(blockIdx.x) * TILE;
    const int size = int(lesser(total - tile, TILE));
    int table = 0;
    for (int last = int(rows.size) - 1; table < last;) {
        const int middle = table + (last - table) / 2;
        if (offsets[(middle + 1) * bags] > tile) last = middle;
        else table = middle + 1;
    }
#pragma unroll 1
    for (int done = 0; done < size && table < rows.size; ++table) {
        const int end = int(clamp(offsets[(table + 1) * bags], tile + done, tile + size) - tile);
        check_tile<MODE>(ids, tile + done, end - done, rows[table], 0, verdict);
        done = end;
    }
}

template <typename Id>
void check_ids_as(cudaStream_t stream, Indices rows, Indices ids, Indices offsets, Mode mode, Verdict* verdict) {
    const auto kernel = mode == Mode::notice ? bounds_check_kernel<Mode::notice, Id>
                        : mode == Mode::find ? bounds_check_kernel<Mode::find, Id>
                                             : bounds_check_kernel<Mode::repair, Id>;
    launch(kernel, {unsigned(ceil_div(ids.size, TILE)), TABLE_THREADS, stream}, rows, ids.as<Id>(), ids.size, offsets,
           (offsets.size - 1) / greater(rows.size, 1), verdict);
}

void check_ids(cudaStream_t stream, Indices rows, Indices ids, Indices offsets, Mode mode, Verdict* verdict) {
    require(rows.size <= INT32_MAX, "there are too many tables");
    if (ids.element == Element::int64) check_ids_as<int64_t>(stream, rows, ids, offsets, mode, verdict);
    else check_ids_as<int32_t>(stream, rows, ids, offsets, mode, verdict);
}
HOTROW_EXPORT(check_ids);

struct CheckedFeature {
    int64_t number, rows, table, pooling, first_bag, bags;
};

// What noticing tells the host of a query. A `Feature` for each of its features follows.
struct Notice : Verdict {
    Counter long_bags;
};

// The offsets of a query are known to be good. With `only_rows`, -1 is noticed too.
template <Mode MODE>
__global__ void __launch_bounds__(TABLE_THREADS, 8)
    bounds_query_kernel(const __grid_constant__ Jobs<CheckedFeature> jobs, int64_t* ids, const int64_t* offsets,
                        bool only_rows, Notice* verdict) {
    constexpr int SMALL_TILE = TILE / 8;
    const Worker worker = jobs.worker();
    const CheckedFeature& job = jobs.at[worker.job];
    offsets += job.first_bag;
    const int64_t begin = offsets[0], end = offsets[job.bags];
    if (MODE == Mode::notice) {
        Feature* features = reinterpret_cast<Feature*>(verdict + 1);
        if (worker.thread == 0) features[job.number] = {job.table, job.pooling, job.first_bag, job.bags, begin, end};
        bool long_bags = false, no_items = false;
#pragma unroll 1
        for (int64_t bag = worker.thread; job.pooling != POOL_NONE && bag < job.bags; bag += worker.threads)
            long_bags |= offsets[bag + 1] - offsets[bag] > LONG_BAG;
#pragma unroll 1
        for (int64_t i = begin + worker.thread; only_rows && i < end; i += worker.threads) no_items |= ids[i] < 0;
        if (long_bags) verdict->long_bags = 1;
        if (no_items) verdict->bad_ids = 1;
    }
    const unsigned stride = unsigned(worker.threads / TABLE_THREADS * SMALL_TILE);
#pragma unroll 1
    for (int64_t tile = begin + worker.thread / TABLE_THREADS * SMALL_TILE; tile < end; tile += stride)
        check_tile<MODE>(ids, tile, int(lesser(end - tile, SMALL_TILE)), job.rows, job.number, verdict);
}

// `features` is `Query.features`. Only a notice needs more room than a `Verdict`.
void check_query(cudaStream_t stream, HostBytes specs, HostBytes features, Array ids, const int64_t* offsets, Mode mode,
                 bool only_rows, Notice* verdict) {
    const HostRows<const int64_t[4]> given(features);
    JobList<CheckedFeature> jobs;
    for (int64_t i = 0; i < given.size; ++i) {
        const auto [table, pooling, first_bag, bags] = given[i];
        jobs.add({i, HostRows<const TableSpec>(specs)[table].rows, table, pooling, first_bag, bags},
                 greater(ids.size / given.size, bags) / 4 + 1);
    }
    const auto kernel = mode == Mode::notice ? bounds_query_kernel<Mode::notice>
                        : mode == Mode::find ? bounds_query_kernel<Mode::find>
                                             : bounds_query_kernel<Mode::drop>;
    jobs.run(kernel, stream, ids.as<int64_t>(), offsets, only_rows, verdict);
}
HOTROW_EXPORT(check_query);

}  // namespace
}  // namespace hotrow
