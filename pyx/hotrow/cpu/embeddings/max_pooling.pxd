"""See max_pooling.h."""

cdef extern from "hotrow/shared/max_pooling.h" nogil:
    enum:
        POOL_MAX
        POOL_WINNERS
