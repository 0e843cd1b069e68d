# cython: boundscheck=False, wraparound=False, cdivision=True
"""Loops that do nothing but reach one limit of the machine. Each returns the operations or bytes that it did."""

from cython.parallel cimport prange
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from hotrow.cpu.kernels.simd cimport LANES, prefetch_l1, vadd, vec, vfma, vload, vsplat, vsum, vzero
from hotrow.cpu.kernels.simd_dot cimport NATIVE_DOT, vdot_bfloat16, vdot_int8


cdef enum:
    CHAINS = 14  # more than the latency times the number of pipes
    STEPS = 2_000_000
    STREAMS = 4

cdef float sink = 0


cdef float _multiply_add(float factor, int per_word) noexcept nogil:
    cdef vec chains[CHAINS]
    cdef int chain
    for chain in range(CHAINS):
        chains[chain] = vsplat(chain)
    for _ in range(STEPS):
        if per_word == 1:
            for chain in range(CHAINS):
                chains[chain] = vfma(vsplat(factor), vsplat(factor), chains[chain])
        elif per_word == 2:
            for chain in range(CHAINS):
                chains[chain] = vdot_bfloat16(vsplat(factor), vsplat(factor), chains[chain])
        else:
            for chain in range(CHAINS):
                chains[chain] = vdot_int8(vsplat(factor), vsplat(factor), chains[chain])
    for chain in range(1, CHAINS):
        chains[0] = vadd(chains[0], chains[chain])
    return vsum(chains[0])


def multiply_add(int threads, int per_word):
    """`per_word` is 1 for float32, 2 for bfloat16 and 4 for int8."""
    global sink
    cdef int thread
    cdef float total = 0
    for thread in prange(threads, num_threads=threads, nogil=True):
        total += _multiply_add(0.5 / (1 + thread), per_word)
    sink = total
    return 2.0 * threads * <double>STEPS * <double>CHAINS * <double>LANES * max(per_word // (1 if NATIVE_DOT else 2), 1)


cdef float _read(const float* memory, int64_t count) noexcept nogil:
    cdef vec sums[STREAMS]
    cdef int64_t length = count // STREAMS, position
    cdef int stream
    for stream in range(STREAMS):
        sums[stream] = vzero()
    for position in range(length // LANES):
        for stream in range(STREAMS):
            sums[stream] = vadd(sums[stream], vload(memory + stream * length + position * LANES))
    return vsum(vadd(vadd(sums[0], sums[1]), vadd(sums[2], sums[3])))


def read(float[::1] memory, int threads):
    global sink
    cdef int64_t portion = memory.shape[0] // threads
    cdef int thread
    cdef float total = 0
    for thread in prange(threads, num_threads=threads, nogil=True):
        total += _read(&memory[thread * portion], portion)
    sink = total
    return 4.0 * portion * threads


def copy(float[::1] memory, int threads):
    cdef int64_t portion = memory.shape[0] // (2 * threads)
    cdef int thread
    for thread in prange(threads, num_threads=threads, nogil=True):
        memcpy(&memory[(threads + thread) * portion], &memory[thread * portion], 4 * portion)
    return 8.0 * portion * threads


cdef inline char _touch(char* byte, bint writes) noexcept nogil:
    if writes:
        byte[0] += 1
    return byte[0]


cdef float _visit_rows(char* memory, const int64_t* starts, int64_t count, int64_t size, bint writes,
                       int64_t ahead) noexcept nogil:
    """Every row takes the same branches, wherever it begins."""
    cdef int64_t row, line, total = 0, lines = (size + 63) // 64
    cdef bint may_straddle = size & 63 and 64 % size
    cdef char* start
    for row in range(-ahead, count):
        if row + ahead < count:
            start = memory + starts[row + ahead]
            for line in range(lines):
                prefetch_l1(start + 64 * line)
            if may_straddle:
                prefetch_l1(start + size - 1)
        if row >= 0:
            start = memory + starts[row]
            for line in range(lines):
                total += _touch(start + 64 * line, writes)
            total += _touch(start + size - 1, writes)
    return total


def visit_rows(char[::1] memory, const int64_t[::1] starts, int64_t size, bint writes, int64_t ahead, int threads):
    """Reads, or changes, a byte in each CPU cache line of the rows that begin at `starts`."""
    global sink
    cdef int64_t portion = starts.shape[0] // threads
    cdef int thread
    cdef float total = 0
    for thread in prange(threads, num_threads=threads, nogil=True):
        total += _visit_rows(&memory[0], &starts[thread * portion], portion, size, writes, ahead)
    sink = total
