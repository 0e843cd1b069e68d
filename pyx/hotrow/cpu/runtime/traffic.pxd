"""Policy for drivers whose speed is that of memory."""

from libc.stdint cimport int64_t


cdef inline bint bypasses_caches(int64_t output_bytes) noexcept nogil:
    """Whether an output is so large that its reader would not find it in cache anyway."""
    return output_bytes >= 16 << 20
