"""The arguments of the jagged reductions."""


cdef struct Reduction:
    bint largest  # otherwise the sum
    bint mean  # whether a sum is divided by its number of rows, in place of `divisor`
    float divisor
    int dtype  # of the results
