cimport cython
from libc.stdint cimport int64_t

from hotrow.cpu.cache.directory cimport Directory
from hotrow.cpu.cache.gate cimport RWLock
from hotrow.cpu.cache.locking cimport LeasedRows
from hotrow.cpu.cache.transfer cimport Copies, Mover
from hotrow.cpu.cache.waiting cimport Waiting
from hotrow.cpu.embeddings.lookup cimport Lookup
from hotrow.cpu.embeddings.queries cimport QueryView
from hotrow.cpu.store.types cimport Fault


cdef class Lease


@cython.final
cdef class RowCache:
    cdef Directory directory
    cdef Mover mover
    cdef RWLock activity  # shared by `acquire` and `admit`; exclusive for whatever needs the cache to stand still
    cdef object __weakref__
    cdef bint inherited
    cdef readonly bint retired
    cdef int64_t epoch  # rises when a locked row is forgotten, which ends every lease

    cdef int write_back(self) except -1
    cdef int _lock(self, Lease lease) except -1 nogil
    cdef int _give_up(self, Lease lease, Fault* fault) except -1 with gil
    cdef int _bring_misses(self, LeasedRows* leased, int threads, Fault* fault) noexcept nogil
    cdef void _copy_dirty(self, Copies* by_table) noexcept


@cython.final
@cython.no_gc
cdef class Lease:
    cdef readonly RowCache cache
    cdef readonly object places
    cdef object ids
    cdef LeasedRows leased
    cdef bint locked
    cdef int64_t epoch
    cdef int64_t count  # of ids
    cdef int threads
    cdef RWLock* gate  # these three for `look_up_through`
    cdef bint holds_gil
    cdef void* waiting_thread

    cdef int make_room(self, const int64_t* ids, int64_t count, int64_t runs) except -1
    cdef void add_run(self, int64_t start, int64_t stop, int64_t table) noexcept
    cdef int describe(self, ids, list runs, int64_t table_count) except -1
    cdef void begin_waiting(self) noexcept nogil
    cdef void end_waiting(self) noexcept nogil
    cdef void enter(self, RWLock* lock) noexcept nogil
    cdef int team(self) noexcept nogil
    cdef bint is_live(self) noexcept nogil
    cdef int count_and_admit(self, Waiting waiting, starts, repeats) except -1
    cdef void end(self, const char* changed_tables, int team) noexcept


cdef int check_runs(list runs, int64_t count, int64_t table_count) except -1
cdef int check_leases(int64_t leases) except -1 nogil

# A lookup through the cache, for native callers. It follows the rules of `cache_access.py`.

# A lease that is yet to be locked, by this thread. `places` has room for all ids, and is the lookup's.
cdef object prepare_lease(object cache, object gate, const QueryView* query, int64_t* places)

# Locks the rows, runs the lookup inside the gate, and unlocks them. False if the lease ended before it could be used.
# If the caller `holds_gil`, that is released only to wait: for a miss, or for a writer.
cdef bint look_up_through(object lease, const Lookup* lookup, bint holds_gil) except -1 nogil
