"""Attention's biases and dropout, each a pass of its own over one block of scores while it is in L1."""

from libc.math cimport M_LN2
from libc.stdint cimport int32_t, int64_t, uint64_t

from hotrow.cpu.kernels.attention_types cimport (
    BLOCK, MOST_KEYS, PositionTerms, Scores, TimeTerms, WeightsMask, keys_seen_by,
)
from hotrow.cpu.kernels.simd cimport (
    LANES, first_lanes, isplat, ivec, vabs, vadd, vec, vfma, vlargest, vless, vload, vmax, vmin, vmul, vround, vselect,
    vsplat, vstore, vsub, vsum, vzero,
)
from hotrow.cpu.kernels.simd_dropout cimport DropoutSpec, dropout_factor, mask_row_key, plan_dropout
from hotrow.cpu.kernels.simd_indices cimport any_lane, istore, lanes_outside, vexponent, vfraction, vgather, vtruncate
from hotrow.cpu.kernels.simd_lanes cimport iload
from hotrow.cpu.kernels.simd_rows cimport columns_from, rarely
from hotrow.cpu.runtime.rounding cimport ceil_div

from hotrow.cpu.kernels.attention_rules cimport TIME_BUCKET_WIDTH, TIME_BUCKETS, time_entry


cdef enum:
    DIGITS = 3  # of a time, each of which is exact in float32, as are their differences
    DIGIT_BITS = 22


cdef inline void add_position_bias(Scores scores, PositionTerms terms) noexcept nogil:
    cdef vec scale = vsplat(scores.scale), bias
    cdef int64_t vector, query, key
    cdef float* at
    for vector in range(ceil_div(scores.queries, LANES)):
        query = vector * LANES
        for key in range(keys_seen_by(scores, query + LANES - 1)):
            if query + LANES <= terms.first_target or terms.first_target == scores.queries:
                bias = vload(terms.by_diagonal + query - key)
            elif query >= terms.first_target:
                bias = vsplat(terms.by_key[key])
            else:
                bias = vload(terms.by_diagonal + query - key)
                bias = vselect(first_lanes(terms.first_target - query), bias, vsplat(terms.by_key[key]))
            at = scores.data + key * BLOCK + query
            vstore(at, vfma(vload(at), scale, bias))


cdef inline void _split_time(int64_t time, float* digits, int64_t stride) noexcept nogil:
    cdef int64_t base = 1 << DIGIT_BITS
    digits[0] = <float>(time >> 2 * DIGIT_BITS) * <float>(base * base)
    digits[stride] = <float>(time & (base - 1) * base)
    digits[2 * stride] = <float>(time & (base - 1))


cdef inline vec _rough_log2(vec x) noexcept nogil:
    """Within 3e-5, for x from 1 to 2^64."""
    cdef vec fraction = vfraction(x)
    cdef vec p = vfma(fraction, vsplat(0.0430049578), vsplat(-0.187488605))
    p = vfma(p, fraction, vsplat(0.409470299))
    p = vfma(p, fraction, vsplat(-0.706486449))
    p = vfma(p, fraction, vsplat(1.44149241))
    return vadd(vfma(p, fraction, vsplat(1.65146709e-05)), vexponent(x))


cdef inline vec _find_entries(Scores scores, TimeTerms terms, int64_t query, const float* key_digits) noexcept nogil:
    """Fills a vector of columns of `terms.read`, and returns a bound on them.

    Buckets are estimated in float32. The few that lie too near an edge to be sure go to the exact rule.
    """
    cdef int64_t times[LANES]
    cdef float digits[DIGITS * LANES]
    cdef vec last = vsplat(terms.entries - 1), most = vzero(), gap, estimate, bucket
    cdef int64_t key
    cdef int32_t* at
    cdef int lane, digit
    for lane in range(LANES):
        times[lane] = terms.query_times[min(query + lane, scores.queries - 1)]
        _split_time(times[lane], digits + lane, LANES)
    for key in range(keys_seen_by(scores, query + LANES - 1)):
        at, gap = terms.read + key * BLOCK + query, vsub(vload(digits), vsplat(key_digits[key * DIGITS]))
        for digit in range(1, DIGITS):
            gap = vadd(gap, vsub(vload(digits + digit * LANES), vsplat(key_digits[key * DIGITS + digit])))
        # Gaps of 0 and 1 are common, and are moved off the edge of the first bucket.
        estimate = vfma(_rough_log2(vmax(vabs(gap), vsplat(1.1))), vsplat(M_LN2 / TIME_BUCKET_WIDTH), vsplat(-0.5))
        bucket = vround(estimate)
        most = vmax(most, bucket)
        istore(at, vtruncate(vmin(bucket, last)))
        if rarely(any_lane(vless(vsplat(0.4998), vabs(vsub(estimate, bucket))))):
            for lane in range(LANES):
                at[lane] = time_entry(terms.entries, times[lane], terms.key_times[key])
    return vmin(vadd(most, vsplat(1)), last)


cdef inline bint _share_one_time(const int64_t* times, int64_t count) noexcept nogil:
    cdef int64_t i
    for i in range(1, count):
        if times[i] != times[0]:
            return False
    return True


