from libc.stdint cimport int64_t

from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    LONGEST_SHORT_ROW = 128  # up to here `multiply` beats the tiles, which cost more to set up
    TURNED_FLOATS = 16 * LONGEST_SHORT_ROW  # its scratch: one of the widest vectors for each number of a row
    FEW_ROWS = 6  # up to here it takes each pair on its own, which costs less than turning the rows

cdef struct Ahead:
    # Memory that the caller wants next, to be fetched into L2 behind the arithmetic.
    const char* start
    int64_t size

# Between a float32 square, whose side is padded to `stride`, a multiple of the vector width, and the elements below its
# diagonal, row after row.
cdef struct TriangleKernels:
    void (*gather)(const float* square, int64_t stride, int64_t side, char* pairs, int dtype) noexcept nogil
    # Those elements of X X^T at once, for float32 rows of `dim` numbers.
    void (*multiply)(const float* x, int64_t x_stride, int64_t side, int64_t dim, float* scratch,
                     float* pairs, Ahead ahead) noexcept nogil
    # Pair by pair, for rows of unit column stride: those elements, and the contiguous gradient of X from theirs.
    void (*multiply_few)(const Matrix* x, char* pairs) noexcept nogil
    void (*differentiate_few)(const Matrix* x, const char* pairs, char* out) noexcept nogil
    # The square becomes symmetric, with zeros on its diagonal.
    void (*spread)(const char* pairs, int dtype, int64_t side, float* square, int64_t stride) noexcept nogil
