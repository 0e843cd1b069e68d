cimport cython
from libc.stdint cimport int64_t

from hotrow.cpu.dense.blocked_product cimport Product
from hotrow.cpu.runtime.views cimport Matrix


cdef struct Chain:
    int64_t part_count
    int64_t features  # in a joined row, if their dot products are wanted; else 0
    const Product* layers  # each for a whole block, with its input and output yet to be placed
    const int* layer_teams  # if the threads share each layer's columns; else NULL
    int64_t layer_count
    Matrix out
    int64_t blocks
    int team
    double work  # in multiplications
    int64_t activation_bytes
    int64_t code_bytes
    int64_t scratch_each  # for each thread: two activations, the codes of an int8 layer's input, and a product's own

    # One call's own
    const Matrix* parts
    char* scratch


@cython.final
cdef class Plan:
    # A chain for inputs of one shape and dtype. It never changes, so threads may share it.
    cdef Chain chain
    cdef list held
    cdef int threads  # as given to `plan_chain`


# The most threads that are worth using for so many samples now.
cdef int threads_for(int64_t samples, double weight_count) except -1

# The arguments are those of `packed_layers`, and the parts' data is not read. None if their widths do not fit.
cdef Plan plan_chain(const Matrix* parts, int64_t part_count, tuple layers, int64_t in_features, str dtype,
                     double weight_count, bint interact, int threads)

# `scratch` has `team * scratch_each` bytes, and `out` is contiguous. There must be rows.
cdef void run_chain(const Chain* planned, const Matrix* parts, char* out, char* scratch) noexcept nogil
