// Lookups. A thread takes a few neighbouring columns of a bag, so warps are full at any dim and need no shuffle.
//
// A thread sums its bag in order, as the CPU does. The time goes in waiting for rows, so it keeps several in flight: of
// one bag, or where bags hold about one id, of several bags.
//
// A long bag would leave most of the device idle. So an earlier launch sums each of its pieces as if that were a bag,
// and the bag's own thread adds those up in order. The bits then still follow from the bag's ids alone. Among any
// LONG_BAG positions at most one long bag begins, and at most one later piece, so two slots for each such stretch hold
// all partial sums, and a thread finds the piece of its slot without any list having been made.
#include <optional>

#include "hotrow/shared/max_pooling.h"
#include "table_rows.cuh"

namespace hotrow {
namespace {

constexpr int IN_FLIGHT = 4;

// The columns of one thread. Eight 16-bit ones are the widest load, and more would not fit in the registers.
__host__ __device__ constexpr int width_for(int format) { return format == ROW_FLOAT32 ? QUAD : 2 * QUAD; }

struct Read {
    Feature feature;
    Addressing rows;
    Window window;
    float* partials;  // null if no bag is long
    int dim;
    bool of_pieces;  // it fills the slots, which then stand for the bags

    __host__ __device__ int64_t stretches() const { return ceil_div(feature.ids(), LONG_BAG); }
    __host__ __device__ int64_t bags() const { return of_pieces ? 2 * stretches() : feature.output_rows(); }
    __host__ __device__ bool has_singles() const { return feature.ids() <= bags(); }
    __host__ __device__ int64_t bag_groups() const { return has_singles() ? ceil_div(bags(), IN_FLIGHT) : bags(); }

    // A slot has a quad that starts with the bias and the number of items, and then the sums.
    __host__ __device__ int64_t slot_floats() const { return QUAD * (1 + int64_t(quads_in(dim))); }
    __device__ Quad* slot(int64_t number) const { return reinterpret_cast<Quad*>(partials + number * slot_floats()); }
};

// First pieces come after all others, so that a warp's slots are alike. Many slots are empty.
__device__ Bag piece_in(const Read& job, const int64_t* offsets, int64_t slot) {
    const bool first = slot >= job.stretches();
    const int64_t stretch = job.feature.begin + (first ? slot - job.stretches() : slot) * LONG_BAG;
    const int64_t probe = first ? stretch + LONG_BAG - 1 : stretch;
    if (probe >= job.feature.end) return {};
    int64_t low = 0, high = job.feature.bags - 1;
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (offsets[job.feature.first_bag + middle + 1] > probe) high = middle;
        else low = middle + 1;
    }
    const Bag bag = bag_of(job.feature, offsets, low);
    if (bag.end - bag.begin <= LONG_BAG || first != (bag.begin >= stretch)) return {};
    const int64_t begin = first ? bag.begin : bag.begin + ceil_div(stretch - bag.begin, LONG_BAG) * LONG_BAG;
    return {begin, clamp(bag.end, begin, begin + LONG_BAG)};
}

template <int WIDTH>
struct Pooled {
    Quad sums[WIDTH / QUAD];
    float bias;
    int64_t items;

    __device__ void keep(const Read& job, int64_t slot, int column) const {
        if (column == 0) store(job.slot(slot), Quad{{bias, float(items)}});
        UNROLLED(q, WIDTH / QUAD)
            if (column + q * QUAD < job.dim) store(job.slot(slot) + 1 + column / QUAD + q, sums[q]);
    }

    __device__ void add_pieces(const Read& job, Bag bag, int column) {
        const int64_t first = (bag.begin - job.feature.begin) / LONG_BAG;
        const int64_t count = ceil_div(bag.end - bag.begin, LONG_BAG);
#pragma unroll 2
        for (int64_t piece = 0; piece < count; ++piece) {
            const Quad* slot = job.slot(first + (piece ? piece : job.stretches()));
            const Quad head = load(slot);
            bias += head.at[0], items += int(head.at[1]);
            UNROLLED(q, WIDTH / QUAD) {
                const Quad part = load_if(column + q * QUAD < job.dim, slot + 1 + column / QUAD + q);
                FOR_QUAD(i) sums[q].at[i] += part.at[i];
            }
        }
    }

