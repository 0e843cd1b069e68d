cimport cython

from hotrow.cpu.store.segment cimport Segment


@cython.final
cdef class Sealed:
    cdef Segment* segment


# Takes over a reference.
cdef Sealed adopt(Segment* segment)
