"""Softmax down the columns of a range of rows, and its gradient:

    y = exp(x - max) / sum exp(x - max)        dx = y * (grad - sum(grad * y))

Each pass walks the range as a grid of vectors whose lanes keep to their columns. Wide rows are taken a few at a time,
so that memory is read nearly in order. Narrow ones lie several to a vector, and their lanes are folded at the end.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from hotrow.cpu.kernels.simd cimport (
    LANES, ivec, prefetch_l2, vadd, vdiv, vec, vfma, vload, vload_part_as, vload_up_to, vmax, vmul, vselect, vsplat,
    vstore, vstore_part_as, vsub, vzero,
)
from hotrow.cpu.kernels.simd_lanes cimport iless, iload, vfold_rows, vjoin, vpermute, vspread
from hotrow.cpu.kernels.simd_stream cimport stream_fence, vkeep, vwrite
from hotrow.cpu.kernels.vmath cimport vexp
from hotrow.cpu.runtime.dtypes cimport BFLOAT16, FLOAT16, FLOAT32, dtype_bytes


cdef enum:  # the passes
    LARGEST
    SUM
    WRITE

cdef enum:
    BLOCK_ROWS = 8
    MOST_FOLDS = 4

cdef struct Folding:
    int width  # the lanes that whole rows fill
    int folds
    ivec partners[MOST_FOLDS]
    ivec column


cdef inline vec identity(int step) noexcept nogil:
    # Starting above -inf makes the sum of a slice that holds nothing else 0 rather than NaN.
    return vsplat(-FLT_MAX) if step == LARGEST else vzero()


cdef inline vec visit(int step, bint gradient, int dtype, const Columns* c, int64_t x_at, int64_t grad_at,
                      int64_t out_at, int count, bint shared, vec shift, vec total) noexcept nogil:
    """One vector's part in a pass: the new `total`. Where lanes are `shared`, those past `count` must add nothing."""
    cdef vec x = vload_up_to(c.x, x_at, count, dtype)
    cdef vec grad = vload_up_to(c.grad, grad_at, count, dtype) if gradient else vzero()
    if step == LARGEST:
        return vmax(vkeep(x, count, total) if shared else x, total)
    if not gradient:
        x = vexp(vsub(x, shift))
    if step == WRITE:
        vwrite(c.out, out_at, vmul(x, vsub(grad, total) if gradient else total), count, dtype, c.stream)
        return total
    return vfma(grad, x, total) if gradient else vadd(total, vkeep(x, count, vzero()) if shared else x)


cdef inline vec prepared(bint gradient, vec total) noexcept nogil:
    return total if gradient else vdiv(vsplat(1), total)


cdef inline void wide_block(int step, bint gradient, int dtype, const Columns* c, int64_t begin, int64_t end,
                            int64_t* ahead, int64_t col, int count, float* moments) noexcept nogil:
    cdef float* slot = moments + col + (0 if step == LARGEST else c.padded_cols)
    cdef vec shift = vload(moments + col), total = vload(slot)
    cdef int64_t row
    if step == WRITE:
        total = prepared(gradient, total)
    for row in range(begin, end):
        total = visit(step, gradient, dtype, c, row * c.x_stride + col, row * c.grad_stride + col, row * c.cols + col,
                      count, False, shift, total)
        if step != LARGEST:
            # These two passes each fetch half of what follows the range, so that memory is never idle.
            prefetch_l2(c.x + ahead[0])
            if gradient:
                prefetch_l2(c.grad + ahead[0])
            ahead[0] += <int>LANES * dtype_bytes(dtype) // 2
    if step != WRITE:
        vstore(slot, total)


