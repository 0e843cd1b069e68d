// Between jagged and padded form, the elementwise operations that mix the two, and selection.
//
// A sequence is one contiguous run in either form, so these kernels know nothing of columns: they move units, of the
// most bytes up to 16 that the rows and addresses allow, and a warp is as full at D=1 as at D=128. A thread finds all
// its units, then loads them all, then stores them all, to keep enough bytes in flight.
#include "floats.cuh"
#include "sequences.cuh"

namespace hotrow {
namespace {

constexpr int THREADS = 256;

enum Operation { COPY, ADD, MULTIPLY };

template <typename U>
constexpr int PER_THREAD = sizeof(U) == 16 ? 4 : 8;

template <typename U, typename = void>
constexpr bool IS_ARITHMETIC = false;
template <typename U>
constexpr bool IS_ARITHMETIC<U, std::void_t<typename U::Scalar>> = true;

// Where `b` is absent, a sum is `a` and a product is 0.
template <typename P>
__device__ __forceinline__ P combine(Operation operation, P a, const P& b, bool present) {
    UNROLLED(j, P::WIDTH) {
        const float x = widen(a.at[j]), y = widen(b.at[j]);
        a.at[j] = narrow<typename P::Scalar>(operation == ADD ? (present ? x + y : x) : present ? x * y : 0);
    }
    return a;
}

// Calls `body(U{})` with the widest unit that divides `alignment`: plain bits to copy, and a Pack for arithmetic.
template <typename Body>
void with_unit(Operation operation, Element element, uint64_t alignment, Body body) {
    if (operation != COPY) return with_pack(element, alignment % 16 == 0, body);
    if (alignment % 16 == 0) body(uint4{});
    else if (alignment % 8 == 0) body(uint64_t{});
    else if (alignment % 4 == 0) body(uint32_t{});
    else if (alignment % 2 == 0) body(uint16_t{});
    else body(uint8_t{});
}

// ---- Dense output. A *cell* is the room for one sequence. ----

struct Cells {
    Sequences bounds;  // cell i holds the rows from bounds[i * step] to the next entry
    int64_t step, count, row_units, units;
    unsigned chunks;  // blocks along one cell
};

template <typename U, int GROUP>
constexpr int GROUPS_PER_THREAD = GROUP == 1 ? PER_THREAD<U> : lesser(16 / GROUP, 4);

// The block's y axis is over cells, and its x axis is along one. Narrow rows leave the values at any alignment, but the
// cells are often still multiples of 16 bytes: a GROUP of units is then loaded one by one and stored at once.
template <typename U, int GROUP>
__global__ void __launch_bounds__(THREADS, 4)
    to_padded_kernel(Cells cells, const U* __restrict__ values, const U* __restrict__ factors, U padding,
                     U* __restrict__ out) {
    constexpr int COUNT = GROUPS_PER_THREAD<U, GROUP>;
    const unsigned row = cells.chunks == 1 ? blockIdx.x : blockIdx.x / cells.chunks, step = blockDim.x * GROUP;
    const int64_t cell = int64_t(row) * blockDim.y + threadIdx.y;
    if (cell >= cells.count) return;
    const int64_t at = int64_t(blockIdx.x - row * cells.chunks) * (COUNT * step) + threadIdx.x * GROUP;
    const int64_t from = cells.bounds.start(cell * cells.step) * cells.row_units + at;
    const int to_write = clamp(cells.units - at, 0, COUNT * step);
    const int to_read = clamp(cells.bounds.start(cell * cells.step + 1) * cells.row_units - from, 0, to_write);
    values += from, out += cell * cells.units + at;
    Pack<U, GROUP> groups[COUNT];
    UNROLLED(i, COUNT) {
        UNROLLED(j, GROUP) {
            const bool present = j < to_read - int(i * step);
            if constexpr (IS_ARITHMETIC<U>) groups[i].at[j] = load_if(present, values + i * step + j);
            else groups[i].at[j] = present ? load(values + i * step + j) : padding;
        }
    }
    if constexpr (IS_ARITHMETIC<U>) {
        U others[COUNT];
        UNROLLED(i, COUNT) others[i] = load_if(int(i * step) < to_read, factors + from + i * step);
        UNROLLED(i, COUNT) groups[i].at[0] = combine(MULTIPLY, groups[i].at[0], others[i], true);
    }
    UNROLLED(i, COUNT)
        if (int(i * step) < to_write) store(reinterpret_cast<Pack<U, GROUP>*>(out + i * step), groups[i]);
}

template <int GROUP, typename U>
void launch_to_padded(cudaStream_t stream, int threads, Cells cells, Array values, Array factors, U padding,
                      Array out) {
    constexpr int COUNT = GROUPS_PER_THREAD<U, GROUP>;
    // Short cells share a block, but the first few lanes take one group each, so that accesses fill their sectors.
    constexpr int FEW = sizeof(U) * GROUP == 16 ? 4 : 8;
    int along = 1;
    while (along < threads && along * GROUP * (along < FEW ? 1 : COUNT) < cells.units) along *= 2;
    const int64_t chunks = ceil_div(cells.units, along * GROUP * COUNT);
    const dim3 grid = checked_grid(ceil_div(cells.count, threads / along) * chunks);
    cells.chunks = chunks;
    launch(to_padded_kernel<U, GROUP>, {grid, dim3(along, threads / along), stream}, cells, values.as<U>(),
           factors.as<U>(), padding, out.as<U>());
}

// `padding` is 16 bytes of the repeated element. With `factors`, the values are multiplied by them.
void to_padded(cudaStream_t stream, Array values, Array factors, int64_t total, int64_t row_bytes, Indices bounds,
               int64_t step, int64_t length, HostBytes padding, Array out, int threads) {
    const Operation operation = factors.data ? MULTIPLY : COPY;
    const uint4 pattern = padding.read<uint4>();
    with_unit(operation, values.element, row_bytes | address_bits(values.data, factors.data, out.data), [&](auto unit) {
        using U = decltype(unit);
        std::memcpy(&unit, &pattern, sizeof unit);
        const int64_t row_units = row_bytes / sizeof(U);
        const Cells cells{{bounds, total}, step, (bounds.size + step - 2) / step, row_units, length * row_units, 0};
        constexpr int GROUP = IS_ARITHMETIC<U> ? 1 : WIDEST<U>;
        const bool wide_stores = ((length * row_bytes) | address_bits(out.data)) % 16 == 0;
        const auto run = wide_stores ? launch_to_padded<GROUP, U> : launch_to_padded<1, U>;
        run(stream, threads, cells, values, factors, unit, out);
    });
}
HOTROW_EXPORT(to_padded);

// ---- Jagged output. Work is divided by units of the output, so one long sequence is spread like many short. ----

struct Runs {
    Sequences sequences;
    const int64_t* starts;  // sequence i's run starts at `stride` times starts[i], or times i; -1: it has none
    int64_t row_units, stride, longest, source_units;
};

template <typename U>
__global__ void __launch_bounds__(THREADS, IS_ARITHMETIC<U> ? 3 : 4)
    to_jagged_kernel(Runs runs, int rounds, Operation operation, const U* __restrict__ source,
                     const U* __restrict__ values, U* __restrict__ out) {
    constexpr int COUNT = PER_THREAD<U>;
    for_points<COUNT>(runs.sequences, runs.row_units, rounds, [&](const Point (&points)[COUNT]) {
        U units[COUNT];
        bool found[COUNT];
        UNROLLED(i, COUNT) {
            const int64_t start = runs.starts ? runs.starts[points[i].sequence] : points[i].sequence;
            const uint64_t within = points[i].within, unit = uint64_t(start) * runs.stride + within;
            found[i] = points[i].exists && start >= 0 && within < uint64_t(runs.longest) &&
                       unit < uint64_t(runs.source_units);
            units[i] = load_if(found[i], source + unit);
        }
        if constexpr (IS_ARITHMETIC<U>) {
            U others[COUNT];
            UNROLLED(i, COUNT) others[i] = load_if(points[i].exists, values + points[i].position);
            UNROLLED(i, COUNT) units[i] = combine(operation, others[i], units[i], found[i]);
        }
        UNROLLED(i, COUNT) if (points[i].exists) store(out + points[i].position, units[i]);
    });
}

// Each sequence gets its run of the source, of at most `longest_bytes`, and then zeros; or `values` combined with that.
void to_jagged(cudaStream_t stream, Operation operation, const void* source, int64_t source_bytes, int64_t stride_bytes,
               int64_t longest_bytes, const int64_t* starts, Indices offsets, int64_t total, int64_t row_bytes,
               Array values, Array out) {
    if (offsets.size < 2) return;
    const uint64_t alignment = row_bytes | stride_bytes | address_bits(source, values.data, out.data);
    with_unit(operation, out.element, alignment, [&](auto unit) {
        using U = decltype(unit);
        constexpr int64_t size = sizeof(U);
        const Runs runs{{offsets, total},    starts, row_bytes / size, stride_bytes / size, longest_bytes / size,
                        source_bytes / size};
        const Spans spans(total * runs.row_units, PER_THREAD<U>, THREADS);
        launch(to_jagged_kernel<U>, {spans.grid, THREADS, stream}, runs, spans.rounds, operation,
               static_cast<const U*>(source), values.as<U>(), out.as<U>());
    });
}
HOTROW_EXPORT(to_jagged);

// A selection's gradient is gathered: each sequence sums its copies in their order, so the bits are always the same.
template <typename P>
__global__ void __launch_bounds__(THREADS)
    sum_copies_kernel(Sequences sequences, int64_t row_units, int rounds, const int64_t* copies,
                      const int64_t* first_rows, const P* __restrict__ grad, int64_t grad_units, P* __restrict__ out) {
    for_points<1>(sequences, row_units, rounds, [&](const Point (&points)[1]) {
        const Point& point = points[0];
        if (!point.exists) return;
        float sums[P::WIDTH] = {};
#pragma unroll 2
        for (int64_t copy = copies[point.sequence]; copy < copies[point.sequence + 1]; ++copy) {
            const P pack = load(grad + clamp(first_rows[copy] * row_units + point.within, 0, grad_units - 1));
            UNROLLED(j, P::WIDTH) sums[j] += widen(pack.at[j]);
        }
        P pack;
        UNROLLED(j, P::WIDTH) pack.at[j] = narrow<typename P::Scalar>(sums[j]);
        store(out + point.position, pack);
    });
}

// Sequence i's copies start at the rows first_rows[copies[i] : copies[i + 1]] of `grad`, which is not empty.
void sum_copies(cudaStream_t stream, Array grad, const int64_t* copies, const int64_t* first_rows, Indices offsets,
                int64_t total, int64_t row_bytes, Array out) {
    const bool aligned = (row_bytes | address_bits(grad.data, out.data)) % 16 == 0;
    with_pack(grad.element, aligned, [&](auto pack) {
        using P = decltype(pack);
        const int64_t row_units = row_bytes / sizeof(P);
        const Spans spans(total * row_units, 1, THREADS);
        launch(sum_copies_kernel<P>, {spans.grid, THREADS, stream}, Sequences{offsets, total}, row_units, spans.rounds,
               copies, first_rows, grad.as<P>(), grad.size / P::WIDTH, out.as<P>());
    });
}
HOTROW_EXPORT(sum_copies);

}  // namespace
}  // namespace hotrow
