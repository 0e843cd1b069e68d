"""Lets in any number of readers of the rows, or one writer. It is compiled so that Ctrl-C cannot leave it held.

Python may run a signal handler in the middle of any call. One that came in as the writer would wait for its own thread
for ever, or commit half an update, and so it is refused.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident


cdef extern from *:
    "static __thread void* gate_in_use;"
    void* gate_in_use  # the one whose `read` this thread is in

_NESTED = "this call came in the middle of another on the same tables; in a signal handler, set a flag for the loop"


@cython.final
cdef class Gate:
    """`with gate:` admits the writer, who may enter again, and may read."""

    def __cinit__(self):
        make_rwlock(&self.lock)

    cdef inline bint _is_mine(self) noexcept:
        return self.depth and self.writer == <unsigned long>PyThread_get_thread_ident()

    cdef RWLock* lock_for_reading(self) noexcept:
        return NULL if gate_in_use == <void*>self or self._is_mine() else &self.lock

    def afresh(self):
        """The gate, for work that must not start in the middle of the writer's own."""
        if self._is_mine():
            raise RuntimeError(_NESTED)
        return self

    def __enter__(self):
        if gate_in_use == <void*>self:
            raise RuntimeError(_NESTED)
        if not self._is_mine():
            if try_exclusive(&self.lock):
                with nogil:
                    lock_exclusive(&self.lock)
            self.writer = PyThread_get_thread_ident()
        self.depth += 1

    def __exit__(self, kind, error, traceback):
        self.depth -= 1
        if not self.depth:
            unlock(&self.lock)

    def read(self, function, *arguments):
        """Calls `function` while there is no other writer."""
        global gate_in_use
        cdef void* outer = gate_in_use
        cdef bint locks = self.lock_for_reading() != NULL
        if locks and try_shared(&self.lock):
            with nogil:
                lock_shared(&self.lock)
        gate_in_use = <void*>self
        try:
            return function(*arguments)
        finally:
            gate_in_use = outer
            if locks:
                unlock(&self.lock)
