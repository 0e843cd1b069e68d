from libc.stdint cimport int64_t


# Bytes of data cache for one core.
cdef int64_t l1_bytes, l2_bytes

# The table of function pointers that hotrow.cpu.kernels.<family> exports for the chosen instruction set.
cdef const void* load_kernels(str family) except NULL
