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
        return message.c_str();
    }
}

// Of the device that the array is on.
int64_t count_multiprocessors(cudaStream_t, const void*) { return device_attribute(cudaDevAttrMultiProcessorCount); }
HOTROW_EXPORT(count_multiprocessors);

}  // namespace
}  // namespace hotrow

#pragma GCC visibility push(default)
extern "C" const char* hotrow_architectures() { return EXPANDED(HOTROW_ARCHITECTURES); }

extern "C" const void* hotrow_library() {
    static const hotrow::Library library{HOTROW_DEVICE_TYPE, hotrow::exported::entries(), hotrow::probe, hotrow::run};
    return &library;
}
#pragma GCC visibility pop