cdef inline void wide_pass(int step, bint gradient, int dtype, const Columns* c, int64_t begin, int64_t end,
                           float* moments) noexcept nogil:
    cdef int64_t col = 0, stop
    cdef int64_t ahead = (end + ((end - begin) // 2 if step == WRITE else 0)) * c.x_stride * dtype_bytes(dtype)
    while step != WRITE and col < c.cols:
        vstore(moments + col + (0 if step == LARGEST else c.padded_cols), identity(step))
        col += LANES
    while begin < end:
        col, stop = 0, min(begin + BLOCK_ROWS, end)
        while col + LANES <= c.cols:
            wide_block(step, gradient, dtype, c, begin, stop, &ahead, col, LANES, moments)
            col += LANES
        if col < c.cols:
            wide_block(step, gradient, dtype, c, begin, stop, &ahead, col, c.cols - col, moments)
        begin = stop


cdef void plan_folding(int cols, Folding* folding) noexcept nogil:
    cdef int32_t lanes[LANES]
    cdef int lane
    folding.width, folding.folds = <int>LANES // cols * cols, 0
    while cols << folding.folds < folding.width:
        for lane in range(LANES):
            lanes[lane] = lane + (cols << folding.folds)
        folding.partners[folding.folds] = iload(lanes)
        folding.folds += 1
    for lane in range(LANES):
        lanes[lane] = lane % cols
    folding.column = iload(lanes)


cdef inline void narrow_pass(int step, bint gradient, int dtype, const Columns* c, const Folding* folding,
                             int64_t begin, int64_t end, vec* shift, vec* sums) noexcept nogil:
    cdef vec total = prepared(gradient, sums[0]) if step == WRITE else identity(step)
    cdef int64_t at = begin * c.cols
    cdef int fold
    cdef ivec partner
    end *= c.cols
    while at < end:
        # Lanes past the width hold a part of the next row, which is read, and written, again.
        if at + LANES <= end:
            total = visit(step, gradient, dtype, c, at, at, at, LANES, True, shift[0], total)
        else:
            total = visit(step, gradient, dtype, c, at, at, at, end - at, True, shift[0], total)
        at += folding.width
    if step == WRITE:
        return
    for fold in reversed(range(folding.folds)):  # the order of vfold_rows, so that both give the same bits
        partner = folding.partners[fold]
        total = vjoin(
            total, vselect(iless(partner, folding.width), vpermute(total, partner), identity(step)), step == LARGEST
        )
    (shift if step == LARGEST else sums)[0] = vpermute(total, folding.column)


cdef inline bint each_fits_a_vector(const int64_t* starts) noexcept nogil:
    cdef int64_t spare = 0
    cdef int i
    for i in range(LANES):
        spare |= <int>LANES - (starts[i + 1] - starts[i])
    return spare >= 0


cdef inline void short_sequences(bint gradient, int dtype, const Columns* c, const int64_t* starts) noexcept nogil:
    """LANES sequences of one column and at most one vector each, which then share their folds and their division."""
    cdef vec terms[LANES]
    cdef vec products[LANES]
    cdef vec folded, total
    cdef int i, count
    for i in range(LANES):
        count = starts[i + 1] - starts[i]
        terms[i] = vload_part_as(c.x, starts[i], count, dtype)
        if gradient:
            products[i] = vmul(terms[i], vload_part_as(c.grad, starts[i], count, dtype))
        else:
            terms[i] = vkeep(terms[i], count, vsplat(-INFINITY))
    if not gradient:
        folded = vmax(vfold_rows(terms, True), identity(LARGEST))
        for i in range(LANES):
            terms[i] = vexp(vsub(terms[i], vspread(&folded, i)))
    folded = prepared(gradient, vfold_rows(&products[0] if gradient else &terms[0], False))
    for i in range(LANES):
        count, total = starts[i + 1] - starts[i], vspread(&folded, i)
        if gradient:
            total = vsub(vload_part_as(c.grad, starts[i], count, dtype), total)
        vstore_part_as(c.out, starts[i], vmul(terms[i], total), count, dtype)


cdef inline void run_narrow(bint gradient, int dtype, Columns c, int steps, const int64_t* starts, int64_t count,
                            float* moments) noexcept nogil:
    cdef Folding folding
    cdef vec shift = vload(moments), sums = vload(moments + c.padded_cols)
    cdef int64_t i = 0
    plan_folding(c.cols, &folding)
    c.stream = False
    while i < count:
        if c.cols == 1 and i % LANES == 0 and i + LANES <= count and each_fits_a_vector(starts + i):
            short_sequences(gradient, dtype, &c, starts + i)
            i += LANES
            continue
        if steps & MEASURE:
            if not gradient:
                narrow_pass(LARGEST, gradient, dtype, &c, &folding, starts[i], starts[i + 1], &shift, &sums)
            narrow_pass(SUM, gradient, dtype, &c, &folding, starts[i], starts[i + 1], &shift, &sums)
        if steps & EMIT:
            narrow_pass(WRITE, gradient, dtype, &c, &folding, starts[i], starts[i + 1], &shift, &sums)
        i += 1
    if steps & MEASURE:
        vstore(moments, shift)
        vstore(moments + c.padded_cols, sums)


cdef inline void run_as(bint gradient, int dtype, Columns c, int steps, const int64_t* starts, int64_t count,
                        float* moments) noexcept nogil:
    cdef int64_t i
    if 2 * c.cols <= LANES:
        run_narrow(gradient, dtype, c, steps, starts, count, moments)
        return
    for i in range(count):
        if steps & MEASURE and starts[i] < starts[i + 1]:
            if not gradient:
                wide_pass(LARGEST, gradient, dtype, &c, starts[i], starts[i + 1], moments)
            wide_pass(SUM, gradient, dtype, &c, starts[i], starts[i + 1], moments)
        if steps & EMIT:
            wide_pass(WRITE, gradient, dtype, &c, starts[i], starts[i + 1], moments)


cdef inline void run_for_dtype(bint gradient, const Columns* c, int steps, const int64_t* starts, int64_t count,
                               float* moments) noexcept nogil:
    if c.dtype == FLOAT32:
        run_as(gradient, FLOAT32, c[0], steps, starts, count, moments)
    elif c.dtype == BFLOAT16:
        run_as(gradient, BFLOAT16, c[0], steps, starts, count, moments)
    else:
        run_as(gradient, FLOAT16, c[0], steps, starts, count, moments)


cdef void run(const Columns* c, int steps, const int64_t* starts, int64_t count, float* moments) noexcept nogil:
    if c.grad == NULL:
        run_for_dtype(False, c, steps, starts, count, moments)
    else:
        run_for_dtype(True, c, steps, starts, count, moments)
    if c.stream:
        stream_fence()


cdef void merge(const Columns* c, float* moments, int64_t count) noexcept nogil:
    cdef int64_t col = 0, i
    cdef const float* own
    cdef vec shift, total, weight = vsplat(1)
    while col < c.cols:
        shift, total = identity(LARGEST), vzero()
        for i in range(count):
            shift = vmax(vload(moments + 2 * i * c.padded_cols + col), shift)
        for i in range(count):
            own = moments + 2 * i * c.padded_cols + col
            if c.grad == NULL:
                weight = vexp(vsub(vload(own), shift))
            total = vfma(vload(own + c.padded_cols), weight, total)
        vstore(moments + col, shift)
        vstore(moments + c.padded_cols + col, total)
        col += LANES


cdef Kernels kernels = Kernels(LANES, run, merge)
table = PyCapsule_New(&kernels, NULL, NULL)
