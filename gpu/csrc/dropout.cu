// Dropout. The seed is read on the device, so the host never waits, and a CUDA graph gets a new mask at each replay.
#include "floats.cuh"
#include "hotrow/shared/dropout.h"

namespace hotrow {
namespace {

constexpr int THREADS = 256;

template <typename P>
__global__ void __launch_bounds__(THREADS)
    dropout_kernel(const P* __restrict__ x, const uint64_t* seed, DropoutSpec spec, int64_t packs,
                   P* __restrict__ out) {
    using T = typename P::Scalar;
    static_assert(MASK_COLUMNS % P::WIDTH == 0);
    const int64_t at = thread_in_grid(), first = at * P::WIDTH;
    if (at >= packs) return;
    P pack = load(x + at);
    spec.scale = widen(narrow<T>(spec.scale));  // torch's mask has the dtype of its input
    const uint64_t key = mask_row_key(*seed, first / MASK_COLUMNS);
    const uint32_t column = uint32_t(first % MASK_COLUMNS);
    UNROLLED(j, P::WIDTH) pack.at[j] = narrow<T>(widen(pack.at[j]) * dropout_factor(spec, key, column + j));
    store(out + at, pack);
}

void dropout(cudaStream_t stream, Array x, const uint64_t* seed, double p, void* out) {
    const uint64_t alignment = x.size * size_of(x.element) | address_bits(x.data, out);
    with_pack(x.element, alignment % 16 == 0, [&](auto pack) {
        using P = decltype(pack);
        launch(dropout_kernel<P>, {checked_grid(ceil_div(x.size / P::WIDTH, THREADS)), THREADS, stream}, x.as<P>(),
               seed, plan_dropout(p), x.size / P::WIDTH, static_cast<P*>(out));
    });
}
HOTROW_EXPORT(dropout);

}  // namespace
}  // namespace hotrow
