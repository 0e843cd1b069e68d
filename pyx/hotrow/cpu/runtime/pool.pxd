from libc.stdint cimport int64_t


# Uninitialized memory aligned to 64 bytes, or NULL. Neither needs the GIL.
cdef void* take(int64_t size) noexcept nogil
cdef void give_back(void* memory) noexcept nogil

# `take`, raising MemoryError.
cdef void* allocate(int64_t size) except NULL

# Zeroed huge pages outside the pool, for memory that lives long; NULL if refused. They cost nothing until touched.
cdef void* map_huge_pages(int64_t size) noexcept nogil
cdef void unmap_huge_pages(void* memory, int64_t size) noexcept nogil


cdef class Block:
    # Pool memory that goes back when the object dies: a call's scratch, or what an array is a view of.
    cdef char* data


cdef Block new_block(int64_t size)
