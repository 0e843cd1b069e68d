"""What this machine has: its instruction sets and cache sizes."""

import importlib
import importlib.util
import os

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t


cdef extern from *:
    """
    #include <unistd.h>
    #ifdef __x86_64__
    #define CPU_HAS(feature) (__builtin_cpu_supports(feature) != 0)
    #else
    #define CPU_HAS(feature) 0
    #endif
    #define HAS_AVX2 (CPU_HAS("avx2") && CPU_HAS("fma") && CPU_HAS("bmi2"))
    #define HAS_AVX512 (CPU_HAS("avx512f") && CPU_HAS("avx512bw") && CPU_HAS("avx512dq") && CPU_HAS("avx512vl"))
    #define HAS_AVX512_BF16 (HAS_AVX512 && CPU_HAS("avx512bf16") && CPU_HAS("avx512vnni"))
    #ifdef _SC_LEVEL1_DCACHE_SIZE
    #define REPORTED_L1 sysconf(_SC_LEVEL1_DCACHE_SIZE)
    #define REPORTED_L2 sysconf(_SC_LEVEL2_CACHE_SIZE)
    #else
    #define REPORTED_L1 0
    #define REPORTED_L2 0
    #endif
    """
    bint HAS_AVX2, HAS_AVX512, HAS_AVX512_BF16
    long REPORTED_L1, REPORTED_L2


cdef tuple _usable_instruction_sets():
    supported = {"portable": True, "avx2": HAS_AVX2, "avx512": HAS_AVX512, "avx512_bf16": HAS_AVX512_BF16}
    names = list(supported)
    cap = os.environ.get("HOTROW_ISA", "").lower() or names[len(names) - 1]
    if cap not in supported:
        raise ValueError(f"HOTROW_ISA is {cap!r}; it must be one of {', '.join(names)}")
    return tuple([name for name in names[:names.index(cap) + 1] if supported[name]])


# From the most portable to the one in use.
instruction_sets = _usable_instruction_sets()

# Where the system reports no sizes, those of a modest core are safe: blocks only get smaller.
l1_bytes = REPORTED_L1 if REPORTED_L1 > 0 else 32 << 10
l2_bytes = REPORTED_L2 if REPORTED_L2 > 0 else 512 << 10


def cache_sizes():
    cdef int64_t l1 = l1_bytes, l2 = l2_bytes
    return l1, l2


cdef const void* load_kernels(str family) except NULL:
    for name in reversed(instruction_sets):
        module = f"hotrow.cpu.kernels.{family}_{name}"
        if importlib.util.find_spec(module):
            return PyCapsule_GetPointer(importlib.import_module(module).table, NULL)
    raise ImportError(f"hotrow's {family} kernels are not built; reinstall the package")
