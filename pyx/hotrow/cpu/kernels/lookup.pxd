from libc.stdint cimport int64_t

from hotrow.cpu.embeddings.specs cimport Addressing, TableSpec


cdef struct Bags:
    # Consecutive bags of one feature.
    const TableSpec* spec
    const Addressing* addressing
    const int64_t* places  # for each position of the batch; negative for no item
    const float* weights  # likewise, or NULL
    const int64_t* offsets  # of these bags; NULL if each position is a bag
    int64_t count
    int64_t begin  # their positions
    int64_t end
    bint mean
    float* out
    int64_t out_stride

cdef struct LookupKernels:
    # Prefetches the first rows of the bags. `pool` prefetches the others.
    void (*announce)(const Bags* bags) noexcept nogil
    void (*pool)(const Bags* bags) noexcept nogil
    # As `pool`, by the rules of max_pooling.h. `origin` is the position of the feature's first id.
    void (*pool_max)(const Bags* bags, bint gives_winners, int64_t origin) noexcept nogil
    # out[p] = the dot product of the row at position p with sources[p].
    void (*dot)(const Bags* bags, const float** sources, float* out) noexcept nogil
