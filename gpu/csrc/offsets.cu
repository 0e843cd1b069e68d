// Checks of offsets and of selections. They only say that something is wrong; the CPU's code then says what.
#include "sequences.cuh"

namespace hotrow {
namespace {

// In host memory. Racing threads store the same value, so no atomics cross the bus.
struct Verdict {
    int64_t bad, last, any_long;
};

// What was computed from the offsets before the check. If they are bad, all of its bits are set, which is NaN.
struct Results {
    struct {
        char* data;
        int64_t bytes;
    } at[3];
};

__global__ void check_offsets_kernel(Indices offsets, int64_t least_total, int64_t most_total, int64_t long_rows,
                                     Verdict* verdict, Results results) {
    bool bad = false, any_long = false;
    for (int64_t i = thread_in_grid(); i < offsets.size; i += threads_in_grid()) {
        const int64_t offset = offsets[i], before = i ? offsets[i - 1] : 0;
        bad |= i ? offset < before : offset != 0;
        any_long |= uint64_t(offset) - uint64_t(before) > uint64_t(long_rows);
        if (i == offsets.size - 1) {
            bad |= offset < least_total || offset > most_total;
            verdict->last = offset;
        }
    }
    bad = __syncthreads_or(bad), any_long = __syncthreads_or(any_long);
    if (threadIdx.x == 0 && bad) verdict->bad = 1;
    if (threadIdx.x == 0 && any_long) verdict->any_long = 1;
    UNROLLED(r, 3)
        for (int64_t i = threadIdx.x; bad && i < results.at[r].bytes; i += blockDim.x) results.at[r].data[i] = char(-1);
}

void check_offsets(cudaStream_t stream, Indices offsets, int64_t least_total, int64_t most_total, int64_t long_rows,
                   Verdict* verdict, HostBytes spoiled) {
    Results results{};
    require(spoiled.size <= int64_t(sizeof results), "there are too many results");
    std::memcpy(&results, spoiled.data, spoiled.size);
    launch(check_offsets_kernel, {grid_for(offsets.size, 1024, 256, 1), 256, stream}, offsets, least_total, most_total,
           long_rows, verdict, results);
}
HOTROW_EXPORT(check_offsets);

__global__ void select_sequences_kernel(Indices offsets, Indices chosen, int64_t* starts, int64_t* lengths) {
    for (int64_t i = thread_in_grid(); i < chosen.size; i += threads_in_grid()) {
        const int64_t index = chosen[i];
        const bool exists = index >= 0 && index < offsets.size - 1;
        starts[i] = exists ? offsets[index] : 0;
        lengths[i] = exists ? int64_t(uint64_t(offsets[index + 1]) - uint64_t(offsets[index])) : -1;
    }
}

// A bad index gets the length -1, which the check of the summed lengths then finds.
void select_sequences(cudaStream_t stream, Indices offsets, Indices chosen, int64_t* starts, int64_t* lengths) {
    launch(select_sequences_kernel, {grid_for(chosen.size, 256), 256, stream}, offsets, chosen, starts, lengths);
}
HOTROW_EXPORT(select_sequences);

}  // namespace
}  // namespace hotrow
