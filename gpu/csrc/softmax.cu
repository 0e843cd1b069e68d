// Softmax along rows. Forward: exp(x - max) / sum. Backward: (grad - sum(grad * out)) * out.
#include "rows.cuh"

namespace hotrow {
namespace {

struct Terms {
    float largest, sum;  // of exp(x - largest); backward, `largest` is 0 and the sum is that of grad * out
};

template <typename Team>
__device__ __forceinline__ Terms merged(const RowPlan& plan, const Terms* slices) {
    const unsigned count = plan.grid_x;
    float largest[1] = {-INFINITY}, sum[1] = {};
#pragma unroll 1
    for (unsigned i = Team::member(); i < count; i += Team::size()) largest[0] = fmaxf(largest[0], slices[i].largest);
    Team::combine(largest, Max{});
#pragma unroll 1
    for (unsigned i = Team::member(); i < count; i += Team::size())
        sum[0] = fmaf(slices[i].sum, exponential(slices[i].largest - softmax_shift(largest[0])), sum[0]);
    Team::combine(sum, Sum{});
    return {largest[0], sum[0]};
}

template <typename P, typename T = typename P::Scalar>
__global__ void __launch_bounds__(FORWARD_THREADS, 1)
    softmax_kernel(RowPlan plan, Pass pass, const T* __restrict__ x, T* __restrict__ out, Terms* statistics) {
    RowPortion<P, FORWARD_HELD<P>> portion(plan);
    const int64_t at = portion.move_to(plan, portion.row_block);
    typename decltype(portion)::Raw raw;
    float values[FORWARD_HELD<P>];
    portion.prefetch(plan, x, portion.row_block, LOOK_AHEAD_BYTES);
    portion.fetch(x + at, raw);
    portion.unpack(raw, values);
    Terms terms{-INFINITY, 0};
    if (pass == Pass::finish) {
        terms = statistics[portion.first_statistic()];
    } else {
        portion.for_elements([&](int i) { terms.largest = fmaxf(terms.largest, values[i]); });
        terms.largest = reduce_along_x(terms.largest, Max{});
    }
    const float shift = softmax_shift(terms.largest);
    float sum = 0;
    portion.for_elements([&](int i) { sum += values[i] = exponential(values[i] - shift); });
    if (pass != Pass::finish) terms.sum = reduce_along_x(sum, Sum{});
    if (pass == Pass::gather) return portion.report(statistics, terms);
    float fading = 1;  // from the slice's largest value to the row's
    if (portion.in_cluster(pass)) {
        const Terms row = merged<MergingLanes>(plan, portion.exchange(terms));
        fading = exponential(terms.largest - softmax_shift(row.largest)), terms = row;
    }
    const float scale = fading / terms.sum;
    portion.for_groups([&](int i) { portion.put(out + at, i, [&](int j) { return values[i + j] * scale; }); });
}

template <typename P, typename T = typename P::Scalar>
__global__ void __launch_bounds__(BACKWARD_THREADS, 2)
    softmax_backward_kernel(RowPlan plan, Pass pass, const T* __restrict__ grad, const T* __restrict__ output,
                            T* __restrict__ grad_x, Terms* statistics) {
    RowPortion<P, BACKWARD_HELD> portion(plan);
    const int64_t at = portion.move_to(plan, portion.row_block);
    typename decltype(portion)::Raw raw_g, raw_y;
    float g[BACKWARD_HELD], y[BACKWARD_HELD], dot = 0;
    portion.fetch(grad + at, raw_g), portion.fetch(output + at, raw_y);
    portion.unpack(raw_g, g), portion.unpack(raw_y, y);
#pragma unroll
    for (int i = 0; i < BACKWARD_HELD; ++i) dot = fmaf(g[i], y[i], dot);
    dot = pass == Pass::finish ? statistics[portion.first_statistic()].sum : reduce_along_x(dot, Sum{});
    if (pass == Pass::gather) return portion.report(statistics, Terms{0, dot});
    if (portion.in_cluster(pass)) dot = merged<MergingLanes>(plan, portion.exchange(Terms{0, dot})).sum;
    portion.for_groups([&](int i) { portion.put(grad_x + at, i, [&](int j) { return (g[i + j] - dot) * y[i + j]; }); });
}

__global__ void merge_terms_kernel(RowPlan plan, Terms* statistics) {
    for (int64_t row = blockIdx.x; row < plan.rows; row += gridDim.x) {
        const Terms terms = merged<MergingBlock>(plan, statistics + row * plan.grid_x);
        if (threadIdx.x == 0) statistics[row * plan.grid_x] = terms;
    }
}

// With `grad`, `x` is the forward pass's output and `out` the gradient.
void softmax(cudaStream_t stream, HostBytes planned, Array x, Array grad, Array out, Terms* statistics) {
    const RowPlan plan = read_plan(planned, x, grad);
    const Launch shape = plan.shape(stream);
    const auto run = [&](Pass pass) {
        with_planned_pack(plan, x.element, [&](auto pack) {
            using P = decltype(pack);
            using T = typename P::Scalar;
            if (!grad.data) launch(softmax_kernel<P>, shape, plan, pass, x.as<T>(), out.as<T>(), statistics);
            else
                launch(softmax_backward_kernel<P>, shape, plan, pass, grad.as<T>(), x.as<T>(), out.as<T>(), statistics);
        });
    };
    run_passes(plan, run, [&] { launch(merge_terms_kernel, merge_shape(plan, stream), plan, statistics); });
}
HOTROW_EXPORT(softmax);

}  // namespace
}  // namespace hotrow
