// Exporting a host function to Python.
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

inline void require(bool condition, const char* what) {
    if (!condition) throw std::runtime_error(what);
}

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
        require(size == sizeof(T), "the bytes do not have the size of their structure");
        T value;
        std::memcpy(&value, data, sizeof value);
        return value;
    }
};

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