    __device__ void deliver(const Read& job, bool quantized, int64_t row, int column) const {
        UNROLLED(q, WIDTH / QUAD) {
            Quad quad = sums[q];
            if (quantized) FOR_QUAD(i) quad.at[i] += bias;
            if (job.feature.pooling == POOL_MEAN && items > 1) FOR_QUAD(i) quad.at[i] *= 1 / float(items);
            store_floats(job.window.data + row * job.window.stride, column + q * QUAD, job.dim, quad);
        }
    }
};

// One thread's columns of one id's row.
template <int FORMAT, int WIDTH = width_for(FORMAT)>
struct Item {
    static constexpr bool QUANTIZED = FORMAT >= ROW_INT8;
    int64_t place;
    Stored<FORMAT, WIDTH> stored;
    float weight, scale, bias;

    __device__ void find(bool exists, int64_t position, const int64_t* places, const float* weights) {
        place = exists ? places[position] : -1, weight = exists && weights ? weights[position] : 1;
    }

    template <bool WHOLE>
    __device__ void fetch(const Read& job, int column) {
        stored = Stored<FORMAT, WIDTH>::template load<WHOLE>(job.rows.weights(place), column, job.dim, place >= 0);
        if (QUANTIZED)
            scale = load_if(place >= 0, job.rows.state(place)), bias = load_if(place >= 0, job.rows.state(place) + 1);
    }

    __device__ void add_to(Pooled<WIDTH>& pooled, int column) const {
        if (place < 0) return;
        const Pack<float, WIDTH> values = stored.decode(column);
        const float factor = QUANTIZED ? weight * scale : weight;
        UNROLLED(i, WIDTH) {
            float& sum = pooled.sums[i / QUAD].at[i % QUAD];
            sum = fmaf(factor, values.at[i], sum);
        }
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
};

template <int FORMAT, int WIDTH>
__device__ void fetch_all(Item<FORMAT, WIDTH> (&items)[IN_FLIGHT], const Read& job, int column) {
    uintptr_t bits = 0;
    UNROLLED(k, IN_FLIGHT) bits |= items[k].place < 0 ? 0 : uintptr_t(job.rows.weights(items[k].place));
    if (Stored<FORMAT, WIDTH>::is_whole_in(bits, column, job.dim))
        UNROLLED(k, IN_FLIGHT) items[k].template fetch<true>(job, column);
    else UNROLLED(k, IN_FLIGHT) items[k].template fetch<false>(job, column);
}

template <int FORMAT>
__device__ void pool(const Read& job, int64_t row, int column, const int64_t* offsets, const int64_t* places,
                     const float* weights) {
    const Bag bag = job.of_pieces ? piece_in(job, offsets, row) : bag_of(job.feature, offsets, row);
    if (job.of_pieces && bag.begin == bag.end) return;
    Pooled<width_for(FORMAT)> pooled{};
    if (job.partials && bag.end - bag.begin > LONG_BAG) {
        pooled.add_pieces(job, bag, column);
    } else {
        for (int64_t position = bag.begin; position < bag.end; position += IN_FLIGHT) {
            Item<FORMAT> items[IN_FLIGHT] = {};
            UNROLLED(k, IN_FLIGHT) items[k].find(position + k < bag.end, position + k, places, weights);
            fetch_all(items, job, column);
            UNROLLED(k, IN_FLIGHT) items[k].add_to(pooled, column);
        }
    }
    if (job.of_pieces) pooled.keep(job, row, column);
    else pooled.deliver(job, Item<FORMAT>::QUANTIZED, row, column);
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
        Pooled<width_for(FORMAT)> pooled{};
        items[k].add_to(pooled, column);
        if (first + k * apart < rows) pooled.deliver(job, Item<FORMAT>::QUANTIZED, first + k * apart, column);
    }
    return true;
}

template <int FORMAT>
__global__ void __launch_bounds__(TABLE_THREADS, 4)
    lookup_kernel(const __grid_constant__ Jobs<Read> jobs, const int64_t* offsets, const int64_t* places,
                  const float* weights) {
    constexpr int WIDTH = width_for(FORMAT);
    const Worker worker = jobs.worker();
    const Read& job = jobs.at[worker.job];
    const int lanes = int(ceil_div(job.dim, WIDTH));
    const int64_t groups = job.bag_groups();
    for (int64_t i = worker.thread; i < groups * lanes; i += worker.threads) {
        const int64_t first = quotient(i, lanes);
        const int column = WIDTH * int(i - first * lanes);
        if (job.has_singles() && pool_singles<FORMAT>(job, first, groups, column, offsets, places, weights)) continue;
#pragma unroll 1
        for (int64_t row = first; row < job.bags(); row += groups)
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
            Item<FORMAT, QUAD> items[IN_FLIGHT] = {};
            UNROLLED(k, IN_FLIGHT) items[k].find(position + k < bag.end, position + k, places, nullptr);
            fetch_all(items, job, column);
            const uint32_t number = uint32_t(position - job.feature.begin + 1);
            UNROLLED(k, IN_FLIGHT) items[k].compete(best, winners, number + k, column);
        }
        if (job.feature.pooling == POOL_WINNERS) FOR_QUAD(i) best.at[i] = real_of(winners[i]);
        store_floats(job.window.data + row * job.window.stride, column, job.dim, best);
    }
}

