from libc.stdint cimport int64_t

from hotrow.cpu.dense.blocked_product cimport Product
from hotrow.cpu.runtime.views cimport View


# Computes `product` on as many threads as pay. Without `slice_k`, a row's bits do not depend on the other rows.
cdef int run(const Product* product, bint slice_k) except -1

# The same without `slice_k`, on a given team. Each thread has `scratch_bytes` at its multiple of `scratch_each`.
cdef void run_on_team(const Product* product, int team, char* scratch, int64_t scratch_each) noexcept nogil

# The same for each index of the leading axes of `a` and `b`, with the outputs one after the other.
cdef int run_batch(const Product* first, const View* a, const View* b) except -1
