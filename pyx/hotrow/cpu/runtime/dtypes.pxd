from libc.stdint cimport int32_t, int64_t


cdef extern from "hotrow/cpu/runtime/dtypes.h":
    enum:
        FLOAT32
        BFLOAT16
        FLOAT16
        INT32
        INT64
        OTHER_DTYPE


cdef inline int dtype_bytes(int dtype) noexcept nogil:
    return 8 if dtype == INT64 else 2 if dtype == BFLOAT16 or dtype == FLOAT16 else 4


cdef inline int64_t load_index(const void* base, int64_t position, int dtype) noexcept nogil:
    return (<const int64_t*>base)[position] if dtype == INT64 else (<const int32_t*>base)[position]


cdef inline void store_index(void* base, int64_t position, int64_t value, int dtype) noexcept nogil:
    if dtype == INT64:
        (<int64_t*>base)[position] = value
    else:
        (<int32_t*>base)[position] = <int32_t>value
