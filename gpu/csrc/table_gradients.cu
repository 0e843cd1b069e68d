// The gradient of a lookup's result: the place of each id's part, a first check, and that of the per-sample weights.
#include "table_rows.cuh"

namespace hotrow {
namespace {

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

struct Dotted {
    Feature feature;
    Addressing rows;
    int dim, format;
};

__global__ void __launch_bounds__(TABLE_THREADS)
    weight_gradients_kernel(const __grid_constant__ Jobs<Dotted> jobs, const int64_t* places, const Term* terms,
                            float* dots) {
    const Worker worker = jobs.worker();
    const Dotted& job = jobs.at[worker.job];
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
    JobList<Dotted> jobs;
    for (const Feature& feature : HostRows<const Feature>(features)) {
        const TableSpec& spec = HostRows<const TableSpec>(specs)[feature.table];
        jobs.add({feature, HostRows<const Addressing>(addressing)[feature.table], int(spec.dim), int(spec.format)},
                 feature.ids() * Team::for_items(quads_in(spec.dim)).size);
    }
    jobs.run(weight_gradients_kernel, stream, places, terms, dots);
}
HOTROW_EXPORT(weight_gradients);

}  // namespace

void locate_gradients(cudaStream_t stream, HostBytes specs, HostBytes features, HostBytes listed, Strided joined,
                      const int64_t* offsets, const int64_t* ids, const float* weights, bool long_bags, Term* terms) {
    const std::vector<Window> windows = windows_of(specs, features, listed, joined);
    JobList<Locate> jobs;
    int64_t number = 0;
    for (const Feature& feature : HostRows<const Feature>(features)) {
        const bool uneven = long_bags && feature.pooling != POOL_NONE;
        const Team team = Team::for_items(uneven ? WARP : feature.ids() / greater(feature.output_rows(), 1));
        jobs.add({feature, windows.at(number++), team}, feature.output_rows() * team.size);
    }
    jobs.run(locate_kernel, stream, offsets, ids, weights, terms);
}
HOTROW_EXPORT(locate_gradients);

}  // namespace hotrow
