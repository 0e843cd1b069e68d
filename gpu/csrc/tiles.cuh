// Tiles of matrices in shared memory, and their products on the tensor cores.
//
// A warp multiplies 16 x 16 squares. Of each it holds eight sums a lane, which `square_row` and `square_col` place.
// Tensor cores keep 11 bits of a float, so each is split into a high and a low part and three products are added. That
// leaves an error of about 2^-22, where one product would leave 2^-11.
#pragma once

#include "floats.cuh"

namespace hotrow {

constexpr int SQUARE = 16;
using Square = float[8];

__device__ __forceinline__ int lane_in_warp() { return threadIdx.x % WARP; }
__device__ __forceinline__ int square_row(int i) { return lane_in_warp() / 4 + (i & 2) * 4; }
__device__ __forceinline__ int square_col(int i) { return lane_in_warp() % 4 * 2 + (i & 1) + (i & 4) * 2; }

// One of a batch of matrices in global memory, whose rows are contiguous. Strides are in bytes.
struct Matrix {
    char* data;
    int64_t row_stride, batch_stride;
    int cols, unit;  // the most bytes, up to 16, that one access can move

    Matrix() = default;
    Matrix(const void* first, int64_t row_step, int64_t batch_step, int64_t count, int size)
        : data(static_cast<char*>(const_cast<void*>(first))), row_stride(row_step * size),
          batch_stride(batch_step * size), cols(int(count)) {
        require(count <= INT32_MAX - 1024, "a row is too long");
        const uint64_t bits = uintptr_t(first) | row_stride | batch_stride | count * size | 16;
        unit = int(bits & -bits);
    }

    template <typename T>
    __device__ T* at(int64_t batch, int64_t row, int64_t col) const {
        return reinterpret_cast<T*>(data + batch * batch_stride + row * row_stride) + col;
    }
};

// The part of a `Matrix` from one element on. Whatever lies past its rows and columns counts as zero.
template <typename T>
struct Corner {
    char* data;
    int64_t row_stride;
    int rows, cols, unit;

    __device__ Corner(const Matrix& matrix, int64_t batch, int64_t row, int64_t end_row, int col)
        : data(reinterpret_cast<char*>(matrix.at<T>(batch, row, col))), row_stride(matrix.row_stride),
          rows(int(lesser(end_row - row, 1024))), cols(matrix.cols - col), unit(matrix.unit) {}
};

enum Side { LEFT, RIGHT };

// The elements that one instruction sums over.
template <typename T>
constexpr int DEPTH = 32 / sizeof(T);

// 16 rows of a left operand, or 16 columns of a right one, at one depth.
struct Operand {
    uint32_t high[4], low[4];
};

// An infinity goes into the low part, which never meets another low part: so it is never multiplied by a chance zero.
__device__ __forceinline__ void split(float x, uint32_t& high, uint32_t& low) {
    const float largest = __uint_as_float(0x7f7fe000);
    high = (__float_as_uint(fminf(fmaxf(x, -largest), largest)) + 0x1000) & 0xffffe000;
    low = __float_as_uint(x - __uint_as_float(high));
}

// Rows are 16 bytes apart, which puts any eight of them in different banks.
template <typename T, int ROWS, int COLS>
struct Tile {
    static constexpr int STRIDE = COLS + WIDEST<T>, BYTES = ROWS * STRIDE * sizeof(T);
    T* data;

    __device__ explicit Tile(char* memory) : data(reinterpret_cast<T*>(memory)) {}
    __device__ __forceinline__ T* at(int row, int col) const { return data + row * STRIDE + col; }

    // By the whole block. It has arrived after `wait_for_copies` and a barrier.
    template <int THREADS>
    __device__ __forceinline__ void fill(const Corner<T>& from) const {
        if (from.unit == 16) fill_by<THREADS, 16>(from);
        else if (sizeof(T) == 4 || from.unit >= 4) fill_by<THREADS, 4>(from);
        else fill_by<THREADS, sizeof(T)>(from);
    }

