// Groups a query's ids by row, with one stable sort and no word to the host.
//
// A key is an id plus the rows of the tables before, and the sort looks only at the bits that keys can have. -1 gets
// the key after its table's last, so every table's entries stay where the host knows them to be.
#include "table_sort.cuh"
#include "tables.cuh"

namespace hotrow {
namespace {

constexpr int PER_THREAD = 2;

struct Keyed {
    int64_t first_position;
    uint64_t first_key, rows;
    int begin, count;  // its entries
};

// Tables whose keys fit in 64 bits together. Only those with nearly 2^63 rows need a second run.
struct Run {
    int begin, count;
    uint64_t keys;

    int bits() const { return 64 - __builtin_clzll((keys - 1) | 1); }
};

struct Plan {
    JobList<Keyed> features, tables;
    std::vector<Run> runs;
    int entries = 0;

    Plan(HostRows<const TableSpec> specs, HostRows<const Feature> given) {
        const Feature* feature = given.begin();
        for (const Entries& table : entries_by_table(given)) {
            const uint64_t rows = specs[table.table].rows;
            if (runs.empty() || runs.back().keys >= UINT64_MAX - rows) runs.push_back({table.begin, 0, 0});
            Run& run = runs.back();
            tables.add({0, run.keys, rows, table.begin, table.count}, ceil_div(table.count, PER_THREAD));
            for (int begin = table.begin; feature != given.end() && feature->table == table.table; ++feature) {
                features.add({feature->begin, run.keys, rows, begin, int(feature->ids())},
                             ceil_div(feature->ids(), PER_THREAD));
                begin += int(feature->ids());
            }
            run.count += table.count, run.keys += rows + 1, entries += table.count;
        }
    }

    // Calls `body(Key{})` with a type that holds every key.
    template <typename Body>
    auto with_key(Body body) const {
        return runs.size() == 1 && runs[0].bits() <= 32 ? body(uint32_t{}) : body(uint64_t{});
    }

    // The scratch starts with the sorted keys, and CUB has the rest.
    int64_t key_bytes() const { return ceil_div(entries, 32) * 32 * sizeof(uint64_t); }
};

template <typename Key>
__global__ void keys_kernel(const __grid_constant__ Jobs<Keyed> jobs, const int64_t* ids, Key* keys,
                            int32_t* positions) {
    const Worker worker = jobs.worker();
    const Keyed& job = jobs.at[worker.job];
    for (int64_t i = worker.thread; i < job.count; i += worker.threads) {
        const int64_t id = ids[job.first_position + i];
        keys[job.begin + i] = Key(job.first_key + (id < 0 ? job.rows : uint64_t(id)));
        positions[job.begin + i] = int32_t(job.first_position + i);
    }
}

template <typename Key>
__global__ void heads_kernel(const __grid_constant__ Jobs<Keyed> jobs, const Key* keys, int32_t* heads) {
    const Worker worker = jobs.worker();
    const Keyed& job = jobs.at[worker.job];
    keys += job.begin;
    for (int64_t i = worker.thread; i < job.count; i += worker.threads)
        heads[job.begin + i] = keys[i] - job.first_key < job.rows && (i == 0 || keys[i] != keys[i - 1]);
}

template <typename Key>
__global__ void rows_kernel(const __grid_constant__ Jobs<Keyed> jobs, const Key* keys, Sorted sorted,
                            int64_t* row_ids) {
    const Worker worker = jobs.worker();
    const Keyed& job = jobs.at[worker.job];
    keys += job.begin;
    for (int64_t i = worker.thread; i < job.count; i += worker.threads) {
        const uint64_t key = keys[i];
        const int entry = job.begin + int(i), row = sorted.rows_so_far[entry] - 1;
        if (key - job.first_key == job.rows) continue;
        if (i == 0 || key != keys[i - 1]) sorted.starts[row] = entry, row_ids[row] = int64_t(key - job.first_key);
        if (i == job.count - 1 || key != keys[i + 1]) sorted.ends[row] = entry + 1;
    }
}

__global__ void spread_kernel(Sorted sorted, int64_t entries, const int64_t* places, int64_t* id_places) {
    for (int64_t entry = thread_in_grid(); entry < entries; entry += threads_in_grid()) {
        const int row = sorted.rows_so_far[entry] - 1;
        id_places[sorted.positions[entry]] = row >= 0 && entry < sorted.ends[row] ? places[row] : -1;
    }
}

}  // namespace

int64_t sorting_bytes(cudaStream_t stream, HostBytes specs, HostBytes features, const void* on_device) {
    const Plan plan(specs, features);
    return plan.key_bytes() + plan.with_key([&](auto key) {
        using Key = decltype(key);
        int64_t most = running_sums(stream, nullptr, 0, nullptr, nullptr, plan.entries);
        for (const Run& run : plan.runs)
            most = greater(
                most, sort_pairs<Key>(stream, nullptr, 0, nullptr, nullptr, nullptr, nullptr, run.count, run.bits()));
        return most;
    });
}
HOTROW_EXPORT(sorting_bytes);

// Fills `order` and the distinct rows' ids. On the way those arrays hold the sort's input.
void sort_ids(cudaStream_t stream, HostBytes specs, HostBytes features, const int64_t* ids, int64_t* row_ids,
              Array order, Array scratch) {
    const Plan plan(specs, features);
    const Sorted sorted(order);
    char* spare = scratch.as<char>() + plan.key_bytes();
    const size_t spare_bytes = scratch.size - plan.key_bytes();
    plan.with_key([&](auto key) {
        using Key = decltype(key);
        Key *keys = reinterpret_cast<Key*>(row_ids), *sorted_keys = scratch.as<Key>();
        plan.features.run(keys_kernel<Key>, stream, ids, keys, sorted.ends);
        for (const Run& run : plan.runs) {
            if (!run.count) continue;
            sort_pairs(stream, spare, spare_bytes, keys + run.begin, sorted_keys + run.begin, sorted.ends + run.begin,
                       sorted.positions + run.begin, run.count, run.bits());
        }
        plan.tables.run(heads_kernel<Key>, stream, sorted_keys, sorted.starts);
        running_sums(stream, spare, spare_bytes, sorted.starts, sorted.rows_so_far, plan.entries);
        plan.tables.run(rows_kernel<Key>, stream, sorted_keys, sorted, row_ids);
    });
}
HOTROW_EXPORT(sort_ids);

void spread_places(cudaStream_t stream, Array order, const int64_t* places, int64_t* id_places) {
    const int64_t entries = Sorted::entries(order);
    launch(spread_kernel, {grid_for(entries, 256), 256, stream}, Sorted(order), entries, places, id_places);
}
HOTROW_EXPORT(spread_places);

}  // namespace hotrow
