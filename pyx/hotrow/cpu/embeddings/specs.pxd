"""The descriptions of tables that drivers and kernels share. See specs.h and `hotrow.spec.Rows`."""

from libc.stdint cimport int64_t, uint64_t


cdef extern from "hotrow/shared/specs.h" nogil:
    enum:
        ROW_FLOAT32
        ROW_BFLOAT16
        ROW_FLOAT16
        ROW_INT8
        ROW_INT4
        NO_STATE
        ONE_PER_WEIGHT
        TWO_PER_WEIGHT
        ONE_PER_ROW
        POOL_SUM
        POOL_MEAN
        POOL_NONE

    ctypedef struct TableSpec:
        int64_t rows, dim, format, weight_bytes, state_bytes, trains
        uint64_t key
        double init_range

    ctypedef struct RuleSpec:
        pass

    ctypedef struct StepSpec:
        int state
        float rate, gradient_scale
        int64_t number

    StepSpec plan_step(const RuleSpec* given, double scale, int64_t number)
    bint is_ruined(float state)
    float harmless_magnitude(int64_t entries, int64_t dim, float scale, bint weighted)


cdef struct Addressing:
    int64_t weights
    int64_t weight_stride
    int64_t state
    int64_t state_stride


cdef inline char* weights_at(const Addressing* table, int64_t place) noexcept nogil:
    return <char*>(table.weights + place * table.weight_stride)


cdef inline float* state_at(const Addressing* table, int64_t place) noexcept nogil:
    return <float*>(table.state + place * table.state_stride)