    // The depth runs along the tile's rows.
    template <Side SIDE>
    __device__ __forceinline__ Operand along(int row, int depth) const {
        const int matrix = lane_in_warp() / 8;
        Operand operand;
        load_matrices<false>(operand.high, at(row + lane_in_warp() % 8 + 8 * outer_half<SIDE>(matrix),
                                              depth + WIDEST<T> * depth_half<SIDE>(matrix)));
        return prepared(operand);
    }

    // The depth runs down its columns. PAIRED takes a float's depths in the order of a square's columns.
    template <Side SIDE, bool PAIRED>
    __device__ __forceinline__ Operand down(int col, int depth) const {
        const int lane = lane_in_warp();
        Operand operand;
        if constexpr (sizeof(T) == 2) {
            load_matrices<true>(operand.high, at(depth + lane % 8 + 8 * depth_half<SIDE>(lane / 8),
                                                 col + 8 * outer_half<SIDE>(lane / 8)));
        } else {
            UNROLLED(i, 4) {
                const int row = PAIRED ? lane % 4 * 2 + depth_half<SIDE>(i) : lane % 4 + 4 * depth_half<SIDE>(i);
                operand.high[i] = __float_as_uint(*at(depth + row, col + lane / 4 + 8 * outer_half<SIDE>(i)));
            }
        }
        return prepared(operand);
    }

    // By one warp, to rows [first, end) of the 16 from `row` on. They pass through the tile to leave in whole sectors.
    template <int SQUARES>
    __device__ __forceinline__ void send(const Square (&sums)[SQUARES], int row, int col, const Corner<T>& to,
                                         int first = 0) const {
        UNROLLED(square, SQUARES) UNROLLED(pair, 4) {
            const int i = 2 * pair;
            T* place = at(row + square_row(i), col + square * SQUARE + square_col(i));
            if constexpr (sizeof(T) == 4) *reinterpret_cast<float2*>(place) = {sums[square][i], sums[square][i + 1]};
            else *reinterpret_cast<uint32_t*>(place) = narrow_pair<T>(sums[square][i], sums[square][i + 1]);
        }
        __syncwarp();
        if (to.unit == 16) send_by<Pack<T, WIDEST<T>>, SQUARES * SQUARE>(row, col, to, first);
        else send_by<Pack<T, 1>, SQUARES * SQUARE>(row, col, to, first);
        __syncwarp();
    }

private:
    template <Side SIDE>
    __device__ static int outer_half(int matrix) { return SIDE == LEFT ? matrix % 2 : matrix / 2; }
    template <Side SIDE>
    __device__ static int depth_half(int matrix) { return SIDE == LEFT ? matrix / 2 : matrix % 2; }

    __device__ __forceinline__ static Operand prepared(Operand operand) {
        if constexpr (sizeof(T) == 4)
            UNROLLED(i, 4) split(__uint_as_float(operand.high[i]), operand.high[i], operand.low[i]);
        return operand;
    }

    template <int THREADS, int UNIT>
    __device__ __forceinline__ void fill_by(const Corner<T>& from) const {
        constexpr int WIDTH = UNIT / sizeof(T), ACROSS = COLS / WIDTH, DOWN = THREADS / ACROSS;
        constexpr int UNROLLING = UNIT == 16 ? 16 : UNIT == 2 ? 4 : 2;
        static_assert(THREADS % ACROSS == 0 && ROWS % DOWN == 0);
        const int top = threadIdx.x / ACROSS, col = threadIdx.x % ACROSS * WIDTH;
        const int rows = col < from.cols ? from.rows - top : 0;
        const char* source = from.data + top * from.row_stride + col * sizeof(T);
#pragma unroll UNROLLING
        for (int row = 0; row < ROWS; row += DOWN, source += DOWN * from.row_stride) {
            if constexpr (UNIT == 2) *at(top + row, col) = row < rows ? *reinterpret_cast<const T*>(source) : T{};
            else start_copy<UNIT>(at(top + row, col), source, row < rows);
        }
    }

