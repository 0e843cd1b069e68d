// Copies the ids and offsets of any number of features into one batch of int64, and checks the offsets on the way.
#include "tables.cuh"

namespace hotrow {
namespace {

// As batches.py lists it. Sizes are those of an element.
struct Part {
    int64_t ids, id_size, count, offsets, offset_size, bags;  // without offsets, all bags are alike
};

struct Copy {
    Indices ids, offsets;
    int64_t bags, first_position, first_bag;
};

__global__ void __launch_bounds__(TABLE_THREADS)
    join_kernel(const __grid_constant__ Jobs<Copy> jobs, int64_t* __restrict__ ids, int64_t* __restrict__ offsets,
                int64_t* bad) {
    const Worker worker = jobs.worker();
    const Copy& job = jobs.at[worker.job];
#pragma unroll 4
    for (int64_t i = worker.thread; i < job.ids.size; i += worker.threads) ids[job.first_position + i] = job.ids[i];
    for (int64_t i = worker.thread; i <= job.bags; i += worker.threads) {
        const int64_t offset = job.offsets.data ? job.offsets[i] : i * (job.ids.size / greater(job.bags, 1));
        if (i || !job.first_bag) offsets[job.first_bag + i] = job.first_position + offset;
        if (!job.offsets.data) continue;
        if ((i ? offset < job.offsets[i - 1] : offset != 0) || (i == job.bags && offset != job.ids.size)) *bad = 1;
    }
}

Indices indices_at(int64_t address, int64_t element_size, int64_t count) {
    return {{reinterpret_cast<void*>(address), count, element_size == 8 ? Element::int64 : Element::int32}};
}

int64_t threads_for(const Copy& job) { return greater(job.ids.size / 4, job.bags + 1); }

void join_features(cudaStream_t stream, HostBytes parts, int64_t* ids, int64_t* offsets, int64_t* bad) {
    JobList<Copy> jobs;
    int64_t position = 0, bag = 0;
    for (const Part& part : HostRows<const Part>(parts)) {
        const Copy job{indices_at(part.ids, part.id_size, part.count),
                       indices_at(part.offsets, part.offset_size, part.bags + 1), part.bags, position, bag};
        jobs.add(job, threads_for(job));
        position += part.count, bag += part.bags;
    }
    jobs.run(join_kernel, stream, ids, offsets, bad);
}
HOTROW_EXPORT(join_features);

// The same for a single part, which has offsets.
void copy_ids(cudaStream_t stream, Indices given_ids, Indices given_offsets, int64_t* ids, int64_t* offsets,
              int64_t* bad) {
    require(given_offsets.size > 0, "there are no offsets");
    const Copy job{given_ids, given_offsets, given_offsets.size - 1, 0, 0};
    JobList<Copy> jobs;
    jobs.add(job, threads_for(job));
    jobs.run(join_kernel, stream, ids, offsets, bad);
}
HOTROW_EXPORT(copy_ids);

}  // namespace
}  // namespace hotrow
