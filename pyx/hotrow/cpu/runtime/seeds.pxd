from libc.stdint cimport uint64_t

from hotrow.cpu.runtime.arrays cimport view
from hotrow.cpu.runtime.dtypes cimport INT64
from hotrow.cpu.runtime.views cimport View


cdef inline uint64_t read_seed(object seed) except? 0:
    cdef View number
    seed = view(seed, &number)
    if number.dtype != INT64 or number.ndim:
        raise TypeError("the seed must be an int64 array without axes")
    return (<uint64_t*>number.data)[0]
