#pragma once

#include <cuda_runtime.h>

namespace cub {

// As a launch, so that a stand-in's work is not taken for the host's.
template <typename Work>
cudaError_t launch_one_thread(Work work) {
    return emulation::run({}, [](void* its) { (*static_cast<Work*>(its))(); }, &work);
}

}  // namespace cub
