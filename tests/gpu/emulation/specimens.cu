// Kernels, right and wrong, for testing the emulation itself.
#include "instructions.cuh"
#include "launch.cuh"

namespace hotrow {
namespace {

enum Specimen { SOUND, EARLY_EXIT, TWO_BARRIERS, MISSING_LANE, MISALIGNED, MISSING_BARRIER, NEW_PTX, ABSENT_BLOCK };

__global__ void specimen_kernel(Specimen specimen, int* out) {
    __shared__ int shared[1024];
    const int thread = threadIdx.x;
    if (specimen == EARLY_EXIT && thread == 40) return;
    if (specimen == TWO_BARRIERS && thread < 32) __syncthreads();
    if (specimen == MISSING_LANE && thread != 5) __syncwarp();
    if (specimen == MISALIGNED) *reinterpret_cast<int4*>(out + 1) = {};
    if (specimen == MISSING_LANE || specimen == MISALIGNED) return;
    shared[thread] = 1000 * blockIdx.x + thread;
    if (specimen != MISSING_BARRIER) __syncthreads();
    int* mine = out + 8 * thread_in_grid();
    mine[0] = shared[blockDim.x - 1 - thread];
    mine[1] = __shfl_xor_sync(ALL_LANES, thread, 5);
    mine[2] = __shfl_up_sync(ALL_LANES, thread, 3, 8);
    mine[3] = __ballot_sync(ALL_LANES, thread % 32 < 3);
    mine[4] = __match_any_sync(ALL_LANES, thread / 4) >> (thread % 32 & ~3);
    mine[5] = thread % 32 < 16 ? __shfl_sync(0xffff, thread, 2) : __shfl_down_sync(0xffff0000, thread, 1);
    mine[6] = __syncthreads_count(thread % 3 == 0);
    atomicAdd(out + 7, 1);
}

__global__ void cluster_kernel() { *in_block(shared_memory(), (blockIdx.x + 1) % gridDim.x) = 1; }

void run_specimen(cudaStream_t stream, Specimen specimen, unsigned blocks, unsigned rows, unsigned threads, int* out) {
    if (specimen == NEW_PTX) check(cudaErrorUnsupportedPtxVersion);
    if (specimen == ABSENT_BLOCK) launch(cluster_kernel, {blocks, threads, stream, 1, blocks});
    launch(specimen_kernel, {{blocks, rows}, threads, stream}, specimen, out);
}
HOTROW_EXPORT(run_specimen);

}  // namespace
}  // namespace hotrow
