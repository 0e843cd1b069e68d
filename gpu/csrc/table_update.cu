// Sums each distinct row's gradient, and either steps the row with it or hands it back. There are no atomics.
//
// A team of lanes takes a row. A *heavy* row, with more than PIECE entries, would hold its team up, so its pieces are
// first summed by teams of their own, and then added up in a tree of the same fan-in. The order of every sum follows
// from the row's own entries, so the bits are the same in every run and for every placement.
//
// Among any PIECE entries, at most one heavy row begins, and at most one later piece. So two slots for each such window
// hold all the partial sums, and a team finds the piece of its slot without any list having been made.
#include "table_rows.cuh"

namespace hotrow {
namespace {

constexpr int PIECE = 64;  // results depend on this
constexpr int IN_FLIGHT = 4;
constexpr int NO_RULE = -1;

// A table's entries, and the slots for its partial sums.
struct Summed {
    float* partials;
    int begin, count, dim;

    __host__ __device__ Team team() const { return Team::for_items(quads_in(dim)); }
    __host__ __device__ int64_t slots() const { return count > PIECE ? 2 * ceil_div(count, PIECE) : 0; }
    __host__ __device__ int64_t slot_floats() const { return QUAD * quads_in(dim); }
    __device__ float* partial(int64_t entry, bool first) const {
        return partials + (2 * ((entry - begin) / PIECE) + first) * slot_floats();
    }
};

struct Update {
    Summed table;
    Addressing rows;  // without a rule, where the sums go
    StepSpec step;
    uint64_t noise_key;
    int format;
};

__device__ Quad sum_entries(const Sorted& sorted, const Term* terms, int64_t entry, int64_t end, int column, int dim) {
    Quad sum{};
    for (; entry < end; entry += IN_FLIGHT) {
        Term term[IN_FLIGHT] = {};
        Quad gradient[IN_FLIGHT] = {};
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k)
            if (entry + k < end) term[k] = terms[sorted.positions[entry + k]];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k)
            if (entry + k < end) gradient[k] = load_floats(term[k].gradient, column, dim);
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k)
            if (entry + k < end)
                FOR_QUAD(i) sum.at[i] = fmaf(term[k].weight, gradient[k].at[i] * term[k].share, sum.at[i]);
    }
    return sum;
}

// The piece of a heavy row that belongs in a slot. If there is none, `entry` is not before `row_end`.
struct Piece {
    int64_t row_start, entry, row_end;
};

__device__ Piece piece_in(const Summed& table, const Sorted& sorted, int64_t slot) {
    const bool first = slot % 2;
    const int64_t window = table.begin + slot / 2 * PIECE, probe = first ? window + PIECE - 1 : window;
    const int row = probe < table.begin + table.count ? sorted.rows_so_far[probe] - 1 : -1;
    if (row < 0) return {};
    const int64_t start = sorted.starts[row], end = sorted.ends[row];
    if (end - start <= PIECE || first != (start >= window)) return {};
    return {start, first ? start : start + ceil_div(window - start, PIECE) * PIECE, end};
}

// One level of the tree: sums up to PIECE things, `apart` entries from each other. At first they are the entries.
__global__ void __launch_bounds__(TABLE_THREADS)
    pieces_kernel(const __grid_constant__ Jobs<Summed> jobs, Sorted sorted, const Term* terms, int64_t apart) {
    const Share share = jobs.share();
    const Summed& table = jobs.at[share.job];
    const Team team = table.team();
    for (int64_t slot = share.team(team); slot < table.slots(); slot += share.teams(team)) {
        const Piece piece = piece_in(table, sorted, slot);
        const int64_t end = lesser(piece.entry + apart * PIECE, piece.row_end);
        if (piece.entry >= end || (piece.entry - piece.row_start) & (apart * PIECE - 1)) continue;
        if (apart > 1 && piece.entry + apart >= end) continue;
        Quad* total = reinterpret_cast<Quad*>(table.partials + slot * table.slot_floats());
        for (int quad = team.lane(); quad < quads_in(table.dim); quad += team.size) {
            Quad sum = apart > 1 ? total[quad] : sum_entries(sorted, terms, piece.entry, end, QUAD * quad, table.dim);
#pragma unroll 8
            for (int64_t entry = apart > 1 ? piece.entry + apart : end; entry < end; entry += apart) {
                const Quad part = reinterpret_cast<const Quad*>(table.partial(entry, false))[quad];
                FOR_QUAD(i) sum.at[i] += part.at[i];
            }
            total[quad] = sum;
        }
    }
}

