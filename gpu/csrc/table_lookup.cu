// Lookups, the place of each id's gradient, and the gradients of per-sample weights.
//
// A lookup gives each thread one quad of a bag, so warps are full at any dim and need no shuffle. A thread sums its bag
// in order, as the CPU does. The time goes in waiting for rows, so it keeps several in flight: of one bag, or where
// bags hold about one id, of several bags.
#include "hotrow/shared/max_pooling.h"
#include "table_rows.cuh"

namespace hotrow {
namespace {

constexpr int IN_FLIGHT = 4;

struct Read {
    Feature feature;
    Addressing rows;
    Window window;
    int dim, format;

    __host__ __device__ bool has_singles() const { return feature.ids() <= feature.output_rows(); }
    __host__ __device__ int64_t bag_groups() const {
        return has_singles() ? ceil_div(feature.output_rows(), IN_FLIGHT) : feature.output_rows();
    }
};

struct Bag {
    int64_t begin, end;
};

__device__ Bag bag_of(const Feature& feature, const int64_t* offsets, int64_t row) {
    if (feature.pooling == POOL_NONE) return {feature.begin + row, feature.begin + row + 1};
    return {offsets[feature.first_bag + row], offsets[feature.first_bag + row + 1]};
}

struct Pooled {
    Quad sum;
    float bias;
    int64_t items;
};

// One quad of one id's row.
template <int FORMAT>
struct Item {
    static constexpr bool QUANTIZED = FORMAT >= ROW_INT8;
    int64_t place;
    Stored<FORMAT> stored;
    float weight, scale, bias;

    __device__ void find(bool exists, int64_t position, const int64_t* places, const float* weights) {
        place = exists ? places[position] : -1, weight = exists && weights ? weights[position] : 1;
    }

    template <bool WHOLE>
    __device__ void fetch(const Read& job, int column) {
        stored = Stored<FORMAT>::template load<WHOLE>(job.rows.weights(place), column, job.dim, place >= 0);
        if (QUANTIZED)
            scale = load_if(place >= 0, job.rows.state(place)), bias = load_if(place >= 0, job.rows.state(place) + 1);
    }

    __device__ void add_to(Pooled& pooled, int column) const {
        if (place < 0) return;
        const Quad values = stored.decode(column);
        const float factor = QUANTIZED ? weight * scale : weight;
        FOR_QUAD(i) pooled.sum.at[i] = fmaf(factor, values.at[i], pooled.sum.at[i]);
        if (QUANTIZED) pooled.bias = fmaf(weight, bias, pooled.bias);
        ++pooled.items;
    }

    __device__ void compete(Quad& best, uint32_t (&winners)[QUAD], uint32_t number, int column) const {
        if (place < 0) return;
        const Quad values = stored.decode(column);
        FOR_QUAD(i) {
            const float value = QUANTIZED ? values.at[i] * scale + bias : values.at[i];
            if (!winners[i] || value > best.at[i]) best.at[i] = value, winners[i] = number;
        }
    }

