// The plain interface between the kernel library, which knows nothing of torch, and the binding, which knows no kernel.
#pragma once

#include <cstdint>

namespace hotrow {

enum Kind : char { ARRAY = 'a', STRIDED = 's', POINTER = 'p', HOST_BYTES = 'h', INTEGER = 'i', REAL = 'r' };

// Element types, in the order of the CPU runtime's dtypes.h.
enum class Element : int { float32, bfloat16, float16, int32, int64, other };

struct Argument {
    void* data;
    int64_t integer;  // also the elements of an array, and the number of host bytes
    double real;
    Element element;
    const int64_t *sizes, *strides;  // of a tensor
    int64_t axes;
};

constexpr int MOST_ARGUMENTS = 32;

struct Entry {
    const char* name;
    const char* kinds;  // a Kind for each argument
    int64_t (*call)(const Argument* arguments, void* stream);
    const Entry* next;
};

struct Library {
    const char* device_type;  // torch's name for where the kernels' arrays live
    const Entry* entries;
    // Both return null, or the text of an error.
    const char* (*probe)();
    const char* (*run)(const Entry* entry, const Argument* arguments, int device, void* stream, int64_t* result);
};

}  // namespace hotrow
