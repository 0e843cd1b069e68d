// Softmax along rows. Forward: exp(x - max) / sum. Backward: (grad - sum(grad * out)) * out.
#include "rows.cuh"

namespace hotrow {
namespace {

struct Normalizer {
    float largest, sum;  // of exp(x - largest); backward, `largest` is 0 and the sum is that of grad * out
};

template <typename Merging>
__device__ __forceinline__ Normalizer merged(const RowPlan& plan, const Normalizer* slices) {
    const unsigned count = plan.grid_x;
    float largest[1] = {-INFINITY}, sum[1] = {};
#pragma unroll 1
    for (unsigned i = Merging::member(); i < count; i += Merging::size())
        largest[0] = fmaxf(largest[0], slices[i].largest);
    Merging::combine(largest, Max{});
#pragma unroll 1
    for (unsigned i = Merging::member(); i < count; i += Merging::size())
        sum[0] = fmaf(slices[i].sum, exponential(slices[i].largest - softmax_shift(largest[0])), sum[0]);
    Merging::combine(sum, Sum{});
    return {largest[0], sum[0]};
}

template <typename P, typename T = typename P::Scalar>
__global__ void __launch_bounds__(FORWARD_THREADS, 1)
    softmax_kernel(RowPlan plan, Pass pass, const T* __restrict__ x, T* __restrict__ out, Normalizer* statistics) {
    RowPortion<P, FORWARD_HELD<P>> portion(plan);
    const int64_t at = portion.move_to(plan, portion.row_block);
    typename decltype(portion)::Raw raw;
    float values[FORWARD_HELD<P>];
    portion.prefetch(plan, x, portion.row_block, LOOK_AHEAD_BYTES);
    portion.fetch(x + at, raw);
    portion.unpack(raw, values);
    Normalizer normalizer{-INFINITY, 0};
    if (pass == Pass::finish) {
        normalizer = statistics[portion.first_statistic()];
    } else {
        portion.for_elements([&](int i) { normalizer.largest = fmaxf(normalizer.largest, values[i]); });
        normalizer.largest = reduce_along_x(normalizer.largest, Max{});
    }
    const float shift = softmax_shift(normalizer.largest);
    float sum = 0;
    portion.for_elements([&](int i) { sum += values[i] = exponential(values[i] - shift); });
    if (pass != Pass::finish) normalizer.sum = reduce_along_x(sum, Sum{});
    if (pass == Pass::gather) return portion.report(statistics, normalizer);
    float fading = 1;  // from the slice's largest value to the row's
    if (portion.in_cluster(pass)) {
        const Normalizer row = merged<MergingLanes>(plan, portion.exchange(normalizer));
        fading = exponential(normalizer.largest - softmax_shift(row.largest)), normalizer = row;
    }
    const float scale = fading / normalizer.sum;
    portion.for_groups([&](int i) { portion.put(out + at, i, [&](int j) { return values[i + j] * scale; }); });
}

template <typename P, typename T = typename P::Scalar>
__global__ void __launch_bounds__(BACKWARD_THREADS, 2)
    softmax_backward_kernel(RowPlan plan, Pass pass, const T* __restrict__ grad, const T* __restrict__ output,
                            T* __restrict__ grad_x, Normalizer* statistics) {
    RowPortion<P, BACKWARD_HELD> portion(plan);
    const int64_t at = portion.move_to(plan, portion.row_block);
    typename decltype(portion)::Raw raw_g, raw_y;
    float g[BACKWARD_HELD], y[BACKWARD_HELD], dot = 0;
    portion.fetch(grad + at, raw_g), portion.fetch(output + at, raw_y);
    portion.unpack(raw_g, g), portion.unpack(raw_y, y);
    UNROLLED(i, BACKWARD_HELD) dot = fmaf(g[i], y[i], dot);
    dot = pass == Pass::finish ? statistics[portion.first_statistic()].sum : reduce_along_x(dot, Sum{});
    if (pass == Pass::gather) return portion.report(statistics, Normalizer{0, dot});
    if (portion.in_cluster(pass)) dot = merged<MergingLanes>(plan, portion.exchange(Normalizer{0, dot})).sum;
    portion.for_groups([&](int i) { portion.put(grad_x + at, i, [&](int j) { return (g[i + j] - dot) * y[i + j]; }); });
}

__global__ void merge_normalizers_kernel(RowPlan plan, Normalizer* statistics) {
    for (int64_t row = blockIdx.x; row < plan.rows; row += gridDim.x) {
        const Normalizer normalizer = merged<MergingBlock>(plan, statistics + row * plan.grid_x);
        if (threadIdx.x == 0) statistics[row * plan.grid_x] = normalizer;
    }
}

// With `grad`, `x` is the forward pass's output and `out` the gradient.
void softmax(cudaStream_t stream, HostBytes planned, Array x, Array grad, Array out, Normalizer* statistics) {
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
    run_passes(plan, run, [&] { launch(merge_normalizers_kernel, merge_shape(plan, stream), plan, statistics); });
}
HOTROW_EXPORT(softmax);

}  // namespace
}  // namespace hotrow
