// The host side of every .cu file: exporting a function to Python, and launching a kernel.
//
// HOTROW_EXPORT(f) makes `void f(cudaStream_t, ...)`, or one that returns an integer, callable as `kernels.f(...)`.
// Its parameters may be:
//   Array, Indices   a contiguous tensor, or None
//   Strided          a tensor of up to three axes with its sizes and strides, or None
//   T*               a tensor with any strides, an address, or None
//   HostBytes        bytes or a contiguous ndarray, which only host code may touch
//   numbers          integers, enumerations, bool, float and double
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "interface.h"

namespace hotrow {

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int MOST_SHARED_BYTES = 99 * 1024;  // of a block on sm_86, sm_89 and sm_120, the GPUs with the least
constexpr int MOST_CLUSTER_BLOCKS = 8;        // that every GPU with clusters allows

__host__ __device__ constexpr int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }
__host__ __device__ constexpr int64_t lesser(int64_t x, int64_t y) { return x < y ? x : y; }
__host__ __device__ constexpr int64_t greater(int64_t x, int64_t y) { return x > y ? x : y; }
__host__ __device__ constexpr int64_t clamp(int64_t x, int64_t low, int64_t high) {
    return lesser(greater(x, low), high);
}

// Of numbers that are not negative. A 64-bit division is a subroutine.
__device__ inline int64_t quotient(int64_t x, int y) { return x >> 32 ? x / y : uint32_t(x) / uint32_t(y); }

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

struct Array {
    void* data;
    int64_t size;
    Element element;

    template <typename T>
    __host__ __device__ T* as() const { return static_cast<T*>(data); }
};

// int32 or int64 entries. The branch is the same for every thread, so it costs less than a second kernel would.
struct Indices : Array {
    __device__ int64_t operator[](int64_t i) const {
        return element == Element::int64 ? as<const int64_t>()[i] : as<const int32_t>()[i];
    }
    __device__ void set(int64_t i, int64_t value) const {
        if (element == Element::int64) as<int64_t>()[i] = value;
        else as<int32_t>()[i] = int32_t(value);
    }
};

struct Strided {
    void* data;
    Element element;
    int64_t sizes[3], strides[3];  // an axis of one entry has the stride 0
};

struct HostBytes {
    void* data;
    int64_t size;

    template <typename T>
    T read() const {
        if (size != sizeof(T)) throw std::runtime_error("the bytes do not have the size of their structure");
        T value;
        std::memcpy(&value, data, sizeof value);
        return value;
    }
};

inline void check(cudaError_t error) {
    if (error == cudaSuccess) return;
    cudaGetLastError();  // or the next call would report it again
    throw std::runtime_error(cudaGetErrorString(error));
}

inline void require(bool condition, const char* what) {
    if (!condition) throw std::runtime_error(what);
}

// Of the current device.
inline int device_attribute(cudaDeviceAttr attribute) {
    int device, value;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&value, attribute, device));
    return value;
}

// Blocks for a grid-stride loop: enough for `items`, but no more than `waves` times what the device holds at once.
inline unsigned grid_for(int64_t items, int items_per_block, int threads = 256, int waves = 8) {
    const int64_t resident = int64_t(device_attribute(cudaDevAttrMultiProcessorCount)) *
                             (device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / threads);
    return unsigned(lesser(ceil_div(items, items_per_block), resident * waves));
}

inline unsigned checked_grid(int64_t blocks) {
    require(blocks <= INT32_MAX, "the array needs more blocks than a grid has");
    return unsigned(blocks);
}

struct Launch {
    dim3 grid, block;
    cudaStream_t stream;
    int shared_bytes = 0;  // beside the kernel's own __shared__ arrays
    unsigned cluster = 1;  // blocks that run together and reach each other's shared memory, from sm_90 on

    // It points to `attribute`.
    cudaLaunchConfig_t configuration(cudaLaunchAttribute& attribute) const {
        attribute.id = cudaLaunchAttributeClusterDimension, attribute.val.clusterDim = {cluster, 1, 1};
        cudaLaunchConfig_t config = {};
        config.gridDim = grid, config.blockDim = block, config.stream = stream, config.dynamicSmemBytes = shared_bytes;
        config.attrs = &attribute, config.numAttrs = cluster > 1;
        return config;
    }
};