// `offsets` are on the host. Short bags are passed over many at a time.
bool has_long_bags(cudaStream_t, HostBytes offsets, const void* on_device) {
    constexpr int64_t AT_ONCE = 64;
    const HostRows<const int64_t> at(offsets);
    for (int64_t first = 0; first + 1 < at.size; first += AT_ONCE) {
        const int64_t last = lesser(first + AT_ONCE, at.size - 1);
        for (int64_t bag = first; bag < last && at.data[last] - at.data[bag] > LONG_BAG; ++bag)
            if (at.data[bag + 1] - at.data[bag] > LONG_BAG) return true;
    }
    return false;
}
HOTROW_EXPORT(has_long_bags);

// The floats of its slots, which is 0 for a feature that has no sum of a long bag.
int64_t piece_floats_of(const Read& job) {
    const bool sums = job.feature.pooling == POOL_SUM || job.feature.pooling == POOL_MEAN;
    return sums && job.feature.ids() > LONG_BAG ? 2 * job.stretches() * job.slot_floats() : 0;
}

int64_t piece_floats(cudaStream_t, HostBytes specs, HostBytes features, const void* on_device) {
    int64_t floats = 0;
    for (const Feature& feature : HostRows<const Feature>(features))
        floats += piece_floats_of({feature, {}, {}, nullptr, int(HostRows<const TableSpec>(specs)[feature.table].dim)});
    return floats;
}
HOTROW_EXPORT(piece_floats);

// `partials` has `piece_floats`, or is null if no bag is long.
void lookup(cudaStream_t stream, HostBytes specs, HostBytes addressing, HostBytes features, HostBytes listed,
            Strided joined, const int64_t* offsets, const int64_t* places, const float* weights, float* partials) {
    constexpr decltype(&lookup_kernel<0>) KERNELS[] = {lookup_kernel<0>, lookup_kernel<1>, lookup_kernel<2>,
                                                       lookup_kernel<3>, lookup_kernel<4>};
    constexpr decltype(&max_kernel<0>) MAX_KERNELS[] = {max_kernel<0>, max_kernel<1>, max_kernel<2>, max_kernel<3>,
                                                        max_kernel<4>};
    struct Lists {
        JobList<Read> pieces, sums, maxima;
    };
    std::optional<Lists> by_format[ROW_INT4 + 1];
    const std::vector<Window> windows = windows_of(specs, features, listed, joined);
    int64_t number = 0;
    for (const Feature& feature : HostRows<const Feature>(features)) {
        const TableSpec& spec = HostRows<const TableSpec>(specs)[feature.table];
        const Addressing rows = HostRows<const Addressing>(addressing)[feature.table];
        Read job{feature, rows, windows.at(number++), nullptr, int(spec.dim), false};
        Lists& lists = by_format[spec.format] ? *by_format[spec.format] : by_format[spec.format].emplace();
        if (feature.pooling == POOL_MAX || feature.pooling == POOL_WINNERS) {
            lists.maxima.add(job, feature.bags * quads_in(job.dim));
            continue;
        }
        const int64_t lanes = ceil_div(job.dim, width_for(int(spec.format)));
        if (partials && piece_floats_of(job)) {
            job.partials = std::exchange(partials, partials + piece_floats_of(job));
            Read pieces = job;
            pieces.of_pieces = true;
            lists.pieces.add(pieces, pieces.bags() * lanes);
        }
        lists.sums.add(job, job.bag_groups() * lanes);
    }
    for (int format = 0; format <= ROW_INT4; ++format) {
        if (!by_format[format]) continue;
        by_format[format]->pieces.run(KERNELS[format], stream, offsets, places, weights);
        by_format[format]->sums.run(KERNELS[format], stream, offsets, places, weights);
        by_format[format]->maxima.run(MAX_KERNELS[format], stream, offsets, places);
    }
}
HOTROW_EXPORT(lookup);

}  // namespace
}  // namespace hotrow
