from libc.stdint cimport int64_t

from hotrow.cpu.runtime.views cimport Matrix, View


# Each of these describes an ndarray or a CPU tensor, and returns the array that owns the memory: the argument, or a
# copy if its strides would not do. Hold on to it while the description is in use. None gives NULL data and size 0.
cdef object view(object array, View* out)
cdef object contiguous(object array, View* out)
# The last axis makes the columns and the others, flattened, the rows. `rows` also promises a column stride of 1.
cdef object matrix(object array, Matrix* out)
cdef object rows(object array, Matrix* out)
cdef object view_and_matrix(object array, View* whole, Matrix* out)

# A new contiguous array from the pool, of the same kind as `like`. With `dtype` SAME_DTYPE, it has that one's dtype.
cdef object empty(object like, int ndim, const int64_t* shape, int dtype, char** data)

cdef enum:
    SAME_DTYPE = -1
