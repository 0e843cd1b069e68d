"""The activations of attention and their gradients, on one block of scores while it is in L1."""

from cpython.pycapsule cimport PyCapsule_New
from libc.float cimport FLT_MAX
from libc.stdint cimport int64_t

from hotrow.cpu.kernels.attention_options cimport (
    add_position_bias, add_time_bias, drop, scale_block, sum_by_position, sum_by_time,
)
from hotrow.cpu.kernels.attention_types cimport BLOCK, Columns, Scores, Softmax, keys_seen_by
from hotrow.cpu.kernels.gemm_tiny cimport dot
from hotrow.cpu.kernels.simd cimport (
    LANES, first_lanes, ivec, load_as, vadd, vdiv, vec, vfma, vload, vload_as, vload_part, vload_part_as,
    vload_up_to, vmax, vmul, vselect, vsplat, vstore, vstore_as, vstore_part_as, vsub, vsum, vtranspose, vzero,
)
from hotrow.cpu.kernels.simd_indices cimport lanes_outside
from hotrow.cpu.kernels.vmath cimport vexp, vsigmoid, vsilu, vsilu_slope
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.views cimport Matrix


cdef inline int64_t _clear_keys(Scores scores, int64_t query) noexcept nogil:
    """How many keys, from the first, need no mask for this query and those after it."""
    return 0 if scores.seen_by else keys_seen_by(scores, query)


cdef inline ivec _masked(Scores scores, int64_t key, int64_t query) noexcept nogil:
    if scores.seen_by:
        return lanes_outside(scores.seen_by[key].start - query, scores.seen_by[key].stop - query)
    return first_lanes(key - query - scores.shift)


cdef inline void _mask(Scores scores, float* block, int64_t query) noexcept nogil:
    """Zeroes what is masked in the vector of columns that starts at `query`."""
    cdef int64_t key
    cdef float* at
    for key in range(_clear_keys(scores, query), scores.keys):
        at = block + key * BLOCK + query
        vstore(at, vselect(_masked(scores, key, query), vzero(), vload(at)))