template <int RULE_NUMBER>
__device__ void step_quad(const Update& job, int64_t place, uint64_t noise, float rate, int column, Quad gradient) {
    const int dim = job.table.dim;
    float* state = job.rows.state(place);
    Quad weights = load_weights(job.rows.weights(place), job.format, column, dim), first{}, second{};
    constexpr bool HAS_SECOND = RULE_NUMBER == RULE_ADAM, HAS_FIRST = HAS_SECOND || RULE_NUMBER == RULE_ADAGRAD;
    if (HAS_FIRST) first = load_floats(state, column, dim);
    if (HAS_SECOND) second = load_floats(state + dim, column, dim);
    FOR_QUAD(i) {
        const float change = HAS_SECOND  ? adam_change(&job.step, gradient.at[i], &first.at[i], &second.at[i])
                             : HAS_FIRST ? adagrad_change(&job.step, gradient.at[i], &first.at[i])
                                         : rate * gradient.at[i];
        weights.at[i] = stepped_weight(&job.step, weights.at[i], change);
        if (job.format != ROW_FLOAT32)
            weights.at[i] = round_stochastically(weights.at[i], column_bits(noise, column + i), job.format);
    }
    if (HAS_FIRST) store_floats(state, column, dim, first);
    if (HAS_SECOND) store_floats(state + dim, column, dim, second);
    store_weights(job.rows.weights(place), job.format, column, dim, weights);
}

template <int RULE_NUMBER>
__global__ void __launch_bounds__(TABLE_THREADS)
    update_kernel(const __grid_constant__ Jobs<Update> jobs, Sorted sorted, const Term* terms, const int64_t* ids,
                  const int64_t* places) {
    const Share share = jobs.share();
    const Update& job = jobs.at[share.job];
    const Team team = job.table.team();
    const int dim = job.table.dim, own_column = QUAD * team.lane(), first_row = sorted.rows_before(job.table.begin);
    const int end_row = sorted.rows_before(job.table.begin + job.table.count);
    for (int64_t row = first_row + share.team(team); row < end_row; row += share.teams(team)) {
        const int start = sorted.starts[row], end = sorted.ends[row];
        const auto gradient_at = [&](int column) {
            Quad sum = end - start > PIECE ? load_floats(job.table.partial(start, true), column, dim)
                                           : sum_entries(sorted, terms, start, end, column, dim);
            FOR_QUAD(i) sum.at[i] = column + i < dim ? sum.at[i] * job.step.gradient_scale : 0;
            return sum;
        };
        const int64_t place = RULE_NUMBER == NO_RULE ? row - first_row : places[row];
        const uint64_t noise = job.format == ROW_FLOAT32 ? 0 : row_key(job.noise_key, ids[row]);
        float rate = job.step.rate;
        Quad kept{};  // all of a lane's gradient, up to a dim of 128
        if (RULE_NUMBER == RULE_ROWWISE_ADAGRAD) {
            float squares = 0;
            for (int column = own_column; column < dim; column += QUAD * team.size) {
                const Quad gradient = gradient_at(column);
                if (column == own_column) kept = gradient;
                FOR_QUAD(i) squares = fmaf(gradient.at[i], gradient.at[i], squares);
            }
            squares = team.sum(squares);
            if (team.lane() == 0) rate = rowwise_rate(&job.step, squares * (1 / float(dim)), job.rows.state(place));
            rate = team.from_leader(rate);
        }
        for (int column = own_column; column < dim; column += QUAD * team.size) {
            const bool known = RULE_NUMBER == RULE_ROWWISE_ADAGRAD && column == own_column;
            const Quad gradient = known ? kept : gradient_at(column);
            float* sums = reinterpret_cast<float*>(job.rows.weights(place));
            if (RULE_NUMBER == NO_RULE) store_floats(sums, column, dim, gradient);
            else step_quad<RULE_NUMBER>(job, place, noise, rate, column, gradient);
        }
    }
}

