"""The structs of DLPack 1.x's C exchange interface, through which tensors come and go without linking libtorch."""

from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef enum:
    DL_CPU = 1
    DL_PINNED = 3

cdef enum:
    DL_INT = 0
    DL_FLOAT = 2
    DL_BFLOAT = 4

cdef struct ElementType:
    uint8_t code
    uint8_t bits
    uint16_t lanes

cdef struct Tensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    ElementType element
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct ManagedTensor:
    uint32_t major_version
    uint32_t minor_version
    void* context
    void (*deleter)(ManagedTensor* self) noexcept nogil
    uint64_t flags
    Tensor tensor

cdef struct Exchange:
    uint32_t major_version
    uint32_t minor_version
    void* older_exchange
    void* allocator
    void* export_managed
    int (*adopt)(ManagedTensor* tensor, PyObject** result) except -1
    int (*describe)(PyObject* tensor, Tensor* result) except -1
