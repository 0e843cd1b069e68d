"""What the store and its callers pass each other without the GIL."""

from libc.stdint cimport int32_t, int64_t


cdef struct Row:
    int64_t id
    char* data  # the record's bytes, or NULL for a deletion
    int32_t table
    int32_t found  # set by a read; the data of a row that does not exist is not touched
    double time  # of its last change; -infinity before the clock was first set

cdef struct Table:
    int64_t number  # in the files, where it stays the same when tables are added or put in another order
    int64_t record_bytes  # older segments may have other sizes, which read as cut short or padded with zeros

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
