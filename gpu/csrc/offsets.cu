// Checks of offsets, targets, ids and selections. They only say that something is wrong; the host then says what.
#include "sequences.cuh"

namespace hotrow {
namespace {

// In host memory. Racing threads store the same value, so no atomics cross the bus.
struct Verdict {
    int64_t bad, last;
};

// What was computed before the check. If that fails, all of their bits are set, which is NaN or -1.
struct Results {
    struct {
        char* data;
        int64_t bytes;
    } at[5];
};

template <typename Rule>
__global__ void check_kernel(Indices checked, Rule rule, Verdict* verdict, const __grid_constant__ Results results) {
    bool bad = false;
    for (int64_t i = thread_in_grid(); i < checked.size; i += threads_in_grid()) {
        bad |= !rule.holds(checked, i);
        if (i == checked.size - 1) verdict->last = checked[i];
    }
    if (!__syncthreads_or(bad)) return;
    verdict->bad = 1;
    for (const auto& result : results.at)
        for (int64_t i = threadIdx.x; i < result.bytes; i += blockDim.x) result.data[i] = char(-1);
}

template <typename Rule>
void launch_check(cudaStream_t stream, Indices checked, Rule rule, Verdict* verdict, HostBytes spoiled) {
    Results results{};
    require(spoiled.size <= int64_t(sizeof results), "there are too many results");
    std::memcpy(&results, spoiled.data, spoiled.size);
    launch(check_kernel<Rule>, {grid_for(checked.size, 1024, 256, 1), 256, stream}, checked, rule, verdict, results);
}

struct OffsetsRule {
    int64_t least_total, most_total;

    __device__ bool holds(Indices offsets, int64_t i) const {
        const int64_t offset = offsets[i];
        if (i == offsets.size - 1 && (offset < least_total || offset > most_total)) return false;
        return i ? offset >= offsets[i - 1] : offset == 0;
    }
};

void check_offsets(cudaStream_t stream, Indices offsets, int64_t least_total, int64_t most_total, Verdict* verdict,
                   HostBytes spoiled) {
    launch_check(stream, offsets, OffsetsRule{least_total, most_total}, verdict, spoiled);
}
HOTROW_EXPORT(check_offsets);

struct TargetsRule {
    Indices offsets;

    __device__ bool holds(Indices targets, int64_t i) const {
        return targets[i] >= 0 && uint64_t(targets[i]) <= uint64_t(offsets[i + 1]) - uint64_t(offsets[i]);
    }
};

void check_targets(cudaStream_t stream, Indices targets, Indices offsets, Verdict* verdict, HostBytes spoiled) {
    require(targets.size == offsets.size - 1, "there must be a number of targets for each sequence");
    launch_check(stream, targets, TargetsRule{offsets}, verdict, spoiled);
}
HOTROW_EXPORT(check_targets);

struct IdsRule {
    int64_t items, no_item;

    __device__ bool holds(Indices ids, int64_t i) const { return ids[i] == no_item || (0 <= ids[i] && ids[i] < items); }
};

void check_items(cudaStream_t stream, Indices ids, int64_t items, int64_t no_item, Verdict* verdict,
                 HostBytes spoiled) {
    launch_check(stream, ids, IdsRule{items, no_item}, verdict, spoiled);
}
HOTROW_EXPORT(check_items);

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
