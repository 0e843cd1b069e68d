#include "launch.cuh"
#include "meter.h"

namespace hotrow {
namespace {

void set_idle(cudaStream_t, bool idle) { emulation::idle_launches = idle; }
HOTROW_EXPORT(set_idle);

int64_t count_launches(cudaStream_t) { return emulation::launches; }
HOTROW_EXPORT(count_launches);

int64_t nanoseconds_in_kernels(cudaStream_t, bool own) {
    return own ? emulation::own_nanoseconds : emulation::nanoseconds.load();
}
HOTROW_EXPORT(nanoseconds_in_kernels);

__global__ void transfer_kernel(void* to, const void* from, int64_t bytes) { memcpy(to, from, bytes); }

// A copy between the host and the device, which counts as a launch.
void transfer(cudaStream_t stream, Array to, Array from, int64_t bytes) {
    launch(transfer_kernel, {bytes > 0, 1, stream}, to.data, from.data, bytes);
}
HOTROW_EXPORT(transfer);

}  // namespace
}  // namespace hotrow
