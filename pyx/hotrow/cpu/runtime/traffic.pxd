"""Policy for drivers whose speed is that of memory."""

from libc.stdint cimport int64_t

from hotrow.cpu.runtime.threads cimport Task, for_each, for_each_static


cdef inline bint bypasses_caches(int64_t output_bytes) noexcept nogil:
    """Whether an output is so large that its reader would not find it in cache anyway."""
    return output_bytes >= 24 << 20


cdef inline void for_each_by_size(Task task, void* job, int64_t items, int team, int64_t output_bytes) noexcept nogil:
    """Keeps each thread to its own data while that fits its cache; beyond that, a slow thread is the greater cost."""
    if output_bytes > team * (2 << 20):
        for_each(task, job, items, team)
    else:
        for_each_static(task, job, items, team)
