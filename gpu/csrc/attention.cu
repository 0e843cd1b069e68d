// The host side of attention.cuh, the terms that its backward pass starts from, and the biases' gradients at its end.
#include <array>

#include "attention.cuh"

namespace hotrow::attention {

// Each has a file of its own, so that they compile side by side.
extern template void run<float>(cudaStream_t, Role, const JobWithOptions&, bool);
extern template void run<__half>(cudaStream_t, Role, const JobWithOptions&, bool);
extern template void run<__nv_bfloat16>(cudaStream_t, Role, const JobWithOptions&, bool);

namespace {

constexpr int LANES_TO_A_ROW = 4;
constexpr int LONG_SEQUENCE = 512;  // from here on a block that only looks and leaves costs next to nothing

template <typename T>
__global__ void terms_kernel(Matrix grad, Matrix out, const float* statistics, int heads, int total,
                             QueryTerms* terms) {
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
    dot = over_lanes(dot, LANES_TO_A_ROW, Sum{});
    const int64_t at = head * total + row;
    if (item < count && threadIdx.x % LANES_TO_A_ROW == 0)
        terms[at] = {softmax_shift(statistics[at]), 1 / statistics[count + at], dot, 0};
}

__global__ void totals_kernel(ExactSums sums, float* totals) {
    const int64_t index = thread_in_grid() / WARP;
    if (index >= sums.count) return;
    const float total = sums.total(index);
    if (lane_in_warp() == 0) totals[index] = total;
}

// [total, heads, dim], with a contiguous last axis.
Matrix by_head(const Strided& array) {
    return {array.data, array.strides[0], array.strides[1], array.sizes[2], size_of(array.element)};
}

// Contiguous float32, as [entries] or [heads, entries].
Bias bias_of(const Strided& array) {
    const bool by_head = array.sizes[1];
    require(array.sizes[by_head] <= INT32_MAX, "a bias has too many entries");
    return {static_cast<const float*>(array.data), array.sizes[by_head], by_head ? array.strides[0] : 0};
}

// Found with the CPU's own rule, whose logarithm the device's might not match in the last place.
std::array<uint64_t, TIME_BUCKETS> find_least_gaps() {
    std::array<uint64_t, TIME_BUCKETS> gaps = {};
    for (int bucket = 1; bucket < TIME_BUCKETS; ++bucket) {
        uint64_t below = 0;
        for (uint64_t bit = 1ull << 63; bit; bit >>= 1)
            if (time_entry(TIME_BUCKETS, int64_t((below | bit) + INT64_MIN), INT64_MIN) < bucket) below |= bit;
        gaps[bucket] = below + 1;
    }
    return gaps;
}

// One call of attention, which takes one launch forward and two backward.
class Call {
public:
    JobWithOptions job = {};

    // Options that are absent have no data, and no window is a negative one.
    Call(const Strided& q, const Strided& v, Indices offsets, bool causal, float scale, Indices kv_offsets,
         Indices targets, const Strided& position_bias, const Strided& time_bias, const int64_t* query_times,
         const int64_t* key_times, const uint64_t* seed, int64_t window, double dropout)
        : element(q.element),
          with_options(kv_offsets.data || targets.data || position_bias.data || time_bias.data || seed || window >= 0) {
        const int64_t heads = q.sizes[1], dim = greater(greater(q.sizes[2], v.sizes[2]), 1);
        const int64_t chunks = ceil_div(dim, widest_head(size_of(element), with_options));
        require(greater(q.sizes[0], v.sizes[0]) <= INT32_MAX - 1024 && heads * chunks <= INT32_MAX,
                "attention takes fewer than 2**31 rows");
        job.sequences = {offsets, q.sizes[0]};
        job.other_sequences = {kv_offsets.data ? kv_offsets : offsets, v.sizes[0]};
        job.heads = int(heads), job.chunks = int(chunks), job.scale = scale, job.causal = causal;
        job.targets = targets, job.seed = seed, job.dropout = plan_dropout(dropout);
        AttentionOptions& options = job.options;
        options.causal = causal, options.window = window < 0 ? NO_WINDOW : lesser(window, NO_WINDOW);
        options.position_bias = bias_of(position_bias), options.time_bias = bias_of(time_bias);
        options.query_times = query_times, options.key_times = key_times;
        if (time_bias.data) {
            static const auto least_gaps = find_least_gaps();
            std::memcpy(job.least_gaps, least_gaps.data(), sizeof job.least_gaps);
        }
    }

