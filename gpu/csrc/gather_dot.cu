// Each row's products with items of its own. Their gradients are weighted sums of rows, which jagged_reduce.cu makes.
#include "reduce.cuh"

namespace hotrow {
namespace {

constexpr int THREADS = 256, PACKS_PER_LANE = 4;

// A team, which is one row of the block, takes one id. An id that is no item gives 0.
template <typename P, typename T = typename P::Scalar>
__global__ void __launch_bounds__(THREADS)
    gather_dot_kernel(const P* __restrict__ x, const P* __restrict__ weight, int64_t items, int64_t row_packs,
                      Indices ids, int ids_per_row, T* __restrict__ out) {
    const int64_t pair = int64_t(blockIdx.x) * blockDim.y + threadIdx.y, id = pair < ids.size ? ids[pair] : -1;
    float dot[1] = {};
    if (0 <= id && id < items) {
        x += quotient(pair, ids_per_row) * row_packs, weight += id * row_packs;
#pragma unroll PACKS_PER_LANE
        for (int64_t at = threadIdx.x; at < row_packs; at += blockDim.x) {
            const P left = load(x + at), right = load(weight + at);
            UNROLLED(j, P::WIDTH) dot[0] = fmaf(widen(left.at[j]), widen(right.at[j]), dot[0]);
        }
    }
    reduce<THREADS>(dot, Sum{});
    if (threadIdx.x == 0 && pair < ids.size) out[pair] = narrow<T>(dot[0]);
}

void gather_dot(cudaStream_t stream, Array x, const void* weight, int64_t items, int64_t dim, Indices ids,
                int64_t ids_per_row, Array out) {
    require(ids_per_row <= INT32_MAX, "a row has too many ids");
    with_pack(x.element, (dim * size_of(x.element) | address_bits(x.data, weight)) % 16 == 0, [&](auto pack) {
        using P = decltype(pack);
        const int64_t row_packs = dim / P::WIDTH;
        int lanes = 1;  // the first few fill a sector
        while (lanes < WARP && lanes * (lanes < 4 ? 1 : PACKS_PER_LANE) < row_packs) lanes *= 2;
        const dim3 block(lanes, THREADS / lanes);
        launch(gather_dot_kernel<P>, {checked_grid(ceil_div(ids.size, block.y)), block, stream}, x.as<P>(),
               static_cast<const P*>(weight), items, row_packs, ids, int(ids_per_row), out.as<typename P::Scalar>());
    });
}
HOTROW_EXPORT(gather_dot);

}  // namespace
}  // namespace hotrow