cdef inline void _add_bias_of_one_time(Scores scores, TimeTerms* terms) noexcept nogil:
    """A key has one entry for all the queries. Gaps have no sign, so the keys can take the queries' place in lanes."""
    cdef float digits[DIGITS]
    cdef int32_t entries[MOST_KEYS]
    cdef TimeTerms swapped = terms[0]
    cdef vec scale = vsplat(scores.scale), most = vzero(), bias
    cdef int64_t vector, key, at
    swapped.query_times, swapped.key_times, swapped.read = terms.key_times, terms.query_times, &entries[0]
    _split_time(terms.query_times[0], digits, 1)
    for vector in range(ceil_div(scores.keys, LANES)):
        most = vmax(most, _find_entries(Scores(NULL, 1, scores.keys, 0, NULL, 1), swapped, vector * LANES, digits))
    terms.entries_read = <int64_t>vlargest(most) + 1
    for key in range(scores.keys):
        bias = vsplat(swapped.bias[entries[key]])
        for vector in range(ceil_div(scores.queries, LANES)):
            at = key * BLOCK + vector * LANES
            vstore(scores.data + at, vfma(vload(scores.data + at), scale, bias))
            if swapped.keeps_entries:
                istore(terms.read + at, isplat(entries[key]))


cdef inline void add_time_bias(Scores scores, TimeTerms* terms) noexcept nogil:
    cdef float key_digits[MOST_KEYS * DIGITS]
    cdef vec scale = vsplat(scores.scale), most = vzero()
    cdef const float* bias = terms.bias
    cdef int32_t* read = terms.read
    cdef int64_t vector, query, key, at
    if _share_one_time(terms.query_times, scores.queries):  # as the candidates of one request do
        _add_bias_of_one_time(scores, terms)
        return
    for key in range(scores.keys):
        _split_time(terms.key_times[key], key_digits + key * DIGITS, 1)
    for vector in range(ceil_div(scores.queries, LANES)):
        query = vector * LANES
        most = vmax(most, _find_entries(scores, terms[0], query, key_digits))
        for key in range(keys_seen_by(scores, query + LANES - 1)):
            at = key * BLOCK + query
            vstore(scores.data + at, vfma(vload(scores.data + at), scale, vgather(bias, iload(read + at))))
    terms.entries_read = <int64_t>vlargest(most) + 1


cdef inline void sum_by_position(Scores scores, const float* grads, PositionTerms sums) noexcept nogil:
    cdef int64_t diagonal = max(1 - scores.keys, -scores.shift), key, query, vector
    cdef vec total
    cdef ivec outside
    while diagonal < sums.first_target:
        total = vzero()
        for key in range(max(1 - LANES - diagonal, 0), min(scores.keys, sums.first_target - diagonal)):
            query = diagonal + key
            outside = lanes_outside(-query, sums.first_target - query)
            total = vadd(total, vselect(outside, vzero(), vload(grads + key * BLOCK + query)))
        vstore(sums.by_diagonal + diagonal, total)
        diagonal += LANES
    for key in range(scores.keys if sums.first_target < scores.queries else 0):
        total = vzero()
        for vector in range(sums.first_target // LANES, ceil_div(scores.queries, LANES)):
            query = vector * LANES
            outside = lanes_outside(sums.first_target - query, scores.queries - query)
            total = vadd(total, vselect(outside, vzero(), vload(grads + key * BLOCK + query)))
        sums.by_key[key] = vsum(total)


cdef inline void sum_by_time(Scores scores, const float* grads, const TimeTerms* terms, float* sums) noexcept nogil:
    # Neighbours mostly share an entry, and with one sum for it each addition would wait for the last.
    cdef float by_lane[TIME_BUCKETS][LANES]
    cdef const int32_t* read = terms.read
    cdef int64_t entry, vector, query, key, at
    cdef int lane, lanes
    for entry in range(terms.entries_read):
        vstore(by_lane[entry], vzero())
    for vector in range(ceil_div(scores.queries, LANES)):
        query = vector * LANES
        lanes = min(scores.queries - query, <int64_t>LANES)
        for key in range(keys_seen_by(scores, query + LANES - 1)):
            at = key * BLOCK + query
            for lane in range(LANES):
                if lane < lanes:
                    by_lane[read[at + lane]][lane] += grads[at + lane]
    for entry in range(terms.entries_read):
        sums[entry] = vsum(vload(by_lane[entry]))


cdef inline void scale_block(Scores scores, float* block, const float* factors) noexcept nogil:
    cdef int64_t vector, query, key, at
    for vector in range(ceil_div(scores.queries, LANES)):
        query = vector * LANES
        for key in range(keys_seen_by(scores, query + LANES - 1)):
            at = key * BLOCK + query
            vstore(block + at, vmul(vload(block + at), vload(factors + at) if factors else vsplat(scores.scale)))


cdef inline void drop(Scores scores, float* block, WeightsMask mask, float* factors) noexcept nogil:
    cdef uint64_t row_keys[MOST_KEYS]
    cdef DropoutSpec spec = plan_dropout(mask.p)
    cdef int64_t vector, query, key, at
    cdef vec factor
    for key in range(scores.keys):
        row_keys[key] = mask_row_key(mask.seed, mask.first_row + key * mask.row_step)
    for vector in range(ceil_div(scores.queries, LANES)):
        query = vector * LANES
        for key in range(keys_seen_by(scores, query + LANES - 1)):
            at = key * BLOCK + query
            factor = dropout_factor(spec, row_keys[key], columns_from(mask.first_column + query))
            vstore(block + at, vmul(vload(block + at), factor))
            if factors:
                vstore(factors + at, factor)
