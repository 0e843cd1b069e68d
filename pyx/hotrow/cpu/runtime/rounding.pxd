"""Integer helpers for every plan: the GEMM's, the reductions' and the GPU's."""

from libc.stdint cimport int64_t


cdef inline int64_t ceil_div(int64_t x, int64_t y) noexcept nogil:
    return (x + y - 1) // y


cdef inline int64_t round_up(int64_t x, int64_t multiple) noexcept nogil:
    return ceil_div(x, multiple) * multiple


cdef inline int64_t safe_div(int64_t x, int64_t y) noexcept nogil:
    """x // y, but at least 1."""
    return max(1, x // y)


cdef inline int64_t clamp(int64_t x, int64_t low, int64_t high) noexcept nogil:
    """Raises x to `low`, then caps it at `high`."""
    return min(max(x, low), high)


cdef inline int64_t round_up_pow2(int64_t x) noexcept nogil:
    cdef int64_t power = 1
    while power < x:
        power *= 2
    return power


cdef inline int64_t portion_start(int64_t count, int64_t portions, int64_t portion) noexcept nogil:
    """Where a portion begins when `count` items are divided into `portions` runs whose lengths differ by 0 or 1."""
    return count // portions * portion + min(portion, count % portions)