// An empty grid launches nothing.
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), const Launch& shape, Arguments&&... arguments) {
    if (!shape.grid.x || !shape.grid.y || !shape.grid.z) return;
    cudaLaunchAttribute attribute = {};
    const cudaLaunchConfig_t config = shape.configuration(attribute);
    if (shape.shared_bytes > 48 * 1024)
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes));
    check(cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...));
}

// How many of a launch's clusters run at once. Each must fit one group of multiprocessors, and those differ in size.
template <typename... Parameters>
int resident_clusters(void (*kernel)(Parameters...), const Launch& shape) {
    cudaLaunchAttribute attribute = {};
    const cudaLaunchConfig_t config = shape.configuration(attribute);
    int count;
    check(cudaOccupancyMaxActiveClusters(&count, kernel, &config));
    return count;
}

// For grid-stride loops: `for (int64_t i = thread_in_grid(); i < n; i += threads_in_grid())`.
__device__ inline int64_t thread_in_grid() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline int64_t threads_in_grid() { return int64_t(gridDim.x) * blockDim.x; }

namespace exported {

const Entry*& entries();

template <typename T>
constexpr char kind_of = std::is_base_of_v<Array, T>    ? ARRAY
                         : std::is_same_v<T, Strided>   ? STRIDED
                         : std::is_pointer_v<T>         ? POINTER
                         : std::is_same_v<T, HostBytes> ? HOST_BYTES
                         : std::is_floating_point_v<T>  ? REAL
                                                        : INTEGER;

template <typename T>
T unpack(const Argument& argument) {
    if constexpr (std::is_same_v<T, Indices>) {
        const bool integers = argument.element == Element::int32 || argument.element == Element::int64;
        require(integers || !argument.data, "indices must be int32 or int64");
        return {unpack<Array>(argument)};
    } else if constexpr (kind_of<T> == STRIDED) {
        require(argument.axes <= 3, "an array has too many axes");
        Strided array{argument.data, argument.element, {}, {}};
        for (int i = 0; i < argument.axes; ++i)
            array.sizes[i] = argument.sizes[i], array.strides[i] = argument.sizes[i] > 1 ? argument.strides[i] : 0;
        return array;
    } else if constexpr (kind_of<T> == ARRAY) return {argument.data, argument.integer, argument.element};
    else if constexpr (kind_of<T> == POINTER) return static_cast<T>(argument.data);
    else if constexpr (kind_of<T> == HOST_BYTES) return {argument.data, argument.integer};
    else if constexpr (kind_of<T> == REAL) return T(argument.real);
    else return T(argument.integer);
}

template <auto FUNCTION, typename Signature = decltype(FUNCTION)>
struct Registration;

template <auto FUNCTION, typename Result, typename... Parameters>
struct Registration<FUNCTION, Result (*)(cudaStream_t, Parameters...)> : Entry {
    static_assert(sizeof...(Parameters) <= MOST_ARGUMENTS);
    const char letters[sizeof...(Parameters) + 1] = {kind_of<Parameters>..., 0};

    template <size_t... I>
    static Result apply([[maybe_unused]] const Argument* arguments, void* stream, std::index_sequence<I...>) {
        return FUNCTION(static_cast<cudaStream_t>(stream), unpack<Parameters>(arguments[I])...);
    }

    static int64_t invoke(const Argument* arguments, void* stream) {
        constexpr std::index_sequence_for<Parameters...> positions;
        if constexpr (std::is_void_v<Result>) return apply(arguments, stream, positions), 0;
        else return int64_t(apply(arguments, stream, positions));
    }

    explicit Registration(const char* name) : Entry{name, letters, invoke, entries()} { entries() = this; }
};

}  // namespace exported
}  // namespace hotrow

#define HOTROW_EXPORT(function) static hotrow::exported::Registration<function> exported_##function(#function)
