// What follows a layer's product, and what precedes those of its gradient, each in one pass.
#include "column_sums.cuh"
#include "reduce.cuh"

namespace hotrow {
namespace {

constexpr int THREADS = 256, IN_FLIGHT = 4;

enum Activation { IDENTITY, RELU, GELU, SILU, SIGMOID };

__device__ inline float normal_cdf(float x) { return fmaf(0.5f, erff(x * 0.707106781f), 0.5f); }

__device__ inline float activate(Activation activation, float x) {
    if (activation == RELU) return x < 0 ? 0 : x;
    if (activation == GELU) return x * normal_cdf(x);
    if (activation == SILU) return x * sigmoid(x);
    return activation == SIGMOID ? sigmoid(x) : x;
}

// `saved` is the input of GELU and SiLU, and the output of the others.
__device__ inline float chain(Activation activation, float grad, float saved) {
    if (activation == RELU) return saved <= 0 ? 0 : grad;  // as in torch, NaN lets it pass
    if (activation == GELU)
        return grad * fmaf(saved, 0.39894228f * exponential(-0.5f * saved * saved), normal_cdf(saved));
    if (activation == SILU) return grad * silu_slope(saved, sigmoid(saved));
    return grad * (saved * (1 - saved));
}

template <typename P, typename Floats = Pack<float, P::WIDTH>>
__global__ void __launch_bounds__(THREADS)
    finish_kernel(const Floats* sums, const Floats* bias, Activation activation, int64_t packs, int row_packs, P* out,
                  P* before) {
    using T = typename P::Scalar;
    const int64_t at = thread_in_grid();
    if (at >= packs) return;
    Floats values = load(sums + at);
    if (bias) {
        const Floats added = load(bias + (at - quotient(at, row_packs) * row_packs));
        UNROLLED(j, P::WIDTH) values.at[j] += added.at[j];
    }
    P pack;
    UNROLLED(j, P::WIDTH) pack.at[j] = narrow<T>(values.at[j]);
    if (before) store(before + at, pack);
    UNROLLED(j, P::WIDTH) pack.at[j] = narrow<T>(activate(activation, values.at[j]));
    store(out + at, pack);
}

// `before`, if given, gets the activation's input. `out` may be `sums`.
void finish_linear(cudaStream_t stream, Array sums, int64_t cols, const float* bias, Activation activation, Array out,
                   void* before) {
    require(cols <= INT32_MAX, "a row is too long");
    const uint64_t alignment = cols * size_of(out.element) | address_bits(sums.data, bias, out.data, before);
    with_pack(out.element, alignment % 16 == 0, [&](auto pack) {
        using P = decltype(pack);
        using Floats = Pack<float, P::WIDTH>;
        launch(finish_kernel<P>, {checked_grid(ceil_div(out.size / P::WIDTH, THREADS)), THREADS, stream},
               sums.as<Floats>(), reinterpret_cast<const Floats*>(bias), activation, out.size / P::WIDTH,
               int(cols / P::WIDTH), out.as<P>(), static_cast<P*>(before));
    });
}
HOTROW_EXPORT(finish_linear);

// A thread keeps to its columns, `lanes` packs of which lie side by side in a block. The grid's y axis is over rows.
template <typename P>
__global__ void __launch_bounds__(THREADS)
    activation_backward_kernel(const P* __restrict__ grad, const P* __restrict__ saved, Activation activation,
                               int64_t rows, int64_t row_packs, int lanes, P* __restrict__ out, float* column_sums) {
    const int down = THREADS / lanes;
    const int64_t col = int64_t(blockIdx.x) * lanes + threadIdx.x % lanes, end = col < row_packs ? rows * row_packs : 0;
    const int64_t step = int64_t(gridDim.y) * down * row_packs;
    float sums[P::WIDTH] = {};
#pragma unroll 1
    for (int64_t at = (blockIdx.y * down + threadIdx.x / lanes) * row_packs + col; at < end; at += IN_FLIGHT * step) {
        P grads[IN_FLIGHT], saveds[IN_FLIGHT];
        UNROLLED(i, IN_FLIGHT) {
            grads[i] = load_if(at + i * step < end, grad + at + i * step);
            saveds[i] = load_if(saved && at + i * step < end, saved + at + i * step);
        }
        UNROLLED(i, IN_FLIGHT) {
            P pack;
            UNROLLED(j, P::WIDTH) {
                const float given = widen(grads[i].at[j]);
                const float value = saved ? chain(activation, given, widen(saveds[i].at[j])) : given;
                sums[j] += value, pack.at[j] = narrow<typename P::Scalar>(value);
            }
            if (saved && at + i * step < end) store(out + at + i * step, pack);
        }
    }
    reduce<THREADS, WARP>(sums, Sum{}, lanes);
    if (int(threadIdx.x) < lanes && col < row_packs)
        UNROLLED(j, P::WIDTH) column_sums[(blockIdx.y * row_packs + col) * P::WIDTH + j] = sums[j];
}

// Without `saved` it only sums the rows of `grad`. The size of `scratch` limits the blocks over rows.
void activation_backward(cudaStream_t stream, Array grad, const void* saved, Activation activation, void* out,
                         Array sums, Array scratch) {
    const int64_t cols = sums.size, rows = grad.size / greater(cols, 1);
    if (!cols) return;
    const uint64_t alignment = cols * size_of(grad.element) | address_bits(grad.data, saved, out);
    with_pack(grad.element, alignment % 16 == 0, [&](auto pack) {
        using P = decltype(pack);
        const int64_t row_packs = cols / P::WIDTH;
        int lanes = 1;
        while (lanes < lesser(row_packs, WARP)) lanes *= 2;
        const unsigned across = checked_grid(ceil_div(row_packs, lanes));
        const int64_t useful =
            lesser(ceil_div(rows, THREADS / lanes * IN_FLIGHT), grid_for(INT32_MAX, 1, THREADS, 1) / 2 / across);
        const int64_t blocks = greater(lesser(useful, scratch.size / cols), 1);
        launch(activation_backward_kernel<P>, {dim3(across, blocks), THREADS, stream}, grad.as<P>(),
               static_cast<const P*>(saved), activation, rows, row_packs, lanes, static_cast<P*>(out),
               (blocks > 1 ? scratch : sums).as<float>());
        if (blocks > 1) add_column_sums(stream, scratch.as<float>(), blocks, cols, sums.as<float>());
    });
}
HOTROW_EXPORT(activation_backward);

}  // namespace
}  // namespace hotrow
