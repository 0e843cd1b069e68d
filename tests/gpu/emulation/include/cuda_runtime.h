// As much of CUDA as hotrow's kernels use, for a host compiler. emulation.cpp runs the threads.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // one block runs at a time, so these do not outlast a cluster's barrier

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) longlong2 { long long x, y; };
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

// ---- The runtime. Every call finishes before it returns. ----

enum cudaError_t {
    cudaSuccess, cudaErrorLaunchFailure, cudaErrorNoKernelImageForDevice, cudaErrorUnsupportedPtxVersion
};
enum cudaDeviceAttr {
    cudaDevAttrMultiProcessorCount, cudaDevAttrMaxThreadsPerMultiProcessor, cudaDevAttrClusterLaunch
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
enum cudaLaunchAttributeID { cudaLaunchAttributeClusterDimension };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes { int ptxVersion; };
struct cudaLaunchAttribute {
    cudaLaunchAttributeID id;
    struct { dim3 clusterDim; } val;
};
struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    cudaStream_t stream;
    size_t dynamicSmemBytes;
    cudaLaunchAttribute* attrs;
    unsigned numAttrs;
};

namespace emulation {
enum Collective { SHUFFLE, BALLOT, MATCH, LEAST, WARP_BARRIER, MATRICES };
cudaError_t run(const cudaLaunchConfig_t& config, void (*thread)(void*), void* context);
uint64_t meet_warp(Collective kind, unsigned mask, uint64_t value, int source);
int meet_block(int line, bool predicate);
void meet_cluster();
void* in_block(void* place, unsigned block);
int lane();
// Once the whole warp has come, calls `work` with each lane's `operands`.
void meet_with_operands(void* operands, void (*work)(void** of_lanes));
char* shared_memory();
void start_copy(void* to, const void* from, int bytes);  // zeros, from null
void end_copy_group();
void wait_for_copies(int latest);
}  // namespace emulation

const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
// A tiny device, so that small inputs send grid-stride loops round more than once.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    return *value = attribute == cudaDevAttrMultiProcessorCount ? 2 : 1024, cudaSuccess;
}
template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int) {
    return cudaSuccess;
}
template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
    return attributes->ptxVersion = 90, cudaSuccess;
}
template <typename Kernel>
cudaError_t cudaOccupancyMaxActiveClusters(int* count, Kernel, const cudaLaunchConfig_t*) {
    return *count = 2, cudaSuccess;
}
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
    return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t) {
    return size && memset(to, byte, size), cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
    return size && memcpy(to, from, size), cudaSuccess;
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... given) {
    static_assert((0 + ... + sizeof(Parameters)) <= 4096, "a kernel's parameters are limited to 4 KiB");
    auto thread = [&] { kernel(given...); };
    return emulation::run(*config, [](void* body) { (*static_cast<decltype(thread)*>(body))(); }, &thread);
}

// ---- Barriers and warp functions ----

inline void __syncthreads(int line = __builtin_LINE()) { emulation::meet_block(line, false); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) { return emulation::meet_block(line, vote); }
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) { return emulation::meet_block(line, vote) > 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulation::meet_warp(emulation::WARP_BARRIER, mask, 0, 0); }
inline void __threadfence() {}
inline void __threadfence_system() {}

namespace emulation {
template <typename To, typename From>
To bits(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

// `place` counts within the caller's group of `width` lanes. Outside it, a lane reads itself.
template <typename T>
T shuffle(unsigned mask, T value, int place, int width) {
    const int source = place < 0 || place >= width ? lane() : (lane() & -width) + place;
    return bits<T>(meet_warp(SHUFFLE, mask, bits<uint64_t>(value), source));
}
inline int place(int width) { return lane() & (width - 1); }
}  // namespace emulation

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return emulation::shuffle(mask, value, source & (width - 1), width);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    return emulation::shuffle(mask, value, emulation::place(width) ^ flip, width);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
    return emulation::shuffle(mask, value, emulation::place(width) - distance, width);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
    return emulation::shuffle(mask, value, emulation::place(width) + distance, width);
}
template <typename T>
unsigned __match_any_sync(unsigned mask, T value) {
    return emulation::meet_warp(emulation::MATCH, mask, emulation::bits<uint64_t>(value), 0);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
    return emulation::meet_warp(emulation::BALLOT, mask, !!vote, 0);
}
inline int __reduce_min_sync(unsigned mask, int value) {
    return emulation::meet_warp(emulation::LEAST, mask, value, 0);
}
inline int __reduce_max_sync(unsigned mask, int value) { return ~__reduce_min_sync(mask, ~value); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) == mask; }

// ---- Atomics. Threads give way only at barriers and warp functions, so plain code is atomic. ----

#define EMULATED_ATOMIC(name, result)                  \
    template <typename T>                              \
    T name(T* address, std::common_type_t<T> value) {  \
        const T old = *address;                        \
        return *address = result, old;                 \
    }
EMULATED_ATOMIC(atomicAdd, old + value)
EMULATED_ATOMIC(atomicSub, old - value)
EMULATED_ATOMIC(atomicMin, value < old ? value : old)
EMULATED_ATOMIC(atomicMax, value > old ? value : old)
EMULATED_ATOMIC(atomicAnd, old & value)
EMULATED_ATOMIC(atomicOr, old | value)
EMULATED_ATOMIC(atomicExch, value)
template <typename T>
T atomicCAS(T* address, std::common_type_t<T> expected, std::common_type_t<T> value) {
    return *address == expected ? atomicExch(address, value) : *address;
}

// ---- Intrinsics ----

template <typename T> T __ldg(const T* address) { return *address; }
template <typename T> T __ldcs(const T* address) { return *address; }
template <typename T> void __stcs(T* address, T value) { *address = value; }
template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return b > a ? b : a; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
inline float __uint_as_float(unsigned x) { return emulation::bits<float>(x); }
inline unsigned __float_as_uint(float x) { return emulation::bits<unsigned>(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
