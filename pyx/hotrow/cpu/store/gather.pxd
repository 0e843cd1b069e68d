from libc.stdint cimport int64_t, uint32_t

from hotrow.cpu.store.segment cimport Segment
from hotrow.cpu.store.types cimport Fault, Row, Table


cdef struct Wanted:
    Row* row
    Segment* segment
    uint32_t offset
    uint32_t slot

# Fills the rows from their segments. `wanted` has room for twice `count`, which is not 0, and is reordered.
# Returns the bytes read, or -1. Without `strict` the caller is looking for damage: the rows come from the disk even
# where the page cache has them, and a damaged one is no fault, but is only not `found`.
cdef int64_t gather(Wanted* wanted, int64_t count, const Table* tables, bint strict, Fault* fault) noexcept nogil