// Calls `visit(table, Summed)` for each training table of a query. Returns the floats that their partial sums take.
template <typename Visit>
int64_t for_training_tables(HostRows<const TableSpec> specs, HostBytes features, float* partials, Visit visit) {
    int64_t floats = 0;
    for (const Entries& entries : entries_by_table(features)) {
        if (!specs[entries.table].trains) continue;
        const Summed table{partials ? partials + floats : nullptr, entries.begin, entries.count,
                           int(specs[entries.table].dim)};
        visit(entries.table, table);
        floats += table.slots() * table.slot_floats();
    }
    return floats;
}

int64_t partial_floats(cudaStream_t, HostBytes specs, HostBytes features, const void* on_device) {
    return for_training_tables(specs, features, nullptr, [](int, const Summed&) {});
}
HOTROW_EXPORT(partial_floats);

void sum_heavy_rows(cudaStream_t stream, HostBytes specs, HostBytes features, Sorted sorted, const Term* terms,
                    float* partials) {
    for (int64_t apart = 1; apart <= INT32_MAX; apart *= PIECE) {
        JobList<Summed> jobs;
        for_training_tables(specs, features, partials, [&](int, const Summed& table) {
            if (table.count > apart) jobs.add(table, table.slots() * table.team().size);
        });
        jobs.run(pieces_kernel, stream, sorted, terms, apart);
    }
}

// Also counts the step of each table in `steps`, so that Ctrl-C cannot come between the two.
void update_rows(cudaStream_t stream, HostBytes specs, HostBytes addressing, HostBytes features, HostBytes steps,
                 Array order, const Term* terms, float* partials, const int64_t* ids, const int64_t* places, int rule,
                 double lr, double scale, double weight_decay, double eps, double beta1, double beta2) {
    constexpr decltype(&update_kernel<0>) KERNELS[] = {update_kernel<0>, update_kernel<1>, update_kernel<2>,
                                                       update_kernel<3>};
    require(0 <= rule && rule <= RULE_ADAM, "there is no such optimizer");
    const HostRows<int64_t> counts(steps);
    JobList<Update> jobs;
    for_training_tables(specs, features, partials, [&](int number, const Summed& table) {
        const TableSpec& spec = HostRows<const TableSpec>(specs)[number];
        const StepSpec step = plan_step(rule, lr, scale, weight_decay, eps, beta1, beta2, counts[number] + 1);
        const Addressing rows = HostRows<Addressing>(addressing)[number];
        jobs.add({table, rows, step, step_key(spec.key, step.number), int(spec.format)},
                 lesser(table.count, spec.rows) * table.team().size);
    });
    sum_heavy_rows(stream, specs, features, Sorted(order), terms, partials);
    jobs.run(KERNELS[rule], stream, Sorted(order), terms, ids, places);
    for_training_tables(specs, features, nullptr, [&](int number, const Summed&) { ++counts[number]; });
}
HOTROW_EXPORT(update_rows);

// `outputs` has an address for each table.
void sum_rows(cudaStream_t stream, HostBytes specs, HostBytes outputs, HostBytes features, Array order,
              const Term* terms, float* partials) {
    JobList<Update> jobs;
    for_training_tables(specs, features, partials, [&](int number, const Summed& table) {
        Update job{table, {HostRows<int64_t>(outputs)[number], 4 * int64_t(table.dim), 0, 0}, {}, 0, ROW_FLOAT32};
        job.step.gradient_scale = 1;
        jobs.add(job, int64_t(table.count) * table.team().size);
    });
    sum_heavy_rows(stream, specs, features, Sorted(order), terms, partials);
    jobs.run(update_kernel<NO_RULE>, stream, Sorted(order), terms, nullptr, nullptr);
}
HOTROW_EXPORT(sum_rows);

}  // namespace
}  // namespace hotrow
