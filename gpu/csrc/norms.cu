// LayerNorm, and RMSNorm as the same kernels without centering.
//
// With c = x - mean, r = 1 / sqrt(mean(c * c) + eps) and h = grad * weight:
//   out    = c * r * weight + bias
//   grad_x = r * (h - mean(h) - c * r * r * mean(h * c))
// The row's first element is taken off before anything is summed, so a large mean costs no accuracy.
#include "column_sums.cuh"
#include "rows.cuh"

namespace hotrow {
namespace {

struct Norm {
    RowPlan plan;
    const void *weight, *bias;  // null, or float, or of the rows' type
    bool float_parameters, centered;
    float eps, inverse_cols;

    // Squares that overflow would otherwise pass for a row of zeros.
    __device__ float inverse_spread(float squares) const {
        return squares < INFINITY ? rsqrtf(fmaf(squares, inverse_cols, eps)) : NAN;
    }
};

struct alignas(16) Moments {
    float mean, squares, grad_sum, grad_dot;  // the mean less the row's first element; the sums of c * c, h and h * c
};

template <typename S>
__device__ __forceinline__ Pack<float, S::GROUP> parameter(const S& portion, const Norm& norm, const void* data, int i,
                                                           float absent) {
    Pack<float, S::GROUP> values;
    if (!data) UNROLLED(j, S::GROUP) values.at[j] = absent;
    else if (sizeof(typename S::T) == 4 || norm.float_parameters)
        values = portion.group_of(static_cast<const float*>(data), i);
    else values = portion.group_of(static_cast<const typename S::T*>(data), i);
    return values;
}

// Takes the mean off `values`: that of the block's slice, or, to finish, the one that `moments` has for the row.
template <typename S, int HELD>
__device__ __forceinline__ void center(const S& portion, Pass pass, float origin, float (&values)[HELD],
                                       Moments& moments) {
    float sum = 0;
    portion.for_elements([&](int i) { sum += values[i] -= origin; });
    if (pass != Pass::finish) moments.mean = reduce_along_x(sum, Sum{}) * (1.0f / portion.slice_cols);
    portion.for_elements([&](int i) { values[i] -= moments.mean; });
}

// Each slice's sums are about its own mean, and move to the row's as in Chan's formula.
template <typename Merging>
__device__ __forceinline__ Moments merged(const RowPlan& plan, const Moments* slices) {
    const unsigned count = plan.grid_x;
    const float full = int(plan.slice_cols()), last = int(plan.cols - (count - 1) * plan.slice_cols());
    float mean[1] = {}, sums[3] = {};
#pragma unroll 1
    for (unsigned i = Merging::member(); i < count; i += Merging::size())
        mean[0] = fmaf(slices[i].mean, i + 1 < count ? full : last, mean[0]);
    Merging::combine(mean, Sum{});
    mean[0] /= plan.cols;
#pragma unroll 1
    for (unsigned i = Merging::member(); i < count; i += Merging::size()) {
        const Moments slice = slices[i];
        const float away = slice.mean - mean[0];
        sums[0] += fmaf(away * away, i + 1 < count ? full : last, slice.squares);
        sums[1] += slice.grad_sum;
        sums[2] += fmaf(away, slice.grad_sum, slice.grad_dot);
    }
    Merging::combine(sums, Sum{});
    return {mean[0], sums[0], sums[1], sums[2]};
}

// Moves `moments` and the centered `values` from the slice to the whole row, which the cluster holds.
template <typename S, int HELD>
__device__ __forceinline__ void join_slices(const S& portion, const RowPlan& plan, unsigned round,
                                            float (&values)[HELD], Moments& moments) {
    const float own_mean = moments.mean;
    moments = merged<MergingLanes>(plan, portion.exchange(moments, round));
    UNROLLED(i, HELD) values[i] -= moments.mean - own_mean;
}

template <typename P, typename T = typename P::Scalar>
__global__ void __launch_bounds__(FORWARD_THREADS, 1)
    norm_kernel(Norm norm, Pass pass, const T* __restrict__ x, T* __restrict__ out, Moments* statistics) {
    RowPortion<P, FORWARD_HELD<P>> portion(norm.plan);
    const int64_t at = portion.move_to(norm.plan, portion.row_block);
    typename decltype(portion)::Raw raw;
    float c[FORWARD_HELD<P>];
    portion.prefetch(norm.plan, x, portion.row_block, LOOK_AHEAD_BYTES);
    portion.fetch(x + at, raw);
    const T origin = x[at - portion.first_col];
    portion.unpack(raw, c);
    Moments moments = pass == Pass::finish ? statistics[portion.first_statistic()] : Moments{};
    if (norm.centered) center(portion, pass, widen(origin), c, moments);
    if (pass != Pass::finish) {
        portion.for_elements([&](int i) { moments.squares = fmaf(c[i], c[i], moments.squares); });
        moments.squares = reduce_along_x(moments.squares, Sum{});
    }
    if (pass == Pass::gather) return portion.report(statistics, Moments{moments.mean, moments.squares, 0, 0});
    if (portion.in_cluster(pass)) join_slices(portion, norm.plan, 0, c, moments);
    const float r = norm.inverse_spread(moments.squares);
    portion.for_groups([&](int i) {
        const auto weight = parameter(portion, norm, norm.weight, i, 1);
        const auto bias = parameter(portion, norm, norm.bias, i, 0);
        portion.put(out + at, i, [&](int j) { return fmaf(c[i + j] * r, weight.at[j], bias.at[j]); });
    });
}

// Adds up a block's rows of per-thread column sums, into `out[col]`.
template <typename S>
__device__ __forceinline__ void store_column_sums(const S& portion, const RowPlan& plan,
                                                  const float (&sums)[BACKWARD_HELD], float* out) {
    __shared__ float of_threads[BACKWARD_HELD][BACKWARD_THREADS];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    UNROLLED(i, BACKWARD_HELD) of_threads[i][thread] = sums[i];
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.y; i < plan.batch * S::N; i += blockDim.y) {
        const int col = (i / S::N * portion.apart() + portion.first_pack(plan)) * S::N + i % S::N;
        float sum = 0;
#pragma unroll 4
        for (unsigned y = 0; y < blockDim.y; ++y) sum += of_threads[i][y * blockDim.x + threadIdx.x];
        if (col < portion.slice_cols) out[col] = sum;
    }
    __syncthreads();
}

// A thread keeps to its columns over all its rows, and so sums the parameters' gradients on the way, without atomics.
// `column_sums` is null, or [2 if centered or else 1, blocks of rows, cols].
template <typename P, typename T = typename P::Scalar>
__global__ void __launch_bounds__(BACKWARD_THREADS, 1)
    norm_backward_kernel(Norm norm, Pass pass, const T* __restrict__ grad, const T* __restrict__ x,
                         T* __restrict__ grad_x, Moments* statistics, float* column_sums) {
    constexpr int HELD = BACKWARD_HELD;
    RowPortion<P, HELD> portion(norm.plan);
    float weight[HELD], for_weight[HELD] = {}, for_bias[HELD] = {};
    UNROLLED(group, HELD / portion.GROUP) {
        const auto values = parameter(portion, norm, norm.weight, group * portion.GROUP, 1);
        UNROLLED(j, portion.GROUP) weight[group * portion.GROUP + j] = values.at[j];
    }
    unsigned round = 0;
    for (int64_t block = portion.row_block; block * blockDim.y < norm.plan.rows; block += norm.plan.grid_y) {
        const int64_t at = portion.move_to(norm.plan, block);
        typename decltype(portion)::Raw raw_g, raw_x;
        float g[HELD], c[HELD];
        // Floats keep enough bytes in flight by themselves, unless they wait for a cluster.
        if ((sizeof(T) == 2 || portion.in_cluster(pass)) && column_sums)
            for (const T* array : {x, grad}) portion.prefetch(norm.plan, array, block + norm.plan.grid_y, 0);
        portion.fetch(x + at, raw_x), portion.fetch(grad + at, raw_g);
        const T origin = x[at - portion.first_col];
        portion.unpack(raw_x, c), portion.unpack(raw_g, g);
        Moments moments = pass == Pass::finish ? statistics[portion.first_statistic()] : Moments{};
        if (norm.centered) center(portion, pass, widen(origin), c, moments);
        if (pass != Pass::finish) {
            float sums[3] = {};
            portion.for_elements([&](int i) {
                const float h = g[i] * weight[i];
                sums[0] = fmaf(c[i], c[i], sums[0]), sums[1] += h, sums[2] = fmaf(h, c[i], sums[2]);
            });
            reduce<BACKWARD_THREADS>(sums, Sum{});
            moments = {moments.mean, sums[0], sums[1], sums[2]};
        }
        if (pass == Pass::gather) {
            portion.report(statistics, moments);
            continue;
        }
        if (portion.in_cluster(pass)) join_slices(portion, norm.plan, round++, c, moments);
        const float r = norm.inverse_spread(moments.squares);
        const float mean_h = norm.centered ? moments.grad_sum * norm.inverse_cols : 0;
        const float along_row = moments.grad_dot * norm.inverse_cols * r;
        portion.for_groups([&](int first) {
            portion.put(grad_x + at, first, [&](int j) {
                const int i = first + j;
                const float normalized = c[i] * r;
                for_weight[i] = fmaf(g[i], normalized, for_weight[i]), for_bias[i] += g[i];
                return r * fmaf(-normalized, along_row, g[i] * weight[i] - mean_h);
            });
        });
    }
    if (!column_sums || pass == Pass::gather) return;
    const RowPlan& plan = norm.plan;
    float* out = column_sums + portion.row_block * plan.cols + portion.slice * plan.slice_cols();
    store_column_sums(portion, plan, for_weight, out);
    if (norm.centered) store_column_sums(portion, plan, for_bias, out + plan.grid_y * plan.cols);
}

__global__ void merge_moments_kernel(RowPlan plan, Moments* statistics) {
    for (int64_t row = blockIdx.x; row < plan.rows; row += gridDim.x) {
        const Moments moments = merged<MergingBlock>(plan, statistics + row * plan.grid_x);
        if (threadIdx.x == 0) statistics[row * plan.grid_x] = moments;
    }
}

// With `grad`, `out` is the gradient of x. `weight` and `bias` have one dtype: float32, or that of x.
void normalize(cudaStream_t stream, HostBytes planned, Array x, Array grad, Array out, Moments* statistics,
               Array weight, Array bias, bool centered, float eps, float* column_sums, float* for_weight,
               float* for_bias) {
    RowPlan plan = read_plan(planned, x, grad);
    // Its blocks stay until the last row, so a cluster that had to wait for a place would double the time.
    if (plan.cluster > 1 && column_sums && plan.rows)
        with_planned_pack(plan, x.element, [&](auto pack) {
            const int resident = resident_clusters(norm_backward_kernel<decltype(pack)>, plan.shape(stream));
            plan.grid_y = lesser(plan.grid_y, greater(resident, 1));
        });
    const bool float_parameters = (weight.data ? weight : bias).element == Element::float32;
    const Norm norm{plan, weight.data, bias.data, float_parameters, centered, eps, float(1.0 / plan.cols)};
    const Launch shape = plan.shape(stream);
    const auto run = [&](Pass pass) {
        with_planned_pack(plan, x.element, [&](auto pack) {
            using P = decltype(pack);
            using T = typename P::Scalar;
            if (!grad.data) return launch(norm_kernel<P>, shape, norm, pass, x.as<T>(), out.as<T>(), statistics);
            launch(norm_backward_kernel<P>, shape, norm, pass, grad.as<T>(), x.as<T>(), out.as<T>(), statistics,
                   column_sums);
        });
    };
    run_passes(plan, run, [&] { launch(merge_moments_kernel, merge_shape(plan, stream), plan, statistics); });
    if (for_weight) add_column_sums(stream, column_sums, plan.grid_y, plan.cols, for_weight, for_bias);
}
HOTROW_EXPORT(normalize);

}  // namespace
}  // namespace hotrow
