// Whole rows of one table: first values, and copies in and out. A team of lanes takes a row.
#include "table_rows.cuh"

namespace hotrow {
namespace {

struct Table {
    TableSpec spec;
    Addressing rows;
    Team team;

    Table(HostBytes given_spec, HostBytes addressing)
        : spec(given_spec.read<TableSpec>()), rows(addressing.read<Addressing>()),
          team(Team::for_items(quads_in(spec.dim))) {}

    Launch shape(int64_t count, cudaStream_t stream) const { return {grid_for(count * team.size, 256), 256, stream}; }
    __device__ int64_t record_bytes() const { return spec.weight_bytes + spec.state_bytes; }
    __device__ int64_t first() const { return thread_in_grid() / team.size; }
    __device__ int64_t stride() const { return threads_in_grid() / team.size; }
};

__global__ void initialize_kernel(Table table) {
    for (int64_t id = table.first(); id < table.spec.rows; id += table.stride())
        encode_row(table.team, table.spec, id, nullptr, table.rows.weights(id), table.rows.state(id));
}

void initialize_table(cudaStream_t stream, HostBytes spec, HostBytes addressing, const void* on_device) {
    const Table table(spec, addressing);
    launch(initialize_kernel, table.shape(table.spec.rows, stream), table);
}
HOTROW_EXPORT(initialize_table);

__global__ void read_kernel(Table table, const int64_t* places, int64_t count, char* records) {
    for (int64_t i = table.first(); i < count; i += table.stride()) {
        char* record = records + i * table.record_bytes();
        if (places[i] < 0) {
            zero_words(table.team, record, table.record_bytes());
            continue;
        }
        copy_words(table.team, record, table.rows.weights(places[i]), table.spec.weight_bytes);
        copy_words(table.team, record + table.spec.weight_bytes, table.rows.state(places[i]), table.spec.state_bytes);
    }
}

void read_records(cudaStream_t stream, HostBytes spec, HostBytes addressing, Array places, Array records) {
    const Table table(spec, addressing);
    launch(read_kernel, table.shape(places.size, stream), table, places.as<int64_t>(), places.size, records.as<char>());
}
HOTROW_EXPORT(read_records);

__device__ void heal(Team team, float* state, int64_t bytes) {
    int ruined = 0;
    for (int64_t i = team.lane(); i < bytes / 4; i += team.size) ruined |= is_ruined(state[i]);
    if (team.sum(ruined)) zero_words(team, state, bytes);
}

__global__ void write_kernel(Table table, Sorted sorted, int entries, const int64_t* places, Array given) {
    for (int64_t row = table.first(); row < sorted.rows_before(entries); row += table.stride()) {
        const int64_t last = sorted.positions[sorted.ends[row] - 1];
        uint32_t* weights = table.rows.weights(places[last]);
        float* state = table.rows.state(places[last]);
        if (given.element == Element::float32) {
            if (table.spec.trains) heal(table.team, state, table.spec.state_bytes);
            encode_row(table.team, table.spec, 0, given.as<float>() + last * table.spec.dim, weights, state);
            continue;
        }
        const char* record = given.as<char>() + last * table.record_bytes();
        copy_words(table.team, weights, record, table.spec.weight_bytes);
        copy_words(table.team, state, record + table.spec.weight_bytes, table.spec.state_bytes);
    }
}

// `given` holds float32 weights or uint8 records.
void write_rows(cudaStream_t stream, HostBytes spec, HostBytes addressing, Array order, const int64_t* places,
                Array given) {
    const Table table(spec, addressing);
    const int entries = int(Sorted::entries(order));
    launch(write_kernel, table.shape(entries, stream), table, Sorted(order), entries, places, given);
}
HOTROW_EXPORT(write_rows);

}  // namespace
}  // namespace hotrow
