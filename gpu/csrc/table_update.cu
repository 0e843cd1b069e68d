// Sums each distinct row's gradient, and either steps the row with it or hands it back. There are no atomics.
//
// A team of lanes takes a row. A *heavy* row, with more than PIECE entries, would hold its team up, so its pieces are
// first summed by warps of their own, and then added up in a tree of the same fan-in. The order of every sum follows
// from the row's own entries, so the bits are the same in every run and for every placement.
//
// Among any PIECE entries, at most one heavy row begins, and at most one later piece. So two slots for each such
// stretch hold all the partial sums, and a lane finds the piece of its slot without any list having been made.
#include "table_rows.cuh"

namespace hotrow {
namespace {

constexpr int PIECE = 64;  // results depend on this
constexpr int IN_FLIGHT = 4;
constexpr int NO_RULE = -1, CHECK = -2;  // in place of a shape of state: to hand the sums back, or only to check them

// A table's entries, and the slots for its partial sums.
struct Summed {
    float* partials;
    int begin, count, dim;

    __host__ __device__ Team team() const { return Team::for_items(quads_in(dim)); }
    __host__ __device__ int64_t slots() const { return count > PIECE ? 2 * ceil_div(count, PIECE) : 0; }
    __host__ __device__ int64_t slot_floats() const { return QUAD * quads_in(dim); }
    __device__ Term partial_term(int64_t entry, bool first) const { return {partial(entry, first), 1, 1}; }
    __device__ float* partial(int64_t entry, bool first) const {
        return partials + (2 * ((entry - begin) / PIECE) + first) * slot_floats();
    }
};

struct Update {
    Summed table;
    Addressing rows;  // without a rule, where the sums go; for a check, the table's flag
    StepSpec step;
    uint64_t noise_key;
    int format, rounds;  // rounds: the rows that a team takes in a row
};

// It gets enough rounds to share the wait for the rows' descriptions, unless that would leave the device half empty.
void add_job(JobList<Update>& jobs, Update job, int64_t most_rows, Array order) {
    const int lanes = job.table.team().size;
    const int64_t blocks = Sorted::entries(order) * lanes / TABLE_THREADS;
    job.rounds = int(clamp(blocks / jobs.most_blocks * 2, 1, lesser(lanes, 8)));
    jobs.add(job, ceil_div(lesser(job.table.count, most_rows), job.rounds) * lanes);
}

__device__ void add_term(Quad& sum, const Term& term, const Quad& gradient) {
    FOR_QUAD(i) sum.at[i] = fmaf(term.weight, gradient.at[i] * term.inverse_count, sum.at[i]);
}

// The terms of the sorted entries.
struct Terms {
    const Term* by_position;
    const int32_t* positions;

