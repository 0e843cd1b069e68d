"""What the softmax loss does to a tile of logits while it is in cache."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from hotrow.cpu.kernels.retrieval_rows cimport add_rows, dot_rows
from hotrow.cpu.kernels.simd cimport LANES, vadd, vec, vfma, vload, vmax, vmul, vsplat, vstore, vsub, vzero
from hotrow.cpu.kernels.simd_masks cimport at_least_bits
from hotrow.cpu.kernels.vmath cimport vexp


cdef inline vec _make_logit(Logits tile, int64_t row, int64_t col) noexcept nogil:
    cdef float* at = tile.data + row * LOGIT_COLS + col
    cdef vec logit = vfma(vload(at), vsplat(tile.scale), vsplat(tile.bias[row]))
    vstore(at, logit)
    return logit


cdef bint make_logits(Logits tile, float* largest, float* decay) noexcept nogil:
    cdef vec before, even, odd
    cdef int64_t vector, col, pair
    cdef bint rose = False
    for vector in range(tile.cols // LANES):
        col = vector * LANES
        before = even = odd = vload(largest + col)
        for pair in range(tile.rows // 2):  # two chains hide the latency of the comparison
            even = vmax(_make_logit(tile, 2 * pair, col), even)
            odd = vmax(_make_logit(tile, 2 * pair + 1, col), odd)
        if tile.rows % 2:
            even = vmax(_make_logit(tile, tile.rows - 1, col), even)
        even = vmax(even, odd)
        vstore(largest + col, even)
        vstore(decay + col, vexp(vsub(before, even)))
        rose |= at_least_bits(before, even) != (1 << LANES) - 1
    return rose


cdef void exponentiate(Logits tile, const float* largest, float* totals) noexcept nogil:
    cdef vec shift, total, weight
    cdef int64_t vector, row
    cdef float* at
    for vector in range(tile.cols // LANES):
        shift, total = vload(largest + vector * LANES), vzero()
        for row in range(tile.rows):
            at = tile.data + row * LOGIT_COLS + vector * LANES
            weight = vexp(vsub(vload(at), shift))
            vstore(at, weight)
            total = vadd(total, weight)
        vstore(totals + vector * LANES, total)


cdef void weigh_logits(Logits tile, const float* largest, const float* factors) noexcept nogil:
    cdef vec scale = vsplat(tile.scale), bias, shifted
    cdef int64_t vector, row
    cdef float* at
    for vector in range(tile.cols // LANES):
        bias = vload(tile.bias + vector * LANES)
        for row in range(tile.rows):
            at = tile.data + row * LOGIT_COLS + vector * LANES
            shifted = vsub(vfma(vload(at), scale, bias), vsplat(largest[row]))
            vstore(at, vmul(vexp(shifted), vsplat(factors[row])))


cdef void scale_columns(float* data, int64_t rows, int64_t cols, const float* factors) noexcept nogil:
    cdef int64_t vector, row
    cdef float* at
    cdef vec factor
    for vector in range(cols // LANES):
        factor = vload(factors + vector * LANES)
        for row in range(rows):
            at = data + row * LOGIT_COLS + vector * LANES
            vstore(at, vmul(vload(at), factor))


cdef RetrievalKernels kernels = RetrievalKernels(
    make_logits, exponentiate, weigh_logits, scale_columns, dot_rows, add_rows
)
table = PyCapsule_New(&kernels, NULL, NULL)
