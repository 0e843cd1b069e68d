"""The types and rules of shared/attention.h, where each is described. A kernel cimports this after simd_rows."""

from libc.stdint cimport int32_t, int64_t, uint64_t


cdef extern from "hotrow/shared/attention.h" nogil:
    const int64_t NO_WINDOW
    const double TIME_BUCKET_WIDTH
    enum:
        TIME_BUCKETS

    ctypedef struct Bias:
        const float* entries
        int64_t count
        int64_t head_stride

    ctypedef struct AttentionOptions:
        bint causal
        bint softmax
        float scale
        int64_t window
        Bias position_bias
        Bias time_bias
        const int64_t* query_times
        const int64_t* key_times
        double dropout
        uint64_t seed

    ctypedef struct Lengths:
        int64_t queries
        int64_t keys
        int64_t history

    ctypedef struct Span:
        int64_t start
        int64_t stop

    int64_t query_position(Lengths lengths, int64_t query)
    int64_t capped_position(Lengths lengths, int64_t position)
    Span queries_seeing(const AttentionOptions* options, Lengths lengths, int64_t key)
    Span history_seen_by(const AttentionOptions* options, Lengths lengths, int64_t query)
    int64_t position_entry(int64_t entries, int64_t distance)
    int32_t time_entry(int64_t entries, int64_t query_time, int64_t key_time)
    int64_t weights_mask_row(int64_t key_row, int64_t heads, int64_t head)
