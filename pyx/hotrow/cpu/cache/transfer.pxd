cimport cython
from libc.stdint cimport int64_t, uint64_t

from hotrow.cpu.cache.directory cimport Directory
from hotrow.cpu.cache.locking cimport LeasedRows
from hotrow.cpu.embeddings.rows cimport TableSpec
from hotrow.cpu.store.log cimport RowLog
from hotrow.cpu.store.system cimport pthread_cond_t, pthread_mutex_t
from hotrow.cpu.store.types cimport Fault, Row


cdef struct Copies:
    # Room for `capacity` of one table's rows. `count` goes on past it.
    int64_t* ids
    char* records
    int64_t capacity
    int64_t count


@cython.final
cdef class Mover:
    cdef Directory directory
    cdef RowLog log
    cdef object specs_array
    cdef const TableSpec* specs
    cdef bytes admits_bytes
    cdef const char* admits  # for each table, whether its ids must be admitted before they have rows
    cdef pthread_mutex_t writing_back  # so that two versions of a row reach the store in order
    cdef pthread_mutex_t arrival_mutex
    cdef pthread_cond_t arrival
    cdef bint behind  # the last write-back failed

    cdef void copy_dirty(self, Copies* by_table) noexcept nogil
    cdef bint forget(self, const Row* rows, int64_t count, uint64_t spared) noexcept nogil

    # Each returns 0, or -1 with a fault.
    cdef int peek(self, Row* rows, int64_t count, char* found, Fault* fault) noexcept nogil
    cdef int load(self, const LeasedRows* leased, int team, bint writes_back, Fault* fault) noexcept nogil
    cdef int write_back(self, Fault* fault) noexcept nogil
    cdef int flush(self, Fault* fault) noexcept nogil
