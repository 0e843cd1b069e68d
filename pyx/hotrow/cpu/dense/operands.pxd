"""What keeps the dense kernels in bounds when the facade is passed by, as in a traced graph or a backward pass."""

from hotrow.cpu.runtime.dtypes cimport INT32
from hotrow.cpu.runtime.views cimport View


cdef inline int check_operand(const View* operand, int fewest_axes, int most_axes) except -1:
    if operand.dtype >= INT32:
        raise TypeError("the operands must be float32, bfloat16 or float16")
    if not fewest_axes <= operand.ndim <= most_axes:
        raise ValueError(f"an operand has too {'few' if operand.ndim < fewest_axes else 'many'} axes: {operand.ndim}")
    return 0


cdef inline int check_same_dtype(int first, int second) except -1:
    if first != second:
        raise TypeError("the operands must have the same dtype")
    return 0


cdef inline int refuse_shapes(object first, object second) except -1:
    raise ValueError(f"operands of the shapes {list(first.shape)} and {list(second.shape)} do not go together")
