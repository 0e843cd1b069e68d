from libc.stdint cimport int64_t, uint32_t

from hotrow.cpu.store.system cimport prefetch
from hotrow.cpu.store.types cimport Row, Table


cdef enum:
    CHECKSUM_BYTES = 4

cdef uint32_t checksum(const char* data, int64_t size) noexcept nogil

# A record is a row's bytes and their checksum. The checksum covers the key too, which the record does not hold.
cdef void pack_record(const Row* row, const Table* table, char* record) noexcept nogil
# Copies a sound record, whose row has `size` bytes. Returns False for a damaged one.
cdef bint unpack_record(const char* record, int64_t size, const Table* table, Row* row) noexcept nogil


cdef inline void prefetch_record(const char* record, int64_t size) noexcept nogil:
    """Its first kilobyte; the processor follows from there."""
    cdef int64_t offset
    for offset in range(0, min(size + 63, 1024), 64):
        prefetch(record + offset)
