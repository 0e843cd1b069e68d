// The host side of attention.cuh, and the terms that its backward pass starts from.
#include "attention.cuh"

namespace hotrow::attention {

// Each has a file of its own, so that they compile side by side.
extern template void run<float>(cudaStream_t, Role, const Job&);
extern template void run<__half>(cudaStream_t, Role, const Job&);
extern template void run<__nv_bfloat16>(cudaStream_t, Role, const Job&);

namespace {

constexpr int LANES_TO_A_ROW = 4;
constexpr int LONG_SEQUENCE = 512;  // from here on a block that only looks and leaves costs next to nothing

template <typename T>
__global__ void terms_kernel(Matrix grad, Matrix out, const float* statistics, int heads, int total, Terms* terms) {
    const int64_t item = thread_in_grid() / LANES_TO_A_ROW, count = int64_t(heads) * total;
    const int64_t row = quotient(item, heads), head = item - row * heads;
    float dot = 0;
    if (item < count) {
        const T *of_grad = grad.at<T>(head, row, 0), *of_out = out.at<T>(head, row, 0);
        // The order of the sum is the same at any alignment.
        using P = Pack<T, WIDEST<T>>;
        const bool wide = grad.unit == 16 && out.unit == 16;
        for (int col = threadIdx.x % LANES_TO_A_ROW * P::WIDTH; col < out.cols; col += LANES_TO_A_ROW * P::WIDTH) {
            if (wide) {
                const P grads = load(reinterpret_cast<const P*>(of_grad + col));
                const P outs = load(reinterpret_cast<const P*>(of_out + col));
                UNROLLED(j, P::WIDTH) dot = fmaf(widen(grads.at[j]), widen(outs.at[j]), dot);
            } else {
                UNROLLED(j, P::WIDTH)
                    if (col + j < out.cols) dot = fmaf(widen(of_grad[col + j]), widen(of_out[col + j]), dot);
            }
        }
    }
    for (int flip = 1; flip < LANES_TO_A_ROW; flip *= 2) dot += __shfl_xor_sync(ALL_LANES, dot, flip);
    const int64_t at = head * total + row;
    if (item < count && threadIdx.x % LANES_TO_A_ROW == 0)
        terms[at] = {softmax_shift(statistics[at]), 1 / statistics[count + at], dot, 0};
}

// [total, heads, dim], with a contiguous last axis.
Matrix by_head(const Strided& array) {
    return {array.data, array.strides[0], array.strides[1], array.sizes[2], size_of(array.element)};
}

Job job_for(const Strided& q, const Strided& v, Indices offsets, bool causal, float scale) {
    const int64_t total = q.sizes[0], heads = q.sizes[1];
    const int64_t chunks = ceil_div(greater(greater(q.sizes[2], v.sizes[2]), 1), WIDEST_HEAD);
    require(total <= INT32_MAX - 1024 && heads * chunks <= INT32_MAX, "attention takes fewer than 2**31 rows");
    Job job{{offsets, total}};
    job.heads = int(heads), job.chunks = int(chunks), job.scale = scale, job.causal = causal;
    if (const int64_t mean = total / greater(job.sequences.count(), 1); mean >= LONG_SEQUENCE) job.long_job = int(mean);
    return job;
}

void run_as(Element element, cudaStream_t stream, Role role, const Job& job) {
    if (job.sequences.count() > 0) with_float(element, [&](auto one) { run<decltype(one)>(stream, role, job); });
}

// Without `statistics` the activation is SiLU.
void attend(cudaStream_t stream, Strided q, Strided k, Strided v, Indices offsets, bool causal, float scale,
            Strided out, float* statistics) {
    Job job = job_for(q, v, offsets, causal, scale);
    job.own[0] = by_head(q), job.other[0] = by_head(k), job.other[1] = by_head(v), job.results[1] = by_head(out);
    job.statistics = statistics;
    run_as(q.element, stream, FORWARD, job);
}
HOTROW_EXPORT(attend);

// `terms` is room for a softmax's, or null for SiLU.
void attend_backward(cudaStream_t stream, Strided q, Strided k, Strided v, Indices offsets, bool causal, float scale,
                     Strided grad, Strided out, const float* statistics, Terms* terms, Strided grad_q, Strided grad_k,
                     Strided grad_v) {
    Job job = job_for(q, v, offsets, causal, scale);
    if ((job.terms = terms)) {
        const unsigned grid = checked_grid(ceil_div(job.sequences.total * job.heads, 256 / LANES_TO_A_ROW));
        with_float(q.element, [&](auto one) {
            launch(terms_kernel<decltype(one)>, {grid, 256, stream}, by_head(grad), by_head(out), statistics, job.heads,
                   int(job.sequences.total), terms);
        });
    }
    job.own[0] = by_head(q), job.own[1] = by_head(grad), job.other[0] = by_head(k), job.other[1] = by_head(v);
    job.results[0] = by_head(grad_q);
    run_as(q.element, stream, QUERIES, job);
    std::swap(job.own, job.other);
    job.results[0] = by_head(grad_k), job.results[1] = by_head(grad_v);
    run_as(q.element, stream, KEYS, job);
}
HOTROW_EXPORT(attend_backward);

}  // namespace
}  // namespace hotrow::attention
