"""What the store and its callers pass each other without the GIL."""

from libc.stdint cimport int32_t, int64_t


cdef struct Row:
    int64_t id
    char* data  # the record's bytes
    int32_t table
    int32_t found  # set by a read; the data of a row that was never written is not touched

cdef enum:
    NO_FAULT = 0
    SYSTEM_ERROR
    OUT_OF_MEMORY
    WRONG_SIZE
    DAMAGED_RECORD
    DAMAGED_KEYS
    BAD_KEY
    READ_ONLY
    CLOSED
    FORKED
    HALF_RESTORED

cdef struct Fault:
    int kind
    int code  # errno, for a SYSTEM_ERROR
    int64_t segment  # the number of the file at fault


cdef inline int fail(Fault* fault, int kind, int64_t segment=0, int code=0) noexcept nogil:
    fault.kind = kind
    fault.code = code
    fault.segment = segment
    return -1
