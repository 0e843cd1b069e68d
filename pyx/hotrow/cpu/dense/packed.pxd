from libc.stdint cimport int64_t

from hotrow.cpu.dense.blocked_product cimport Product
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    MOST_PLAIN_ROWS = 4  # a floating weight with more outputs is always packed into panels


# Sets up x times a weight of `out.cols` by `x.cols` that `pack_weight` packed as `dtype`; x has unit column stride.
# Returns what must stay alive until the product has run.
cdef object prepare(Product* product, Matrix x, object packed, str dtype, Matrix out)

# The two halves of `prepare`. The first reads nothing of x. The second replaces an int8 product's A by its rows' codes,
# in `code_bytes` of memory, and leaves any other product as it is.
cdef object describe(Product* product, Matrix x, object packed, str dtype, Matrix out)
cdef void quantize_input(Product* product, char* memory, int team) noexcept nogil
cdef int64_t code_bytes(const Product* product) noexcept nogil