    template <typename P, int WIDE>
    __device__ __forceinline__ void send_by(int top, int left, const Corner<T>& to, int first) const {
        constexpr int ACROSS = WIDE / P::WIDTH;
#pragma unroll 2
        for (int i = lane_in_warp(); i < SQUARE * ACROSS; i += WARP) {
            const int row = top + i / ACROSS, col = left + i % ACROSS * P::WIDTH;
            if (row < first || row >= to.rows || col >= to.cols) continue;
            store(reinterpret_cast<P*>(to.data + row * to.row_stride + col * sizeof(T)),
                  load(reinterpret_cast<const P*>(at(row, col))));
        }
    }
};

// How a product of floats is put together from their parts.
enum class Parts {
    left_first,
    right_first,  // gives the transposed product the same bits
    whole_right,  // with the last bit of the right operand too, so that a factor of 1 changes nothing
};

// sums += left right. With LOW, a 16-bit left operand has a low part as well.
template <typename T, Parts PARTS = Parts::left_first, bool LOW = false>
__device__ __forceinline__ void multiply_add(Square& sums, const Operand& left, const Operand& right) {
    UNROLLED(half, 2) {
        const uint32_t *high = right.high + 2 * half, *low = right.low + 2 * half;
        if constexpr (sizeof(T) == 2) {
            if constexpr (LOW) multiply_matrices<T>(sums + 4 * half, left.low, high);
            multiply_matrices<T>(sums + 4 * half, left.high, high);
        } else {
            // Tensor cores round towards zero, so a long sum that stayed in them would shrink.
            float term[4] = {};
            if constexpr (PARTS == Parts::whole_right) {
                uint32_t last[2];
                UNROLLED(i, 2) {
                    // Of an infinity that is NaN, which fmaxf drops.
                    const float rest = __uint_as_float(low[i]) - __uint_as_float(low[i] & 0xffffe000);
                    last[i] = __float_as_uint(fmaxf(rest, -0x1p110f));
                }
                multiply_matrices<T>(term, left.high, last);
            }
            if constexpr (PARTS == Parts::right_first) multiply_matrices<T>(term, left.high, low);
            multiply_matrices<T>(term, left.low, high);
            if constexpr (PARTS != Parts::right_first) multiply_matrices<T>(term, left.high, low);
            multiply_matrices<T>(term, left.high, high);
            UNROLLED(i, 4) sums[4 * half + i] += term[i];
        }
    }
}

// sums += weights tile, for weights that are themselves a product's result. bfloat16 rounds them; float16 keeps them
// in two parts, since its results are fine enough to show that rounding.
template <Parts PARTS, typename T, int ROWS, int COLS>
__device__ __forceinline__ void add_weighted(Square (&sums)[COLS / SQUARE], const Square (&weights)[ROWS / SQUARE],
                                             const Tile<T, ROWS, COLS>& tile, bool only_left_half = false) {
    constexpr bool LOW = std::is_same_v<T, __half>;
    UNROLLED(step, ROWS / DEPTH<T>) {
        const Square& square = weights[step * DEPTH<T> / SQUARE];
        Operand left;
        UNROLLED(i, 4) {
            if constexpr (sizeof(T) == 4) {
                split(square[step % 2 * 4 + i % 2 * 2 + i / 2], left.high[i], left.low[i]);
            } else {
                const float first = square[2 * i], second = square[2 * i + 1];
                const uint32_t high = left.high[i] = narrow_pair<T>(first, second);
                if constexpr (LOW)
                    left.low[i] = narrow_pair<T>(first - widen(__ushort_as_half(uint16_t(high))),
                                                 second - widen(__ushort_as_half(uint16_t(high >> 16))));
            }
        }
        UNROLLED(n, COLS / SQUARE) {
            if (n == COLS / SQUARE / 2 && only_left_half) break;
            multiply_add<T, PARTS, LOW>(sums[n], left, tile.template down<RIGHT, true>(n * SQUARE, step * DEPTH<T>));
        }
    }
}

}  // namespace hotrow
