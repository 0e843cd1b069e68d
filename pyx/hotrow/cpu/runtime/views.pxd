"""Descriptions of strided memory, which they do not own."""

from libc.stdint cimport int64_t


cdef enum:
    MAX_DIMS = 16

cdef struct View:
    char* data
    int dtype  # from dtypes.h
    int itemsize
    int ndim
    int64_t size
    int64_t shape[MAX_DIMS]
    int64_t strides[MAX_DIMS]  # in elements; may be zero or negative

cdef struct Matrix:
    char* data
    int dtype
    int itemsize
    int64_t rows
    int64_t cols
    int64_t row_stride  # in elements
    int64_t col_stride
