"""Lets in any number of readers of the rows, or one writer. It is compiled so that Ctrl-C cannot leave it held."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident


@cython.final
cdef class Gate:
    """`with gate:` admits the writer, who may enter again, and may read."""

    def __cinit__(self):
        make_rwlock(&self.lock)

    def __enter__(self):
        if not (self.depth and self.writer == <unsigned long>PyThread_get_thread_ident()):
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
        """Calls `function` while there is no writer."""
        if self.depth and self.writer == <unsigned long>PyThread_get_thread_ident():
            return function(*arguments)
        if try_shared(&self.lock):
            with nogil:
                lock_shared(&self.lock)
        try:
            return function(*arguments)
        finally:
            unlock(&self.lock)
