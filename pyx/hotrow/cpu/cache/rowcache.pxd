"""A lookup through the cache, for native callers. It follows the rules of `cache_access.py`."""

from libc.stdint cimport int64_t

from hotrow.cpu.embeddings.lookup cimport Lookup
from hotrow.cpu.embeddings.queries cimport QueryView


# A lease that is yet to be locked, by this thread. `places` has room for all ids, and is the lookup's.
cdef object prepare_lease(object cache, object gate, const QueryView* query, int64_t* places)

# Locks the rows, runs the lookup inside the gate, and unlocks them. False if the lease ended before it could be used.
# If the caller `holds_gil`, that is released only to wait: for a miss, or for a writer.
cdef bint look_up_through(object lease, const Lookup* lookup, bint holds_gil) except -1 nogil
