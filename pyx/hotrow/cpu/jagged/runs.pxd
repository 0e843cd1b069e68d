from libc.stdint cimport int64_t

from hotrow.cpu.kernels.jagged cimport Kernels, Runs
from hotrow.cpu.runtime.views cimport View


cdef const Kernels* kernels

# Describes jagged values, [total, ...], made contiguous; sets `row_bytes`; and returns what owns them.
cdef object jagged_values(object values, View* out, int64_t* row_bytes)

# A new array like `like`, with the `leading` extents and then the axes of `trailing` from `first_axis` on.
cdef object empty_with(object like, list leading, const View* trailing, int first_axis, char** data)

# Writes an output of `count` runs, whose longest has `longest` rows. `padding` is one element, or None for zeros.
cdef int write_all(Runs* runs, int64_t count, int64_t longest, object padding) except -1
