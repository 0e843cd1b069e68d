from libc.stdint cimport int32_t, int64_t

from hotrow.cpu.embeddings.specs cimport Addressing, StepSpec, TableSpec


cdef enum:
    LEAST_SCRATCH = 2048  # floats

cdef struct Terms:
    # Entry k of a gradient is scales[positions[k]] * sources[positions[k]].
    const int32_t* positions
    const float** sources
    const float* scales  # or NULL

cdef struct RowRun:
    # Distinct rows of one table. Row r's gradient is the sum, in order, of the entries [starts[r], starts[r + 1]).
    const TableSpec* spec
    const Addressing* addressing
    const int64_t* ids
    const int64_t* places
    const int32_t* starts
    int64_t count

cdef struct UpdateKernels:
    # Writes each row's gradient to `out`, one after another. It needs neither `addressing`, `ids` nor `places`.
    void (*add_up)(const RowRun* run, const Terms* terms, float* out) noexcept nogil
    # Whether the squares of `scale` times each row's gradient have a finite sum. It needs no more than `add_up`.
    bint (*stays_finite)(const RowRun* run, const Terms* terms, float scale, float* scratch) noexcept nogil
    # Whether every magnitude in a matrix of any floating dtype is below `limit`, which a NaN's is not.
    bint (*all_below)(const char* data, int dtype, int64_t rows, int64_t columns, int64_t stride,
                      float limit) noexcept nogil
    # Steps each row. `scratch` holds a row of floats, and at least LEAST_SCRATCH.
    void (*apply)(const RowRun* run, const Terms* terms, const StepSpec* step, float* scratch) noexcept nogil
    # out = scale * row, from any floating dtype.
    void (*rescale)(const char* row, int dtype, int64_t dim, float scale, float* out) noexcept nogil
    # Stores `values` as a row, rounded to nearest, and saturated in 16 bits; NULL stands for row `id`'s first values.
    void (*encode)(const TableSpec* spec, int64_t id, const float* values, char* weights, float* state) noexcept nogil
