from libc.stdint cimport int64_t

from hotrow.cpu.dense.blocking cimport CacheBlocks, Range
from hotrow.cpu.kernels.gemm_types cimport Scales
from hotrow.cpu.runtime.views cimport Matrix


cdef struct Product:
    # out = activation(a b + bias). `new_product` fills this in; the caller may then set the options.
    Matrix a
    Matrix b
    Matrix out  # of unit column stride
    int format
    bint by_rows  # too thin for tiles: computed as dot products of rows
    bint flipped  # computed as (B^T A^T)^T, which spares packing the larger operand
    bint a_in_place
    bint b_in_place
    CacheBlocks blocks

    # Options
    const float* bias
    int activation
    char* before_activation  # laid out like `out`
    const float* packed  # all of B as panels
    bint skips_zeros  # as in `Tiles`
    Scales scales  # with INT8_WORDS, where `a` describes the words that `quantize_rows` wrote

# Operands have any strides and floating dtypes. How it is computed, and so its bits, depends on the shapes and strides
# given here, and not on the ranges given to `compute`.
cdef Product new_product(Matrix a, Matrix b, Matrix out) noexcept nogil

# Whether a product whose shorter side is `thin` is best computed `by_rows`, if its strides allow.
cdef bint suits_dots(int64_t thin, int64_t k) noexcept nogil

# A product with a B of `a.cols` by `out.cols` that was packed in `format`. A row's bits do not depend on the others.
cdef Product packed_product(Matrix a, const float* packed, int format, Matrix out) noexcept nogil
cdef int64_t panel_width(int64_t n) noexcept nogil

# The scratch that `compute` needs for this product, and a size that does for every product.
cdef int64_t scratch_bytes(const Product* product) noexcept nogil
cdef int64_t most_scratch_bytes() noexcept nogil

# Computes a part of `out` on this thread, summing only over `depth`. `cols.start` is a multiple of the tile width.
cdef void compute(const Product* product, Range rows, Range cols, Range depth, char* memory) noexcept nogil

# Applies the options to float32 sums that start at (rows.start, cols.start), and stores them in `out`.
cdef void finish(const Product* product, Range rows, Range cols, const float* sums, int64_t stride) noexcept nogil
