// What the library shows the world: its architectures, and the table of every exported function.
#include <string>

#include "launch.cuh"

#ifndef HOTROW_DEVICE_TYPE
#define HOTROW_DEVICE_TYPE "cuda"
#endif
#define QUOTED(text) #text
#define EXPANDED(macro) QUOTED(macro)

namespace hotrow {

const Entry*& exported::entries() {
    static const Entry* first = nullptr;
    return first;
}

namespace {

const char* probe() {
    int count;
    const cudaError_t error = cudaGetDeviceCount(&count);
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

const char* run(const Entry* entry, const Argument* arguments, int device, void* stream, int64_t* result) {
    static thread_local std::string message;
    try {
        check(cudaSetDevice(device));  // torch puts this off for as long as it can, and we have a runtime of our own
        *result = entry->call(arguments, stream);
        return nullptr;
    } catch (const std::exception& error) {
        message = error.what();
        if (message == cudaGetErrorString(cudaErrorNoKernelImageForDevice))
            message += "; if this GPU is 8.0 or later, add it to TORCH_CUDA_ARCH_LIST and install hotrow again";
        if (message == cudaGetErrorString(cudaErrorUnsupportedPtxVersion))
            message += "; hotrow has no native code for this GPU, and the driver is too old to compile its PTX. Update "
                       "the driver, or add this GPU to TORCH_CUDA_ARCH_LIST and install hotrow again";
        return message.c_str();
    }
}

// Of the device that the array is on.
int64_t count_multiprocessors(cudaStream_t, const void*) { return device_attribute(cudaDevAttrMultiProcessorCount); }
HOTROW_EXPORT(count_multiprocessors);

__global__ void idle_kernel() {}

// On the device that the array is on. A GPU that has clusters may still be running code from older PTX.
int64_t count_cluster_blocks(cudaStream_t, const void*) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, idle_kernel));
    return attributes.ptxVersion >= 90 && device_attribute(cudaDevAttrClusterLaunch) ? MOST_CLUSTER_BLOCKS : 1;
}
HOTROW_EXPORT(count_cluster_blocks);

// Whether the current stream of the array's device is recording a CUDA graph.
bool is_capturing(cudaStream_t stream, const void*) {
    cudaStreamCaptureStatus status;
    check(cudaStreamIsCapturing(stream, &status));
    return status != cudaStreamCaptureStatusNone;
}
HOTROW_EXPORT(is_capturing);

}  // namespace
}  // namespace hotrow

#pragma GCC visibility push(default)
extern "C" const char* hotrow_architectures() { return EXPANDED(HOTROW_ARCHITECTURES); }

extern "C" const void* hotrow_library() {
    static const hotrow::Library library{HOTROW_DEVICE_TYPE, hotrow::exported::entries(), hotrow::probe, hotrow::run};
    return &library;
}
#pragma GCC visibility pop