    __device__ Term at(int entry, bool present = true) const {
        return load_if(present, by_position + load_if(present, positions + entry));
    }
};

// Adds `term_at(i, present)` for i from 0 to `count`.
template <typename TermAt>
__device__ void add_terms(Quad& sum, int count, int column, int dim, TermAt term_at) {
    using Floats = Stored<ROW_FLOAT32>;
#pragma unroll 1
    for (int done = 0; done < count; done += IN_FLIGHT) {
        Term term[IN_FLIGHT];
        Floats gradient[IN_FLIGHT];
        uintptr_t bits = 0;
        UNROLLED(k, IN_FLIGHT) term[k] = term_at(done + k, done + k < count), bits |= uintptr_t(term[k].gradient);
        if (Floats::is_whole_in(bits, column, dim))
            UNROLLED(k, IN_FLIGHT) gradient[k] = Floats::load<true>(term[k].gradient, column, dim, done + k < count);
        else UNROLLED(k, IN_FLIGHT) gradient[k] = Floats::load<false>(term[k].gradient, column, dim, done + k < count);
        UNROLLED(k, IN_FLIGHT) if (done + k < count) add_term(sum, term[k], gradient[k].decode(column));
    }
}

// The piece of a heavy row that belongs in a slot. If there is none, `entry` is not before `row_end`.
struct Piece {
    int row_start, entry, row_end;
};

__device__ Piece piece_in(const Summed& table, const Sorted& sorted, int64_t slot) {
    const bool first = slot % 2;
    const int64_t stretch = table.begin + slot / 2 * PIECE, probe = first ? stretch + PIECE - 1 : stretch;
    const int row = probe < table.begin + table.count ? sorted.rows_so_far[probe] - 1 : -1;
    if (row < 0) return {};
    const int start = sorted.starts[row], end = sorted.ends[row];
    if (end - start <= PIECE || first != (start >= stretch)) return {};
    return {start, int(first ? start : lesser(start + ceil_div(stretch - start, PIECE) * PIECE, end)), end};
}

// By a whole warp, whose teams each take a portion of the terms.
__device__ void sum_piece(const Summed& table, const Term* terms, int count, float* total) {
    const Team team = table.team();
    const int teams = WARP / team.size, own = threadIdx.x % WARP / team.size;
    for (int left = 0; left < table.dim; left += QUAD * team.size) {
        const int column = left + QUAD * team.lane();
        Quad sum{};
        add_terms(sum, column < table.dim ? (count - own + teams - 1) / teams : 0, column, table.dim,
                  [&](int i, bool present) { return load_if(present, terms + own + i * teams); });
        for (int flip = team.size; flip < WARP; flip *= 2)
            FOR_QUAD(i) sum.at[i] += __shfl_xor_sync(ALL_LANES, sum.at[i], flip);
        if (own == 0 && column < table.dim) store(reinterpret_cast<Quad*>(total + column), sum);
    }
}

// One level of the tree: sums up to PIECE things, `apart` entries from each other. At first they are the entries.
// A row's top level is left to the team that steps it. Most slots are empty, so a warp looks at several at once.
__global__ void __launch_bounds__(TABLE_THREADS, 4)
    pieces_kernel(const __grid_constant__ Jobs<Summed> jobs, Sorted sorted, const Term* by_position, int apart,
                  int slots_at_once) {
    __shared__ Term of_warps[TABLE_THREADS / WARP][PIECE];
    const Worker worker = jobs.worker();
    const Summed& table = jobs.at[worker.job];
    const int lane = threadIdx.x % WARP;
    const int64_t reach = int64_t(apart) * PIECE, warps = worker.threads / WARP;
    Term* terms = of_warps[threadIdx.x / WARP];
    for (int64_t first = worker.thread / WARP * slots_at_once; first < table.slots(); first += warps * slots_at_once) {
        const int64_t slot = first + lane;
        const Piece piece = lane < slots_at_once && slot < table.slots() ? piece_in(table, sorted, slot) : Piece{};
        const bool due = piece.entry < piece.row_end && piece.row_end - piece.row_start > reach &&
                         !((piece.entry - piece.row_start) & (reach - 1));
        const int own_count = due ? int((lesser(piece.row_end - piece.entry, reach) - 1) >> (__ffs(apart) - 1)) + 1 : 0;
        for (unsigned owners = __ballot_sync(ALL_LANES, due); owners; owners &= owners - 1) {
            const int owner = __ffs(owners) - 1, entry = __shfl_sync(ALL_LANES, piece.entry, owner);
            const int count = __shfl_sync(ALL_LANES, own_count, owner);
            float* total = table.partials + (first + owner) * table.slot_floats();
            UNROLLED(half, PIECE / WARP) {
                const int i = half * WARP + lane;
                if (apart == 1) terms[i] = Terms{by_position, sorted.positions}.at(entry + min(i, count - 1));
                else terms[i] = i ? table.partial_term(entry + int64_t(i) * apart, false) : Term{total, 1, 1};
            }
            __syncwarp();
            sum_piece(table, terms, count, total);
            __syncwarp();
        }
    }
}

template <int STATE>
__device__ void step_quad(const Update& job, int64_t place, uint64_t noise, float rate, int column, Quad gradient) {
    const int dim = job.table.dim;
    float* state = job.rows.state(place);
    Quad weights = load_weights(job.rows.weights(place), job.format, column, dim), first{}, second{};
    constexpr bool HAS_SECOND = STATE == TWO_PER_WEIGHT, HAS_FIRST = HAS_SECOND || STATE == ONE_PER_WEIGHT;
    if (HAS_FIRST) first = load_floats(state, column, dim);
    if (HAS_SECOND) second = load_floats(state + dim, column, dim);
    FOR_QUAD(i) {
        weights.at[i] = stepped_weight(&job.step, STATE, rate, weights.at[i], gradient.at[i], &first.at[i],
                                       &second.at[i], job.format);
        if (job.format != ROW_FLOAT32)
            weights.at[i] = round_stochastically(weights.at[i], column_bits(noise, column + i), job.format);
    }
    if (HAS_FIRST) store_floats(state, column, dim, first);
    if (HAS_SECOND) store_floats(state + dim, column, dim, second);
    store_weights(job.rows.weights(place), job.format, column, dim, weights);
}

struct alignas(16) Row {
    Term first;
    int64_t place;
    int start, end;
};

__device__ Quad gradient_of(const Update& job, const Row& row, const Terms& terms, int column) {
    const int dim = job.table.dim, count = row.end - row.start;
    Quad sum{};
    add_term(sum, row.first, load_floats(row.first.gradient, column, dim));
    if (count > PIECE) {
        int shift = 0;
        while ((count - 1) >> shift >= PIECE) shift += __ffs(PIECE) - 1;
        add_terms(sum, (count - 1) >> shift, column, dim, [&](int i, bool) {
            return job.table.partial_term(row.start + (int64_t(i + 1) << shift), false);
        });
    } else {
        add_terms(sum, count - 1, column, dim,
                  [&](int i, bool present) { return terms.at(row.start + 1 + i, present); });
    }
    FOR_QUAD(i) sum.at[i] = column + i < dim ? sum.at[i] * job.step.gradient_scale : 0;
    return sum;
}

template <int STATE>
__device__ void prefetch_row(const Update& job, const Row& row, int column) {
    if (column >= job.table.dim || row.place < 0) return;
    prefetch_to_l2(row.first.gradient + column);
    if (STATE < 0) return;
    prefetch_to_l2(job.rows.weights(row.place) + (job.format == ROW_FLOAT32 ? column : column / 2));
    const float* state = job.rows.state(row.place);
    if (STATE == ONE_PER_ROW && column == 0) prefetch_to_l2(state);
    if (STATE == ONE_PER_WEIGHT || STATE == TWO_PER_WEIGHT) prefetch_to_l2(state + column);
    if (STATE == TWO_PER_WEIGHT) prefetch_to_l2(state + job.table.dim + column);
}

template <int STATE>
__device__ void update_row(const Update& job, Team team, const Row& row, const Terms& terms, const int64_t* id) {
    const int dim = job.table.dim, own_column = QUAD * team.lane();
    const uint64_t noise = job.format == ROW_FLOAT32 ? 0 : row_key(job.noise_key, *id);
    float rate = job.step.rate;
    Quad kept{};  // all of a lane's gradient, up to a dim of 128
    if (STATE == ONE_PER_ROW || STATE == CHECK) {
        float squares = 0;
        for (int column = own_column; column < dim; column += QUAD * team.size) {
            const Quad gradient = gradient_of(job, row, terms, column);
            if (column == own_column) kept = gradient;
            FOR_QUAD(i) squares = fmaf(gradient.at[i], gradient.at[i], squares);
        }
        squares = team.sum(squares);
        if (STATE == CHECK) {
            if (team.lane() == 0 && !(squares <= FLT_MAX)) *reinterpret_cast<int64_t*>(job.rows.weight_base) = 1;
            return;
        }
        if (team.lane() == 0) rate = rowwise_rate(&job.step, squares * (1 / float(dim)), job.rows.state(row.place));
        rate = team.from_leader(rate);
    }
    for (int column = own_column; column < dim; column += QUAD * team.size) {
        const bool known = STATE == ONE_PER_ROW && column == own_column;
        const Quad gradient = known ? kept : gradient_of(job, row, terms, column);
        float* sums = reinterpret_cast<float*>(job.rows.weights(row.place));
        if (STATE == NO_RULE) store_floats(sums, column, dim, gradient);
        else step_quad<STATE>(job, row.place, noise, rate, column, gradient);
    }
}

// The first that is given. With neither, a row's place is its number among its table's distinct rows.
struct Places {
    const int64_t *by_position, *by_row;
};

// Each load on the way to a row waits for the one before. So a team's lanes first describe its next rows, one each, and
// a row is on its way to the cache while the one before it is stepped. A row whose place is -1 awaits admission.
template <int STATE>
__global__ void __launch_bounds__(TABLE_THREADS, STATE == ONE_PER_ROW ? 3 : 4)
    update_kernel(const __grid_constant__ Jobs<Update> jobs, Sorted sorted, const Term* by_position, const int64_t* ids,
                  Places places) {
    const Terms terms{by_position, sorted.positions};
    __shared__ Row described[TABLE_THREADS];
    const Worker worker = jobs.worker();
    const Update& job = jobs.at[worker.job];
    const Team team = job.table.team();
    const int first_row = sorted.rows_before(job.table.begin);
    const int end_row = sorted.rows_before(job.table.begin + job.table.count);
    Row* rows = described + (threadIdx.x - team.lane());
    for (int64_t top = first_row + worker.team(team) * job.rounds; top < end_row;
         top += worker.teams(team) * job.rounds) {
        const int count = int(lesser(end_row - top, job.rounds));
        if (const int64_t row = top + team.lane(); team.lane() < count) {
            const int start = sorted.starts[row], end = sorted.ends[row];
            const int64_t place = places.by_position ? places.by_position[sorted.positions[start]]
                                  : places.by_row    ? places.by_row[row]
                                                     : row - first_row;
            rows[team.lane()] = {end - start > PIECE ? job.table.partial_term(start, true) : terms.at(start), place,
                                 start, end};
        }
        __syncwarp(team.mask());
        prefetch_row<STATE>(job, rows[0], QUAD * team.lane());
#pragma unroll 1
        for (int round = 0; round < count; ++round) {
            if (round + 1 < count) prefetch_row<STATE>(job, rows[round + 1], QUAD * team.lane());
            if (rows[round].place >= 0) update_row<STATE>(job, team, rows[round], terms, ids + top + round);
        }
        __syncwarp(team.mask());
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

// One allocation for all that the sums of a query need: each id's term, the partial sums, and unless the caller has
// sorted the ids and gives their `order`, that sort's results and scratch.
struct Workspace {
    Term* terms;
    float* partials;
    const int64_t* row_ids;
    Array order;
    int64_t bytes = 0;  // before the sort's scratch
    bool sorts;

    Workspace(HostBytes specs, HostBytes features, Array ids, Array memory, Array given_order, const int64_t* given_ids)
        : row_ids(given_ids), order(given_order) {
        const auto take = [&](int64_t size) {
            const int64_t start = std::exchange(bytes, bytes + ceil_div(size, 256) * 256);
            return reinterpret_cast<void*>(uintptr_t(memory.data) + start);
        };
        int64_t entries = 0;
        for (const Feature& feature : HostRows<const Feature>(features)) entries += feature.ids();
        terms = static_cast<Term*>(take(ids.size * sizeof(Term)));
        partials = static_cast<float*>(take(4 * for_training_tables(specs, features, nullptr, [](int, Summed) {})));
        if (!(sorts = entries && !order.data)) return;
        row_ids = static_cast<int64_t*>(take(8 * entries));
        order = {take(16 * entries), 4 * entries, Element::int32};
    }
};

int64_t workspace_bytes(cudaStream_t stream, HostBytes specs, HostBytes features, Array ids, Array order) {
    const Workspace work(specs, features, ids, {}, order, nullptr);
    return work.bytes + (work.sorts ? sorting_bytes(stream, specs, features, nullptr) : 0);
}
HOTROW_EXPORT(workspace_bytes);

// Fills the workspace for `update_rows` and `sum_rows`, which take the same `ids`, `memory` and `order`.
void prepare_update(cudaStream_t stream, HostBytes specs, HostBytes features, Array ids, Array memory, Array order,
                    HostBytes listed, Strided joined, const int64_t* offsets, const float* weights, bool long_bags) {
    const Workspace work(specs, features, ids, memory, order, nullptr);
    const int64_t* given = ids.as<int64_t>();
    locate_gradients(stream, specs, features, listed, joined, offsets, given, weights, long_bags, work.terms);
    if (!work.sorts) return;
    const Array scratch{memory.as<char>() + work.bytes, memory.size - work.bytes, Element::other};
    sort_ids(stream, specs, features, given, const_cast<int64_t*>(work.row_ids), work.order, scratch);
}
HOTROW_EXPORT(prepare_update);

void sum_heavy_rows(cudaStream_t stream, HostBytes specs, HostBytes features, const Workspace& work) {
    const int64_t entries = Sorted::entries(work.order);
    for (int64_t apart = 1; apart * PIECE < entries; apart *= PIECE) {
        JobList<Summed> jobs;
        // Nearly all slots are empty above the first level.
        const int at_once = apart > 1 ? WARP : int(clamp(entries / PIECE / jobs.most_blocks * 2, 1, 8));
        for_training_tables(specs, features, work.partials, [&](int, const Summed& table) {
            if (table.count > apart * PIECE) jobs.add(table, ceil_div(table.slots(), at_once) * WARP);
        });
        jobs.run(pieces_kernel, stream, Sorted(work.order), work.terms, int(apart), at_once);
    }
}

// Without `id_places`, a row's place is its id. Also counts the step of each table in `steps`, so that Ctrl-C cannot
// come between the two.
void update_rows(cudaStream_t stream, HostBytes specs, HostBytes features, Array ids, Array memory, Array order,
                 const int64_t* row_ids, HostBytes addressing, const int64_t* id_places, HostBytes steps,
                 HostBytes rules, double scale) {
    constexpr decltype(&update_kernel<0>) KERNELS[] = {update_kernel<0>, update_kernel<1>, update_kernel<2>,
                                                       update_kernel<3>};
    const Workspace work(specs, features, ids, memory, order, row_ids);
    const HostRows<int64_t> counts(steps);
    sum_heavy_rows(stream, specs, features, work);
    JobList<Update> by_state[ONE_PER_ROW + 1];
    for_training_tables(specs, features, work.partials, [&](int number, const Summed& table) {
        const RuleSpec& rule = HostRows<const RuleSpec>(rules)[number];
        const TableSpec& spec = HostRows<const TableSpec>(specs)[number];
        const StepSpec step = plan_step(&rule, scale, counts[number] + 1);
        const Addressing rows = HostRows<Addressing>(addressing)[number];
        const Update job{table, rows, step, step_key(spec.key, step.number), int(spec.format)};
        add_job(by_state[int(rule.state)], job, spec.rows, work.order);
    });
    for (int state = NO_STATE; state <= ONE_PER_ROW; ++state) {
        by_state[state].run(KERNELS[state], stream, Sorted(work.order), work.terms, work.row_ids,
                            Places{id_places, work.row_ids});
    }
    for_training_tables(specs, features, nullptr, [&](int number, const Summed&) { ++counts[number]; });
}
HOTROW_EXPORT(update_rows);

// What a table's address in `outputs` is for: its rows' sums one after the other, or each at the float that the row's
// id gives; or a flag that is set if a row fails the check.
enum class Output { in_order, at_ids, flag };

void sum_rows(cudaStream_t stream, HostBytes specs, HostBytes features, Array ids, Array memory, Array order,
              const int64_t* row_ids, HostBytes outputs, Output output, float scale) {
    const Workspace work(specs, features, ids, memory, order, row_ids);
    JobList<Update> jobs;
    for_training_tables(specs, features, work.partials, [&](int number, const Summed& table) {
        const int64_t stride = 4 * int64_t(output == Output::at_ids ? 1 : table.dim);
        Update job{table, {HostRows<int64_t>(outputs)[number], stride, 0, 0}, {}, 0, ROW_FLOAT32};
        job.step.gradient_scale = scale;
        add_job(jobs, job, table.count, work.order);
    });
    sum_heavy_rows(stream, specs, features, work);
    jobs.run(output == Output::flag ? update_kernel<CHECK> : update_kernel<NO_RULE>, stream, Sorted(work.order),
             work.terms, work.row_ids, Places{nullptr, output == Output::at_ids ? work.row_ids : nullptr});
}
HOTROW_EXPORT(sum_rows);

}  // namespace
}  // namespace hotrow
