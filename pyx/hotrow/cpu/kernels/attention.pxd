"""What attention does between its products. Queries run along the lanes, so no step reduces across a vector."""

from libc.stdint cimport int64_t

from hotrow.cpu.kernels.attention_types cimport PositionTerms, Scores, Softmax, TimeTerms, WeightsMask
from hotrow.cpu.runtime.views cimport Matrix


cdef struct AttentionKernels:
    # Turns scores into exp(scaled score - largest) and brings `running` up to date. Unless these are the `first` keys,
    # the `rows` rows of `sums`, which were weighted under the old largest score, are rescaled to the new one.
    void (*softmax)(const Scores* scores, Softmax running, bint first, float* sums, int64_t rows) noexcept nogil
    void (*silu)(const Scores* scores) noexcept nogil
    # These turn scores into weights, and the weights' gradients, laid out alike, into those of q . k.
    # `mean_grads` holds each query's weighted mean of its weights' gradients.
    void (*softmax_backward)(const Scores* scores, float* grads, Softmax whole,
                             const float* mean_grads) noexcept nogil
    void (*silu_backward)(const Scores* scores, float* grads) noexcept nogil
    # A masked weight is 0, and 0 times infinity is NaN. So a product of `weights`, laid out like `scores`, with `rows`
    # that are not all finite must leave out what is masked. These do such a product, and tell whether there was one.
    # sums[j * BLOCK + query] gets the sum over the keys, each with a row; `accumulate` adds to what is there.
    bint (*masked_over_keys)(const Scores* scores, const float* weights, const Matrix* rows, float* sums,
                             bint accumulate) noexcept nogil
    # sums[key * width + j] gets the sum over the queries, each with a row.
    bint (*masked_over_queries)(const Scores* scores, const float* weights, const Matrix* rows, float* sums,
                                int64_t width, bint accumulate) noexcept nogil
    # sums[j * BLOCK + query] += weights[query] * values(query - first, j), for as many queries as `values` has rows.
    void (*add_own_values)(float* sums, const float* weights, int64_t first, const Matrix* values) noexcept nogil
    # dots[i] = row i of `a` . row i of `b`, both of unit column stride and of one dtype.
    void (*dot_rows)(const Matrix* a, const Matrix* b, float* dots) noexcept nogil
    # out(query, j) = sums[j * BLOCK + query] / divisors[query], or undivided if that is NULL.
    # `sums` is read in whole squares of vectors.
    void (*store_transposed)(const float* sums, const float* divisors, const Matrix* out) noexcept nogil

    # These multiply the scores by their scale, and add a bias.
    void (*add_position_bias)(Scores scores, PositionTerms terms) noexcept nogil
    void (*add_time_bias)(Scores scores, TimeTerms* terms) noexcept nogil
    # These sum the scores' gradients by the term that each score took. The first reads up to a vector beyond either
    # end of `grads`, and writes as far beyond the last diagonal.
    void (*sum_by_position)(Scores scores, const float* grads, PositionTerms sums) noexcept nogil
    void (*sum_by_time)(Scores scores, const float* grads, const TimeTerms* terms, float* sums) noexcept nogil
    # Multiplies `block`, laid out like `scores`, by dropout's factors, and keeps those unless `factors` is NULL.
    void (*drop)(Scores scores, float* block, WeightsMask mask, float* factors) noexcept nogil
    # Multiplies `block` by `factors`, or by the scale if that is NULL.
    void (*scale_block)(Scores scores, float* block, const float* factors) noexcept nogil
