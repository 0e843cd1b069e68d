from hotrow.cpu.dense.blocked_product cimport Product
from hotrow.cpu.runtime.views cimport View


# Computes `product` on as many threads as pay. Without `slice_k`, a row's bits do not depend on the other rows.
cdef int run(const Product* product, bint slice_k) except -1
cdef int run_on_team(const Product* product, bint slice_k, int team) except -1

# The same for each index of the leading axes of `a` and `b`, with the outputs one after the other.
cdef int run_batch(const Product* first, const View* a, const View* b) except -1