    void run_as(cudaStream_t stream, Role role) {
        if (job.sequences.count() <= 0) return;
        const int64_t mean = job.other_sequences.total / job.sequences.count();
        job.long_job = lesser(mean, job.options.window) >= LONG_SEQUENCE ? int(mean) : 0;
        with_float(element, [&](auto one) { run<decltype(one)>(stream, role, job, with_options); });
    }

private:
    Element element;
    bool with_options;
};

// Without `statistics` the activation is SiLU.
void attend(cudaStream_t stream, Strided q, Strided k, Strided v, Strided out, float* statistics, Indices offsets,
            bool causal, float scale, Indices kv_offsets, Indices targets, Strided position_bias, Strided time_bias,
            const int64_t* query_times, const int64_t* key_times, const uint64_t* seed, int64_t window,
            double dropout) {
    Call call(q, v, offsets, causal, scale, kv_offsets, targets, position_bias, time_bias, query_times, key_times, seed,
              window, dropout);
    Job& job = call.job;
    job.own[0] = by_head(q), job.other[0] = by_head(k), job.other[1] = by_head(v), job.results[1] = by_head(out);
    job.statistics = statistics;
    call.run_as(stream, FORWARD);
}
HOTROW_EXPORT(attend);

// As many copies as `words` has room for.
ExactSums sums_for(Array gradient, Array words) {
    if (!gradient.data) return {};
    return {words.as<unsigned long long>(), gradient.size, unsigned(words.size / gradient.size / ExactSums::WORDS)};
}

// `terms` is room for a softmax's, or null for SiLU. Each bias's gradient, if it is wanted, comes with zeroed words.
void attend_backward(cudaStream_t stream, Strided q, Strided k, Strided v, Strided grad, Strided out,
                     const float* statistics, QueryTerms* terms, Strided grad_q, Strided grad_k, Strided grad_v,
                     Array by_position, Array by_time, Array position_words, Array time_words, Indices offsets,
                     bool causal, float scale, Indices kv_offsets, Indices targets, Strided position_bias,
                     Strided time_bias, const int64_t* query_times, const int64_t* key_times, const uint64_t* seed,
                     int64_t window, double dropout) {
    Call call(q, v, offsets, causal, scale, kv_offsets, targets, position_bias, time_bias, query_times, key_times, seed,
              window, dropout);
    JobWithOptions& job = call.job;
    if ((job.terms = terms)) {
        const unsigned grid = checked_grid(ceil_div(job.sequences.total * job.heads, 256 / LANES_TO_A_ROW));
        with_float(q.element, [&](auto one) {
            launch(terms_kernel<decltype(one)>, {grid, 256, stream}, by_head(grad), by_head(out), statistics, job.heads,
                   int(job.sequences.total), terms);
        });
    }
    job.own[0] = by_head(q), job.own[1] = by_head(grad), job.other[0] = by_head(k), job.other[1] = by_head(v);
    job.results[0] = by_head(grad_q);
    job.by_position = sums_for(by_position, position_words), job.by_time = sums_for(by_time, time_words);
    call.run_as(stream, QUERIES);
    std::swap(job.own, job.other), std::swap(job.sequences, job.other_sequences);
    job.results[0] = by_head(grad_k), job.results[1] = by_head(grad_v);
    call.run_as(stream, KEYS);
    for (const auto& [sums, gradient] : {std::pair{job.by_position, by_position}, std::pair{job.by_time, by_time}})
        launch(totals_kernel, {checked_grid(ceil_div(sums.count, 256 / WARP)), 256, stream}, sums,
               gradient.as<float>());
}
HOTROW_EXPORT(attend_backward);

}  // namespace
}  // namespace hotrow::attention
