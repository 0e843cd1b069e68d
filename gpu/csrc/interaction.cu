// The dot products of each sample's features, and their gradient. The square of all pairs never reaches memory.
#include "tiles.cuh"

namespace hotrow {
namespace {

constexpr int THREADS = 64, FEATURES = THREADS / WARP * SQUARE;  // in a tile
template <typename T>
constexpr int COLS = 4 * DEPTH<T>;
template <typename T>
using Rows = Tile<T, FEATURES, COLS<T>>;

__host__ __device__ inline int64_t pairs_before(int64_t feature) { return feature * (feature - 1) / 2; }

// A block takes a tile of one sample's pairs, on or below the diagonal.
template <typename T>
__global__ void __launch_bounds__(THREADS) interaction_kernel(Matrix x, int features, unsigned tiles, T* out) {
    const int64_t sample = blockIdx.x / tiles;
    int down = 0, across = blockIdx.x % tiles;
    while (across > down) across -= ++down;
    const int top = down * FEATURES, left = across * FEATURES, warp_row = threadIdx.x / WARP * SQUARE;
    const Rows<T> rows(shared_memory()), cols(shared_memory() + (top == left ? 0 : Rows<T>::BYTES));
    Square sums[2] = {};
    for (int at = 0; at < x.cols; at += COLS<T>) {
        __syncthreads();
        rows.template fill<THREADS>({x, sample, top, features, at});
        if (top != left) cols.template fill<THREADS>({x, sample, left, features, at});
        end_copy_group(), wait_for_copies();
        __syncthreads();
        for (int depth = 0; depth < min(x.cols - at, COLS<T>) && top + warp_row < features; depth += DEPTH<T>) {
            const Operand own = rows.template along<LEFT>(warp_row, depth);
            UNROLLED(n, 2) {
                if (left + n * SQUARE <= top + warp_row)
                    multiply_add<T>(sums[n], own, cols.template along<RIGHT>(n * SQUARE, depth));
            }
        }
    }
    out += sample * pairs_before(features);
    UNROLLED(n, 2) UNROLLED(i, 8) {
        const int row = top + warp_row + square_row(i), col = left + n * SQUARE + square_col(i);
        if (col < row && row < features) out[pairs_before(row) + col] = narrow<T>(sums[n][i]);
    }
}

// The gradient is the symmetric square of the pairs' gradients, times x. A block takes a tile of it.
template <typename T>
__global__ void __launch_bounds__(THREADS)
    interaction_backward_kernel(const T* grad, Matrix x, int features, unsigned tiles_down, unsigned tiles_across,
                                Matrix out) {
    const Rows<T> rows(shared_memory());
    const unsigned item = blockIdx.x / tiles_across, sample = item / tiles_down;
    const int top = item % tiles_down * FEATURES, left = blockIdx.x % tiles_across * COLS<T>;
    const int warp_row = threadIdx.x / WARP * SQUARE;
    grad += sample * pairs_before(features);
    Square sums[COLS<T> / SQUARE] = {};
    for (int at = 0; at < features; at += FEATURES) {
        rows.template fill<THREADS>({x, sample, at, features, left});
        end_copy_group();
        Square weights[FEATURES / SQUARE];
        UNROLLED(n, FEATURES / SQUARE) UNROLLED(i, 8) {
            const int row = top + warp_row + square_row(i), col = at + n * SQUARE + square_col(i);
            const int later = max(row, col);
            weights[n][i] = row != col && later < features ? widen(grad[pairs_before(later) + min(row, col)]) : 0;
        }
        wait_for_copies();
        __syncthreads();
        if (top + warp_row < features) add_weighted<Parts::left_first>(sums, weights, rows);
        __syncthreads();
    }
    rows.send(sums, warp_row, 0, {out, sample, top, features, left});
}

// [samples, features, dim], with a contiguous last axis.
Matrix by_sample(const Strided& array) {
    return {array.data, array.strides[1], array.strides[0], array.sizes[2], size_of(array.element)};
}

void dot_interaction(cudaStream_t stream, Strided x, Array out) {
    if (!out.size) return;
    const int64_t tiles = pairs_before(ceil_div(x.sizes[1], FEATURES) + 1);
    with_float(x.element, [&](auto one) {
        using T = decltype(one);
        launch(interaction_kernel<T>, {checked_grid(x.sizes[0] * tiles), THREADS, stream, 2 * Rows<T>::BYTES},
               by_sample(x), int(x.sizes[1]), unsigned(tiles), out.as<T>());
    });
}
HOTROW_EXPORT(dot_interaction);

void dot_interaction_backward(cudaStream_t stream, Array grad, Strided x, Strided out) {
    with_float(x.element, [&](auto one) {
        using T = decltype(one);
        const int64_t down = ceil_div(x.sizes[1], FEATURES), across = ceil_div(x.sizes[2], COLS<T>);
        launch(interaction_backward_kernel<T>,
               {checked_grid(x.sizes[0] * down * across), THREADS, stream, Rows<T>::BYTES}, grad.as<T>(), by_sample(x),
               int(x.sizes[1]), unsigned(down), unsigned(across), by_sample(out));
    });
}
HOTROW_EXPORT(dot_interaction_backward);

}  // namespace
}  // namespace hotrow