cdef inline vec _largest(const float* column, int64_t keys, vec scale, vec so_far) noexcept nogil:
    cdef vec other = so_far
    cdef int64_t key
    # Two chains, from both ends, hide the latency of the comparison.
    for key in range((keys + 1) // 2):
        so_far = vmax(vmul(vload(column + key * BLOCK), scale), so_far)
        other = vmax(vmul(vload(column + (keys - 1 - key) * BLOCK), scale), other)
    return vmax(so_far, other)


cdef void softmax(const Scores* given, Softmax running, bint first, float* sums, int64_t rows) noexcept nogil:
    cdef Scores scores = given[0]
    cdef vec scale = vsplat(scores.scale), before, largest, total, weight, decay
    cdef int64_t vector, query, key, row, clear, seen
    cdef float* column
    for vector in range(ceil_div(scores.queries, LANES)):
        query = vector * LANES
        column = scores.data + query
        clear, seen = _clear_keys(scores, query), keys_seen_by(scores, query + LANES - 1)
        # A finite start keeps scores of minus infinity from making NaNs.
        before = vsplat(-FLT_MAX) if first else vload(running.largest + query)
        largest = _largest(column, clear, scale, before)
        for key in range(clear, seen):
            weight = vmax(vmul(vload(column + key * BLOCK), scale), largest)
            largest = vselect(_masked(scores, key, query), largest, weight)
        total = vzero()
        for key in range(clear):
            weight = vexp(vsub(vmul(vload(column + key * BLOCK), scale), largest))
            vstore(column + key * BLOCK, weight)
            total = vadd(total, weight)
        for key in range(clear, seen):
            weight = vexp(vsub(vmul(vload(column + key * BLOCK), scale), largest))
            weight = vselect(_masked(scores, key, query), vzero(), weight)
            vstore(column + key * BLOCK, weight)
            total = vadd(total, weight)
        for key in range(seen, scores.keys):
            vstore(column + key * BLOCK, vzero())
        if not first:
            decay = vexp(vsub(before, largest))
            total = vfma(vload(running.total + query), decay, total)
            for row in range(rows):
                vstore(sums + row * BLOCK + query, vmul(vload(sums + row * BLOCK + query), decay))
        vstore(running.largest + query, largest)
        vstore(running.total + query, total)


cdef void silu(const Scores* given) noexcept nogil:
    cdef Scores scores = given[0]
    cdef vec scale = vsplat(scores.scale)
    cdef int64_t vector, query, key
    cdef float* at
    for vector in range(ceil_div(scores.queries, LANES)):
        query = vector * LANES
        for key in range(keys_seen_by(scores, query + LANES - 1)):
            at = scores.data + key * BLOCK + query
            vstore(at, vsilu(vmul(vload(at), scale)))
        _mask(scores, scores.data, query)


cdef void softmax_backward(const Scores* given, float* grads, Softmax whole, const float* mean_grads) noexcept nogil:
    cdef Scores scores = given[0]
    cdef vec scale = vsplat(scores.scale), largest, inverse, mean, weight
    cdef int64_t vector, query, key, at
    cdef int count
    for vector in range(ceil_div(scores.queries, LANES)):
        query = vector * LANES
        count = min(scores.queries - query, <int64_t>LANES)
        largest = vload_part(whole.largest + query, count)
        inverse = vdiv(vsplat(1), vload_part(whole.total + query, count))
        mean = vload_part(mean_grads + query, count)
        for key in range(keys_seen_by(scores, query + LANES - 1)):
            at = key * BLOCK + query
            weight = vmul(vexp(vsub(vmul(vload(scores.data + at), scale), largest)), inverse)
            vstore(scores.data + at, weight)
            vstore(grads + at, vmul(vmul(vsub(vload(grads + at), mean), scale), weight))
        _mask(scores, scores.data, query)
        _mask(scores, grads, query)


cdef void silu_backward(const Scores* given, float* grads) noexcept nogil:
    cdef Scores scores = given[0]
    cdef vec scale = vsplat(scores.scale), score, sigmoid
    cdef int64_t vector, query, key, at
    for vector in range(ceil_div(scores.queries, LANES)):
        query = vector * LANES
        for key in range(keys_seen_by(scores, query + LANES - 1)):
            at = key * BLOCK + query
            score = vmul(vload(scores.data + at), scale)
            sigmoid = vsigmoid(score)
            vstore(scores.data + at, vmul(score, sigmoid))
            vstore(grads + at, vmul(vmul(vload(grads + at), scale), vsilu_slope(score, sigmoid)))
        _mask(scores, scores.data, query)
        _mask(scores, grads, query)


cdef inline bint _are_finite_as(const Matrix* rows, int64_t first, int64_t end, int dtype) noexcept nogil:
    cdef int64_t row, vector, rest = rows.cols % LANES
    cdef vec poison = vzero(), values
    for vector in range(rows.cols // LANES):
        for row in range(first, end):
            values = vload_as(rows.data, row * rows.row_stride + vector * LANES, dtype)
            poison = vadd(poison, vsub(values, values))
    for row in range(first, end if rest else first):
        values = vload_part_as(rows.data, row * rows.row_stride + rows.cols - rest, rest, dtype)
        poison = vadd(poison, vsub(values, values))
    return vsum(poison) == 0


cdef bint _are_finite(const Matrix* rows, int64_t first, int64_t end) noexcept nogil:
    if first >= end:
        return True
    if rows.dtype == FLOAT32:
        return _are_finite_as(rows, first, end, FLOAT32)
    return _are_finite_as(rows, first, end, rows.dtype)


cdef bint masked_over_keys(const Scores* scores, const float* weights, const Matrix* rows, float* sums,
                           bint accumulate) noexcept nogil:
    if _are_finite(rows, _clear_keys(scores[0], 0), scores.keys):
        return False
    cdef int64_t vector, query, col, key
    cdef vec total, value
    cdef float* at
    for vector in range(ceil_div(scores.queries, LANES)):
        query = vector * LANES
        for col in range(rows.cols):
            total, at = vzero(), sums + col * BLOCK + query
            for key in range(scores.keys):
                value = vsplat(load_as(rows.data, key * rows.row_stride + col, rows.dtype))
                value = vfma(value, vload(weights + key * BLOCK + query), total)
                total = vselect(_masked(scores[0], key, query), total, value)
            vstore(at, vadd(total, vload(at)) if accumulate else total)
    return True


cdef bint masked_over_queries(const Scores* scores, const float* weights, const Matrix* rows, float* sums,
                              int64_t width, bint accumulate) noexcept nogil:
    if _are_finite(rows, 0, scores.queries if scores.seen_by else scores.keys - scores.shift - 1):
        return False
    cdef int64_t vector, query, col, key
    cdef vec total, values
    cdef float* at
    cdef Columns seeing
    for key in range(scores.keys):
        seeing = Columns(max(key - scores.shift, 0), scores.queries)
        if scores.seen_by:
            seeing = scores.seen_by[key]
        for vector in range(ceil_div(rows.cols, LANES)):
            col = vector * LANES
            total, at = vzero(), sums + key * width + col
            for query in range(seeing.start, seeing.stop):
                values = vload_up_to(rows.data, query * rows.row_stride + col, rows.cols - col, rows.dtype)
                total = vfma(vsplat(weights[key * BLOCK + query]), values, total)
            vstore(at, vadd(total, vload(at)) if accumulate else total)
    return True


cdef inline void _add_own_values(float* sums, const float* weights, int64_t first, Matrix values,
                                 int dtype) noexcept nogil:
    cdef vec square[LANES]
    cdef int64_t vector, group, query, col, row
    cdef float* at
    cdef int i
    for vector in range(first // LANES, ceil_div(first + values.rows, LANES)):
        query = vector * LANES
        for group in range(ceil_div(values.cols, LANES)):
            col = group * LANES
            for i in range(LANES):
                row, square[i] = query + i - first, vzero()
                if 0 <= row < values.rows:
                    square[i] = vload_up_to(values.data, row * values.row_stride + col, values.cols - col, dtype)
            vtranspose(square)
            for i in range(LANES):
                at = sums + (col + i) * BLOCK + query
                vstore(at, vfma(square[i], vload(weights + query), vload(at)))


cdef void add_own_values(float* sums, const float* weights, int64_t first, const Matrix* values) noexcept nogil:
    if values.dtype == FLOAT32:
        _add_own_values(sums, weights, first, values[0], FLOAT32)
    else:
        _add_own_values(sums, weights, first, values[0], values.dtype)


cdef inline void _dot_rows(Matrix a, Matrix b, float* dots, int dtype) noexcept nogil:
    cdef int64_t row, a_bytes = a.row_stride * a.itemsize, b_bytes = b.row_stride * b.itemsize
    for row in range(a.rows):
        dots[row] = dot(a.data + row * a_bytes, b.data + row * b_bytes, a.cols, dtype)


cdef void dot_rows(const Matrix* a, const Matrix* b, float* dots) noexcept nogil:
    if a.dtype == FLOAT32:
        _dot_rows(a[0], b[0], dots, FLOAT32)
    else:
        _dot_rows(a[0], b[0], dots, a.dtype)


cdef inline void _store_transposed(const float* sums, const float* divisors, Matrix out, int dtype) noexcept nogil:
    cdef vec square[LANES]
    cdef vec factor
    cdef int64_t vector, group, query, col, rows, cols, corner
    cdef int i
    for vector in range(ceil_div(out.rows, LANES)):
        query = vector * LANES
        rows = out.rows - query
        factor = vdiv(vsplat(1), vload(divisors + query)) if divisors else vsplat(1)
        for group in range(ceil_div(out.cols, LANES)):
            col = group * LANES
            cols, corner = out.cols - col, query * out.row_stride + col
            for i in range(LANES):
                square[i] = vmul(vload(sums + (col + i) * BLOCK + query), factor)
            vtranspose(square)
            if rows >= LANES and cols >= LANES:
                for i in range(LANES):
                    vstore_as(out.data, corner + i * out.row_stride, square[i], dtype)
            else:
                for i in range(min(rows, <int64_t>LANES)):
                    vstore_part_as(out.data, corner + i * out.row_stride, square[i], min(cols, <int64_t>LANES), dtype)


cdef void store_transposed(const float* sums, const float* divisors, const Matrix* out) noexcept nogil:
    if out.dtype == FLOAT32:
        _store_transposed(sums, divisors, out[0], FLOAT32)
    else:
        _store_transposed(sums, divisors, out[0], out.dtype)


cdef AttentionKernels kernels
kernels.softmax = softmax
kernels.silu = silu
kernels.softmax_backward = softmax_backward
kernels.silu_backward = silu_backward
kernels.masked_over_keys = masked_over_keys
kernels.masked_over_queries = masked_over_queries
kernels.add_own_values = add_own_values
kernels.dot_rows = dot_rows
kernels.store_transposed = store_transposed
kernels.add_position_bias = add_position_bias
kernels.add_time_bias = add_time_bias
kernels.sum_by_position = sum_by_position
kernels.sum_by_time = sum_by_time
kernels.drop = drop
kernels.scale_block = scale_block

table = PyCapsule_New(&kernels, NULL, NULL)
