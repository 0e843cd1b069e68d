// Lookups, the place of each id's gradient, and the gradients of per-sample weights.
//
// A lookup gives each thread one quad of one bag, so warps are full at any dim and need no shuffle. A thread sums its
// bag in order, as the CPU does, with several rows in flight: the time goes in waiting for them.
#include "table_rows.cuh"

namespace hotrow {
namespace {

constexpr int IN_FLIGHT = 4;

struct Read {
    Feature feature;
    Addressing rows;
    Window window;
    int dim, format;
};

struct Bag {
    int64_t begin, end;
};

__device__ Bag bag_of(const Feature& feature, const int64_t* offsets, int64_t row) {
    if (feature.pooling == POOL_NONE) return {feature.begin + row, feature.begin + row + 1};
    return {offsets[feature.first_bag + row], offsets[feature.first_bag + row + 1]};
}

template <int FORMAT>
__device__ Quad pool(const Read& job, Bag bag, int column, const int64_t* places, const float* weights) {
    constexpr bool QUANTIZED = FORMAT >= ROW_INT8;
    Quad sum{};
    float bias = 0;
    int64_t items = 0;
    for (int64_t position = bag.begin; position < bag.end; position += IN_FLIGHT) {
        int64_t place[IN_FLIGHT];
        Stored<FORMAT> stored[IN_FLIGHT] = {};
        float weight[IN_FLIGHT], row_scale[IN_FLIGHT] = {}, row_bias[IN_FLIGHT] = {};
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            place[k] = position + k < bag.end ? places[position + k] : -1;
            weight[k] = weights && position + k < bag.end ? weights[position + k] : 1;
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            if (place[k] < 0) continue;
            stored[k] = Stored<FORMAT>::load(job.rows.weights(place[k]), column, job.dim);
            if (QUANTIZED) row_scale[k] = job.rows.state(place[k])[0], row_bias[k] = job.rows.state(place[k])[1];
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            if (place[k] < 0) continue;
            const Quad values = stored[k].decode(column);
            const float scale = QUANTIZED ? weight[k] * row_scale[k] : weight[k];
            FOR_QUAD(i) sum.at[i] = fmaf(scale, values.at[i], sum.at[i]);
            if (QUANTIZED) bias = fmaf(weight[k], row_bias[k], bias);
            ++items;
        }
    }
    if (QUANTIZED) FOR_QUAD(i) sum.at[i] += bias;
    if (job.feature.pooling == POOL_MEAN && items > 1) FOR_QUAD(i) sum.at[i] *= 1 / float(items);
    return sum;
}

template <int FORMAT>
__global__ void __launch_bounds__(TABLE_THREADS)
    lookup_kernel(const __grid_constant__ Jobs<Read> jobs, const int64_t* offsets, const int64_t* places,
                  const float* weights) {
    const Share share = jobs.share();
    const Read& job = jobs.at[share.job];
    const int quads = quads_in(job.dim);
    for (int64_t i = share.thread; i < job.feature.output_rows() * quads; i += share.threads) {
        const int64_t row = i >> 32 ? i / quads : uint32_t(i) / uint32_t(quads);  // 64-bit division is a subroutine
        const int column = QUAD * int(i - row * quads);
        const Quad sum = pool<FORMAT>(job, bag_of(job.feature, offsets, row), column, places, weights);
        store_floats(job.window.data + row * job.window.stride, column, job.dim, sum);
    }
}

Read reading(const Feature& feature, HostRows<const TableSpec> specs, HostRows<const Addressing> rows, Window window) {
    return {feature, rows[feature.table], window, int(specs[feature.table].dim), int(specs[feature.table].format)};
}

void lookup(cudaStream_t stream, HostBytes specs, HostBytes addressing, HostBytes features, HostBytes windows,
            const int64_t* offsets, const int64_t* places, const float* weights) {
    constexpr decltype(&lookup_kernel<0>) KERNELS[] = {lookup_kernel<0>, lookup_kernel<1>, lookup_kernel<2>,
                                                       lookup_kernel<3>, lookup_kernel<4>};
    JobList<Read> by_format[ROW_INT4 + 1];
    int64_t number = 0;
    for (const Feature& feature : HostRows<const Feature>(features)) {
        const Read job = reading(feature, specs, addressing, HostRows<Window>(windows)[number++]);
        by_format[job.format].add(job, feature.output_rows() * quads_in(job.dim));
    }
    for (int format = 0; format <= ROW_INT4; ++format)
        by_format[format].run(KERNELS[format], stream, offsets, places, weights);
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
    const Share share = jobs.share();
    const Locate& job = jobs.at[share.job];
    const Team team = job.team;
    for (int64_t row = share.team(team); row < job.feature.output_rows(); row += share.teams(team)) {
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

void locate_gradients(cudaStream_t stream, HostBytes features, HostBytes windows, const int64_t* offsets,
                      const int64_t* ids, const float* weights, Term* terms) {
    JobList<Locate> jobs;
    int64_t number = 0;
    for (const Feature& feature : HostRows<const Feature>(features)) {
        const Team team = Team::for_items(feature.ids() / greater(feature.output_rows(), 1));
        jobs.add({feature, HostRows<Window>(windows)[number++], team}, feature.output_rows() * team.size);
    }
    jobs.run(locate_kernel, stream, offsets, ids, weights, terms);
}
HOTROW_EXPORT(locate_gradients);

__global__ void __launch_bounds__(TABLE_THREADS)
    weight_gradients_kernel(const __grid_constant__ Jobs<Read> jobs, const int64_t* places, const Term* terms,
                            float* dots) {
    const Share share = jobs.share();
    const Read& job = jobs.at[share.job];
    const Team team = Team::for_items(quads_in(job.dim));
    for (int64_t at = job.feature.begin + share.team(team); at < job.feature.end; at += share.teams(team)) {
        const int64_t place = places[at];
        const Term term = terms[at];
        float dot = 0;
        for (int column = QUAD * team.lane(); column < job.dim && place >= 0; column += QUAD * team.size) {
            Quad values = load_weights(job.rows.weights(place), job.format, column, job.dim);
            const Quad gradient = load_floats(term.gradient, column, job.dim);
            if (job.format >= ROW_INT8)
                FOR_QUAD(i) values.at[i] = fmaf(values.at[i], job.rows.state(place)[0], job.rows.state(place)[1]);
            FOR_QUAD(i) dot = fmaf(values.at[i], gradient.at[i] * term.share, dot);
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
