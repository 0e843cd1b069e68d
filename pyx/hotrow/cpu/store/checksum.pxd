from libc.stdint cimport int64_t, uint32_t

from hotrow.cpu.store.types cimport Row


cdef enum:
    CHECKSUM_BYTES = 4

cdef uint32_t checksum(const char* data, int64_t size) noexcept nogil

# A record is a row's `size` bytes and their checksum. The checksum covers the key too, which the record does not hold.
cdef void pack_record(const Row* row, int64_t size, char* record) noexcept nogil
# Copies a sound record to its row. Returns False for a damaged one.
cdef bint unpack_record(const char* record, int64_t size, Row* row) noexcept nogil
