// The jagged batched products, on the tensor cores or, where a sequence's matrix is tiny, a thread to an element.
//
// In `jagged_dense` a tile is rows of one sequence. Sequence s has the tiles from start(s) / rows + s on, which always
// leaves it enough, so a block finds its own by a search and the host needs no lengths.
// In `jagged_jagged` a tile is part of one result, and its depth is the sequence, or one of `parts` pieces of it.
#include "reduce.cuh"
#include "sequences.cuh"
#include "tiles.cuh"

namespace hotrow {
namespace {

enum Form { DENSE, DENSE_TRANSPOSED, JAGGED };

constexpr int THIN_THREADS = 256, THIN_ELEMENTS = WARP;

struct Product {
    Sequences sequences;
    Matrix left, right, out;
    int m, n, depth;  // `m` is for JAGGED, and `depth` for the others
    unsigned tiles_down, tiles_across, parts;
    float* partials;  // [parts, sequences, m, n], if there are several parts
};

// The rows of one of a sequence's equal parts.
__device__ inline void find_part(const Product& job, int64_t sequence, unsigned part, int64_t& begin, int64_t& end) {
    begin = job.sequences.start(sequence), end = greater(job.sequences.start(sequence + 1), begin);
    if (job.parts == 1) return;
    const int64_t rows = ceil_div(end - begin, job.parts);
    begin = lesser(begin + part * rows, end), end = lesser(begin + rows, end);
}

// Two warps across, each with 32 rows.
template <typename T, int SIZE, Form FORM>
struct Shape {
    static constexpr int THREADS = 2 * SIZE, DEEP = 2 * DEPTH<T>, STAGES = SIZE > 64 ? 4 : 3;
    using Left = std::conditional_t<FORM == JAGGED, Tile<T, DEEP, SIZE>, Tile<T, SIZE, DEEP>>;
    using Right = std::conditional_t<FORM == DENSE_TRANSPOSED, Tile<T, SIZE, DEEP>, Tile<T, DEEP, SIZE>>;
    using Out = Tile<T, SIZE, SIZE>;
    static constexpr int STAGE_BYTES = Left::BYTES + Right::BYTES;
    static constexpr int SHARED_BYTES = greater(STAGES * STAGE_BYTES, Out::BYTES);
    static_assert(SHARED_BYTES <= MOST_SHARED_BYTES);
};

template <typename T, int SIZE, Form FORM>
__global__ void __launch_bounds__(2 * SIZE, SIZE > 64 ? 2 : 320 / SIZE)
    product_kernel(const __grid_constant__ Product job) {
    using S = Shape<T, SIZE, FORM>;
    constexpr int SQUARES = SIZE / 2 / SQUARE;
    const int col = blockIdx.x % job.tiles_across * SIZE;
    const unsigned item = blockIdx.x / job.tiles_across;
    int64_t sequence, top, bottom, begin = 0, end = job.depth;
    unsigned part = 0;
    if constexpr (FORM == JAGGED) {
        const unsigned piece = item / job.tiles_down;
        sequence = piece / job.parts, part = piece % job.parts;
        top = item % job.tiles_down * SIZE, bottom = job.m;
        find_part(job, sequence, part, begin, end);
    } else {
        const auto first_tile = [&](int64_t each) {
            return int64_t(uint64_t(job.sequences.start(each)) / SIZE) + each;
        };
        sequence = Sequences::last_where(job.sequences.count(), [&](int64_t each) { return first_tile(each) <= item; });
        top = job.sequences.start(sequence) + greater(item - first_tile(sequence), 0) * SIZE;
        bottom = job.sequences.start(sequence + 1);
        if (top >= bottom) return;
    }

    const auto left = [](int stage) { return typename S::Left(shared_memory() + stage * S::STAGE_BYTES); };
    const auto right = [](int stage) {
        return typename S::Right(shared_memory() + stage * S::STAGE_BYTES + S::Left::BYTES);
    };
    const auto fetch = [&](int stage, int64_t at) {
        if (at < end) {
            left(stage).template fill<S::THREADS>(FORM == JAGGED ? Corner<T>(job.left, 0, at, end, int(top))
                                                                 : Corner<T>(job.left, 0, top, bottom, int(at)));
            right(stage).template fill<S::THREADS>(FORM == DENSE_TRANSPOSED
                                                       ? Corner<T>(job.right, sequence, col, job.n, int(at))
                                                       : Corner<T>(job.right, sequence, at, end, col));
        }
        end_copy_group();
    };

    const int warp = threadIdx.x / WARP, warp_row = warp / 2 * 2 * SQUARE, warp_col = warp % 2 * (SIZE / 2);
    const bool needed = top + warp_row < bottom && col + warp_col < job.n;
    Square sums[2][SQUARES] = {};
#pragma unroll 1
    for (int stage = 0; stage < S::STAGES - 1; ++stage) fetch(stage, begin + stage * S::DEEP);
    int stage = 0;
    for (int64_t at = begin; at < end; at += S::DEEP, stage = (stage + 1) % S::STAGES) {
        wait_for_copies<S::STAGES - 2>();
        __syncthreads();
        fetch((stage + S::STAGES - 1) % S::STAGES, at + (S::STAGES - 1) * S::DEEP);
        if (!needed) continue;
        UNROLLED(step, 2) {
            const int depth = step * DEPTH<T>;
            Operand rows[2];
            UNROLLED(i, 2) {
                if constexpr (FORM == JAGGED)
                    rows[i] = left(stage).template down<LEFT, true>(warp_row + i * SQUARE, depth);
                else rows[i] = left(stage).template along<LEFT>(warp_row + i * SQUARE, depth);
            }
            UNROLLED(j, SQUARES) {
                Operand cols;
                if constexpr (FORM == DENSE_TRANSPOSED)
                    cols = right(stage).template along<RIGHT>(warp_col + j * SQUARE, depth);
                else cols = right(stage).template down<RIGHT, FORM == JAGGED>(warp_col + j * SQUARE, depth);
                UNROLLED(i, 2) multiply_add<T>(sums[i][j], rows[i], cols);
            }
        }
    }
    __syncthreads();
    if (!needed) return;

    if (FORM == JAGGED && job.partials) {
        float* out = job.partials + (part * job.sequences.count() + sequence) * job.m * job.n;
        UNROLLED(i, 2) UNROLLED(j, SQUARES) UNROLLED(k, 8) {
            const int64_t its_row = top + warp_row + i * SQUARE + square_row(k);
            const int its_col = col + warp_col + j * SQUARE + square_col(k);
            if (its_row < job.m && its_col < job.n) out[its_row * job.n + its_col] = sums[i][j][k];
        }
        return;
    }
    const Corner<T> out(job.out, sequence, top, bottom, col);
    UNROLLED(i, 2) typename S::Out(shared_memory()).send(sums[i], warp_row + i * SQUARE, warp_col, out);
}

template <typename T, Form FORM>
void launch_tiles(cudaStream_t stream, Product job, bool small, bool large) {
    const auto run = [&](auto size) {
        constexpr int SIZE = decltype(size)::value;
        using S = Shape<T, SIZE, FORM>;
        const int64_t count = job.sequences.count();
        job.tiles_down = ceil_div(job.m, SIZE), job.tiles_across = ceil_div(job.n, SIZE);
        const int64_t items = FORM == JAGGED ? count * job.parts * job.tiles_down : job.sequences.total / SIZE + count;
        launch(product_kernel<T, SIZE, FORM>,
               {checked_grid(items * job.tiles_across), S::THREADS, stream, S::SHARED_BYTES}, job);
    };
    if (small) return run(std::integral_constant<int, 32>{});
    // Floats are bound by their arithmetic at either size.
    if constexpr (sizeof(T) == 2)
        if (large) return run(std::integral_constant<int, 128>{});
    run(std::integral_constant<int, 64>{});
}

// `right` is read through any strides, which are in elements.
template <typename T>
__global__ void __launch_bounds__(THIN_THREADS)
    thin_dense_kernel(const __grid_constant__ Product job, int rounds, int depth_stride, int col_stride) {
    for_points<2>(job.sequences, job.n, rounds, [&](const Point (&points)[2]) {
        const T *left[2], *right[2];
        UNROLLED(i, 2) {
            const int64_t position = points[i].exists ? points[i].position : 0;
            const int64_t row = quotient(position, job.n);
            left[i] = job.left.at<T>(0, row, 0);
            right[i] = job.right.at<T>(points[i].sequence, 0, (position - row * job.n) * col_stride);
        }
        float sums[2] = {};
#pragma unroll 4
        for (int k = 0; k < job.depth; ++k)
            UNROLLED(i, 2) sums[i] = fmaf(widen(left[i][k]), widen(right[i][int64_t(k) * depth_stride]), sums[i]);
        UNROLLED(i, 2) if (points[i].exists) *job.out.at<T>(0, 0, points[i].position) = narrow<T>(sums[i]);
    });
}

// `values` has contiguous rows, and each matrix of `dense` contiguous rows or columns.
void jagged_dense(cudaStream_t stream, Strided values, Indices offsets, Strided dense, Array out) {
    const int size = size_of(out.element);
    const int64_t total = values.sizes[0], depth = dense.sizes[1], n = dense.sizes[2];
    if (!out.size || offsets.size < 2) return;
    const bool transposed = n > 1 && dense.strides[2] != 1;
    const Product job{{offsets, total},
                      {values.data, values.strides[0], 0, depth, size},
                      {dense.data, dense.strides[1 + transposed], dense.strides[0], transposed ? depth : n, size},
                      {out.data, n, 0, n, size},
                      0, int(n), int(depth), 0, 0, 1, nullptr};
    with_float(out.element, [&](auto one) {
        using T = decltype(one);
        if (depth * n <= THIN_ELEMENTS && (dense.strides[1] | dense.strides[2]) <= INT32_MAX) {
            const Spans spans(total * n, 2, THIN_THREADS);
            return launch(thin_dense_kernel<T>, {spans.grid, THIN_THREADS, stream}, job, spans.rounds,
                          int(dense.strides[1]), int(dense.strides[2]));
        }
        const bool large = n > 96 && depth > 64 && total > 96 * job.sequences.count();
        (transposed ? launch_tiles<T, DENSE_TRANSPOSED> : launch_tiles<T, DENSE>)(stream, job, n <= 32, large);
    });
}
HOTROW_EXPORT(jagged_dense);

// 2^lane_bits neighbouring lanes share an element's rows.
template <typename T>
__global__ void __launch_bounds__(THIN_THREADS) thin_jagged_kernel(const __grid_constant__ Product job, int lane_bits) {
    const int lanes = 1 << lane_bits, elements = job.m * job.n;
    const int64_t item = thread_in_grid() >> lane_bits, count = job.sequences.count();
    const int64_t piece = quotient(item, elements);
    const int element = int(item - piece * elements);
    const unsigned part = job.parts == 1 ? 0 : unsigned(piece / count);
    const bool exists = piece < count * job.parts;
    int64_t begin = 0, end = 0;
    if (exists) find_part(job, piece - part * count, part, begin, end);
    float sum = 0;
#pragma unroll 4
    for (int64_t row = begin + (threadIdx.x & (lanes - 1)); row < end; row += lanes)
        sum = fmaf(widen(*job.left.at<T>(0, row, element / job.n)), widen(*job.right.at<T>(0, row, element % job.n)),
                   sum);
    sum = over_lanes(sum, lanes, Sum{});
    if (!exists || threadIdx.x & (lanes - 1)) return;
    if (job.partials) job.partials[item] = sum;
    else *job.out.at<T>(0, 0, item) = narrow<T>(sum);
}

// The rows of x and y are contiguous. With `partials`, each sequence is cut into that many parts, and `out` is unused.
void jagged_jagged(cudaStream_t stream, Strided x, Strided y, Indices offsets, Array out, int parts, float* partials) {
    const int size = size_of(x.element);
    const int64_t total = x.sizes[0], m = x.sizes[1], n = y.sizes[1], count = offsets.size - 1;
    if (!(m && n) || count < 1) return;
    const Product job{{offsets, total},
                      {x.data, x.strides[0], 0, m, size},
                      {y.data, y.strides[0], 0, n, size},
                      {out.data, n, m * n, n, size},
                      int(m), int(n), 0, 0, 0, unsigned(parts), partials};
    const int64_t rows = total / (count * parts);
    with_float(x.element, [&](auto one) {
        using T = decltype(one);
        if (m * n > THIN_ELEMENTS) return launch_tiles<T, JAGGED>(stream, job, lesser(m, n) <= 32, lesser(m, n) > 96);
        int lane_bits = 0;
        while (m * n << (lane_bits + 1) <= WARP && 4 << lane_bits < rows) ++lane_bits;
        const unsigned grid = checked_grid(ceil_div(count * parts * m * n << lane_bits, THIN_THREADS));
        launch(thin_jagged_kernel<T>, {grid, THIN_THREADS, stream}, job, lane_bits);
    });
}
HOTROW_EXPORT(jagged_jagged);

}  // namespace
}  // namespace hotrow
