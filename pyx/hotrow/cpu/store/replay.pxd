from libc.stdint cimport int64_t

from hotrow.cpu.store.log cimport RowLog
from hotrow.cpu.store.types cimport Fault


# Applies the keys of the segments in these slots, in order, to the index. Only the tables with a nonzero byte in
# `chosen` count. It needs `writing`, and that no reader can come; after a fault the index is of no use.
cdef int replay(RowLog log, const int* slots, int64_t count, const char* chosen, int team, Fault* fault) noexcept nogil
