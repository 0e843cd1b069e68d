// The last step of a sum down columns, in a fixed order.
#include "column_sums.cuh"
#include "reduce.cuh"

namespace hotrow {
namespace {

constexpr int THREADS = 256, COLS = 8;  // one sector of each row

__global__ void column_sums_kernel(const float* of_blocks, int64_t blocks, int64_t cols, float* first, float* second) {
    const int64_t col = int64_t(blockIdx.x) * COLS + threadIdx.x % COLS;
    float sum[1] = {};
#pragma unroll 8
    for (int64_t block = threadIdx.x / COLS; block < (col < cols ? blocks : 0); block += THREADS / COLS)
        sum[0] += of_blocks[(blockIdx.y * blocks + block) * cols + col];
    reduce<THREADS, COLS>(sum, Sum{}, COLS);
    if (threadIdx.x < COLS && col < cols) (blockIdx.y ? second : first)[col] = sum[0];
}

}  // namespace

void add_column_sums(cudaStream_t stream, const float* of_blocks, int64_t blocks, int64_t cols, float* first,
                     float* second) {
    const dim3 grid(checked_grid(ceil_div(cols, COLS)), second ? 2 : 1);
    launch(column_sums_kernel, {grid, THREADS, stream}, of_blocks, blocks, cols, first, second);
}

}  // namespace hotrow