    __device__ static void deliver(const Read& job, Pooled pooled, int64_t row, int column) {
        if (QUANTIZED) FOR_QUAD(i) pooled.sum.at[i] += pooled.bias;
        if (job.feature.pooling == POOL_MEAN && pooled.items > 1)
            FOR_QUAD(i) pooled.sum.at[i] *= 1 / float(pooled.items);
        store_floats(job.window.data + row * job.window.stride, column, job.dim, pooled.sum);
    }
};

template <int FORMAT>
__device__ void fetch_all(Item<FORMAT> (&items)[IN_FLIGHT], const Read& job, int column) {
    uintptr_t bits = 0;
    UNROLLED(k, IN_FLIGHT) bits |= items[k].place < 0 ? 0 : uintptr_t(job.rows.weights(items[k].place));
    if (Stored<FORMAT>::is_whole_in(bits, column, job.dim))
        UNROLLED(k, IN_FLIGHT) items[k].template fetch<true>(job, column);
    else UNROLLED(k, IN_FLIGHT) items[k].template fetch<false>(job, column);
}

template <int FORMAT>
__device__ void pool(const Read& job, int64_t row, int column, const int64_t* offsets, const int64_t* places,
                     const float* weights) {
    const Bag bag = bag_of(job.feature, offsets, row);
    Pooled pooled{};
    for (int64_t position = bag.begin; position < bag.end; position += IN_FLIGHT) {
        Item<FORMAT> items[IN_FLIGHT] = {};
        UNROLLED(k, IN_FLIGHT) items[k].find(position + k < bag.end, position + k, places, weights);
        fetch_all(items, job, column);
        UNROLLED(k, IN_FLIGHT) items[k].add_to(pooled, column);
    }
    Item<FORMAT>::deliver(job, pooled, row, column);
}

// The bags from `first` on, `apart` from each other. If any has more than one id, it does nothing and returns false.
template <int FORMAT>
__device__ bool pool_singles(const Read& job, int64_t first, int64_t apart, int column, const int64_t* offsets,
                             const int64_t* places, const float* weights) {
    const int64_t rows = job.feature.output_rows();
    Bag bags[IN_FLIGHT];
    UNROLLED(k, IN_FLIGHT) bags[k] = first + k * apart < rows ? bag_of(job.feature, offsets, first + k * apart) : Bag{};
    bool singles = true;
    UNROLLED(k, IN_FLIGHT) singles &= bags[k].end - bags[k].begin <= 1;
    if (!singles) return false;
    Item<FORMAT> items[IN_FLIGHT] = {};
    UNROLLED(k, IN_FLIGHT) items[k].find(bags[k].begin < bags[k].end, bags[k].begin, places, weights);
    fetch_all(items, job, column);
    UNROLLED(k, IN_FLIGHT) {
        Pooled pooled{};
        items[k].add_to(pooled, column);
        if (first + k * apart < rows) Item<FORMAT>::deliver(job, pooled, first + k * apart, column);
    }
    return true;
}

template <int FORMAT>
__global__ void __launch_bounds__(TABLE_THREADS, 4)
    lookup_kernel(const __grid_constant__ Jobs<Read> jobs, const int64_t* offsets, const int64_t* places,
                  const float* weights) {
    const Worker worker = jobs.worker();
    const Read& job = jobs.at[worker.job];
    const int quads = quads_in(job.dim);
    const int64_t groups = job.bag_groups();
    for (int64_t i = worker.thread; i < groups * quads; i += worker.threads) {
        const int64_t first = quotient(i, quads);
        const int column = QUAD * int(i - first * quads);
        if (job.has_singles() && pool_singles<FORMAT>(job, first, groups, column, offsets, places, weights)) continue;
#pragma unroll 1
        for (int64_t row = first; row < job.feature.output_rows(); row += groups)
            pool<FORMAT>(job, row, column, offsets, places, weights);
    }
}

// By the rules of max_pooling.h.
template <int FORMAT>
__global__ void __launch_bounds__(TABLE_THREADS, 4)
    max_kernel(const __grid_constant__ Jobs<Read> jobs, const int64_t* offsets, const int64_t* places) {
    const Worker worker = jobs.worker();
    const Read& job = jobs.at[worker.job];
    const int quads = quads_in(job.dim);
    for (int64_t at = worker.thread; at < job.feature.bags * quads; at += worker.threads) {
        const int64_t row = quotient(at, quads);
        const int column = QUAD * int(at - row * quads);
        const Bag bag = bag_of(job.feature, offsets, row);
        Quad best{};
        uint32_t winners[QUAD] = {};
        for (int64_t position = bag.begin; position < bag.end; position += IN_FLIGHT) {
            Item<FORMAT> items[IN_FLIGHT] = {};
            UNROLLED(k, IN_FLIGHT) items[k].find(position + k < bag.end, position + k, places, nullptr);
            fetch_all(items, job, column);
            const uint32_t number = uint32_t(position - job.feature.begin + 1);
            UNROLLED(k, IN_FLIGHT) items[k].compete(best, winners, number + k, column);
        }
        if (job.feature.pooling == POOL_WINNERS) FOR_QUAD(i) best.at[i] = real_of(winners[i]);
        store_floats(job.window.data + row * job.window.stride, column, job.dim, best);
    }
}

// Each feature's window: those `listed`, or else its part of the array that holds them all.
std::vector<Window> windows_of(HostRows<const TableSpec> specs, HostRows<const Feature> features,
                               HostRows<const Window> listed, Strided joined) {
    if (listed.size) return {listed.begin(), listed.end()};
    std::vector<Window> windows;
    Window next{static_cast<float*>(joined.data), joined.strides[0]};
    for (const Feature& feature : features) {
        windows.push_back(next);
        next.data += feature.pooling == POOL_NONE ? feature.ids() * next.stride : specs[feature.table].dim;
    }
    return windows;
}

Read reading(const Feature& feature, HostRows<const TableSpec> specs, HostRows<const Addressing> rows, Window window) {
    return {feature, rows[feature.table], window, int(specs[feature.table].dim), int(specs[feature.table].format)};
}

void lookup(cudaStream_t stream, HostBytes specs, HostBytes addressing, HostBytes features, HostBytes listed,
            Strided joined, const int64_t* offsets, const int64_t* places, const float* weights) {
    constexpr decltype(&lookup_kernel<0>) KERNELS[] = {lookup_kernel<0>, lookup_kernel<1>, lookup_kernel<2>,
                                                       lookup_kernel<3>, lookup_kernel<4>};
    constexpr decltype(&max_kernel<0>) MAX_KERNELS[] = {max_kernel<0>, max_kernel<1>, max_kernel<2>, max_kernel<3>,
                                                        max_kernel<4>};
    JobList<Read> by_format[ROW_INT4 + 1];
    std::vector<Read> maxima;
    const std::vector<Window> windows = windows_of(specs, features, listed, joined);
    int64_t number = 0;
    for (const Feature& feature : HostRows<const Feature>(features)) {
        const Read job = reading(feature, specs, addressing, windows.at(number++));
        if (feature.pooling == POOL_MAX || feature.pooling == POOL_WINNERS) maxima.push_back(job);
        else by_format[job.format].add(job, job.bag_groups() * quads_in(job.dim));
    }
    for (int format = 0; format <= ROW_INT4; ++format)
        by_format[format].run(KERNELS[format], stream, offsets, places, weights);
    for (int format = 0; format <= ROW_INT4 && !maxima.empty(); ++format) {
        JobList<Read> jobs;
        for (const Read& job : maxima)
            if (job.format == format) jobs.add(job, job.feature.bags * quads_in(job.dim));
        jobs.run(MAX_KERNELS[format], stream, offsets, places);
    }
}
HOTROW_EXPORT(lookup);

struct Locate {
    Feature feature;
    Window window;
    Team team;  // about as large as the feature's bags
};

__global__ void __launch_bounds__(TABLE_THREADS)
    locate_kernel(const __grid_constant__ Jobs<Locate> jobs, const int64_t* offsets, const int64_t* ids,
                  const float* weights, Term* terms) {
    const Worker worker = jobs.worker();
    const Locate& job = jobs.at[worker.job];
    const Team team = job.team;
    for (int64_t row = worker.team(team); row < job.feature.output_rows(); row += worker.teams(team)) {
        const Bag bag = bag_of(job.feature, offsets, row);
        int64_t items = 0;
        if (job.feature.pooling == POOL_MEAN) {
            for (int64_t i = bag.begin + team.lane(); i < bag.end; i += team.size) items += ids[i] >= 0;
            items = team.sum(items);
        }
        const float part = 1 / float(greater(items, 1));
        for (int64_t i = bag.begin + team.lane(); i < bag.end; i += team.size)
            terms[i] = {job.window.data + row * job.window.stride, part, weights ? weights[i] : 1};
    }
}

void locate_gradients(cudaStream_t stream, HostBytes specs, HostBytes features, HostBytes listed, Strided joined,
                      const int64_t* offsets, const int64_t* ids, const float* weights, Term* terms) {
    const std::vector<Window> windows = windows_of(specs, features, listed, joined);
    JobList<Locate> jobs;
    int64_t number = 0;
    for (const Feature& feature : HostRows<const Feature>(features)) {
        const Team team = Team::for_items(feature.ids() / greater(feature.output_rows(), 1));
        jobs.add({feature, windows.at(number++), team}, feature.output_rows() * team.size);
    }
    jobs.run(locate_kernel, stream, offsets, ids, weights, terms);
}
HOTROW_EXPORT(locate_gradients);

constexpr int SCREENED_PER_THREAD = 4;  // quads

struct Screen {
    Window window;
    int64_t rows;
    int dim;
};

__global__ void __launch_bounds__(TABLE_THREADS)
    screen_kernel(const __grid_constant__ Jobs<Screen> jobs, float limit, int64_t* suspect) {
    const Worker worker = jobs.worker();
    const Screen& job = jobs.at[worker.job];
    const int quads = quads_in(job.dim);
    bool harmless = true;
    for (int64_t at = worker.thread; at < job.rows * quads; at += worker.threads) {
        const int64_t row = quotient(at, quads);
        const Quad quad = load_floats(job.window.data + row * job.window.stride, QUAD * int(at - row * quads), job.dim);
        FOR_QUAD(i) harmless &= fabsf(quad.at[i]) < limit;
    }
    if (!__all_sync(ALL_LANES, harmless) && threadIdx.x % WARP == 0) *suspect = 1;
}

// Sets `suspect`, in a `Report`, unless every gradient and per-sample weight of the training tables is harmless.
void screen_gradients(cudaStream_t stream, HostBytes specs, HostBytes features, HostBytes listed, Strided joined,
                      Array ids, float* weights, float scale, int64_t* suspect) {
    const std::vector<Window> windows = windows_of(specs, features, listed, joined);
    JobList<Screen> jobs;
    const auto add = [&](Screen job) { jobs.add(job, ceil_div(job.rows * quads_in(job.dim), SCREENED_PER_THREAD)); };
    int64_t number = 0, widest = 1;
    for (const Feature& feature : HostRows<const Feature>(features)) {
        const TableSpec& spec = HostRows<const TableSpec>(specs)[feature.table];
        const Window window = windows.at(number++);
        if (spec.trains) add({window, feature.output_rows(), int(spec.dim)});
        widest = greater(widest, spec.dim);
    }
    if (weights) add({{weights, 1}, ids.size, 1});
    jobs.run(screen_kernel, stream, harmless_magnitude(ids.size, widest, scale, weights != nullptr), suspect);
}
HOTROW_EXPORT(screen_gradients);

__global__ void __launch_bounds__(TABLE_THREADS)
    weight_gradients_kernel(const __grid_constant__ Jobs<Read> jobs, const int64_t* places, const Term* terms,
                            float* dots) {
    const Worker worker = jobs.worker();
    const Read& job = jobs.at[worker.job];
    const Team team = Team::for_items(quads_in(job.dim));
    for (int64_t at = job.feature.begin + worker.team(team); at < job.feature.end; at += worker.teams(team)) {
        const int64_t place = places[at];
        const Term term = terms[at];
        float dot = 0;
        for (int column = QUAD * team.lane(); column < job.dim && place >= 0; column += QUAD * team.size) {
            Quad values = load_weights(job.rows.weights(place), job.format, column, job.dim);
            const Quad gradient = load_floats(term.gradient, column, job.dim);
            if (job.format >= ROW_INT8)
                FOR_QUAD(i) values.at[i] = fmaf(values.at[i], job.rows.state(place)[0], job.rows.state(place)[1]);
            FOR_QUAD(i) dot = fmaf(values.at[i], gradient.at[i] * term.inverse_count, dot);
        }
        dot = team.sum(dot);
        if (team.lane() == 0) dots[at] = dot;
    }
}

void weight_gradients(cudaStream_t stream, HostBytes specs, HostBytes addressing, HostBytes features,
                      const int64_t* places, const Term* terms, float* dots) {
    JobList<Read> jobs;
    for (const Feature& feature : HostRows<const Feature>(features)) {
        const Read job = reading(feature, specs, addressing, {});
        jobs.add(job, feature.ids() * Team::for_items(quads_in(job.dim)).size);
    }
    jobs.run(weight_gradients_kernel, stream, places, terms, dots);
}
HOTROW_EXPORT(weight_gradients);

}  // namespace
}  // namespace hotrow
