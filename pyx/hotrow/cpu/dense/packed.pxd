from hotrow.cpu.dense.product cimport Product
from hotrow.cpu.runtime.arrays cimport Matrix


# Sets up x times a weight of `out.cols` by `x.cols` that `pack_weight` packed as `dtype`; x has unit column stride.
# Returns what must stay alive until the product has run.
cdef object prepare(Product* product, Matrix x, object packed, str dtype, Matrix out)
