"""Argument checks shared by the facade. An array is an ndarray or a torch tensor; torch is never imported here."""

import math
import operator
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any

FLOAT_DTYPES = ("float32", "bfloat16", "float16")
LARGEST_FLOATS = {"float32": 2.0**128 - 2.0**104, "bfloat16": 2.0**128 - 2.0**120, "float16": 65504.0}
INDEX_DTYPES = ("int32", "int64")

_dtype_names: dict[Any, str] = {}


def loaded_torch() -> Any:
    """torch, or None if the program has not imported it, or another thread is still importing it."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "compiler") else None  # the last that it defines of what we use


def is_tensor(value: object) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.Tensor)


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    torch = loaded_torch()
    return torch is not None and torch.compiler.is_dynamo_compiling()


def dtype_name(name: str, array: Array) -> str:
    """The dtype of the argument called `name`, spelled alike for both kinds: "float32", "int64"."""
    if isinstance(array, np.ndarray):
        # NumPy takes microseconds to spell a name.
        return _dtype_names.get(array.dtype) or _dtype_names.setdefault(array.dtype, array.dtype.name)
    torch = loaded_torch()
    if torch is not None and isinstance(array, torch.Tensor):
        # The usual ones are spelled out, since a small call takes only a microsecond or two.
        if (dtype := array.dtype) is torch.float32:
            return "float32"
        if dtype is torch.int64:
            return "int64"
        return "bfloat16" if dtype is torch.bfloat16 else str(dtype).removeprefix("torch.")
    raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {type(array).__name__}")


def check_float(name: str, array: Array) -> str:
    """Refuses anything but an array that we do arithmetic on, and returns its dtype's name."""
    torch = loaded_torch()
    if torch is not None and isinstance(array, torch.Tensor) and array.dtype is torch.float32:
        return "float32"
    dtype = dtype_name(name, array)
    if dtype not in FLOAT_DTYPES:
        cast = ".float()" if is_tensor(array) else ".astype(np.float32)"
        raise TypeError(f"{name} is {dtype}, but must be float32, bfloat16 or float16; cast it with {cast}")
    return dtype


def check_index_dtype(name: str, array: Array) -> str:
    dtype = dtype_name(name, array)
    if dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must be int32 or int64, not {dtype}")
    return dtype


def check_same_dtype(name: str, array: Array, other_name: str, other: Array) -> None:
    """`array` has passed `check_float`."""
    if array.dtype is getattr(other, "dtype", None) and (type(other) is type(array) or is_tensor(other)):
        return
    dtype, other_dtype = dtype_name(name, array), dtype_name(other_name, other)
    if dtype != other_dtype:
        raise TypeError(f"{name} is {dtype} and {other_name} is {other_dtype}; cast one to the dtype of the other")


def check_ndim(name: str, array: Array, axes: str) -> None:
    """Refuses an array that does not have the `axes`, such as "[B, F, D]"."""
    if array.ndim != axes.count(",") + 1:
        raise ValueError(f"{name} must have the shape {axes}, not {list(array.shape)}")


def check_rows(name: str, array: Array) -> None:
    if not array.ndim:
        raise ValueError(f"{name} must have the shape [total, ...], not []")


def check_strided(name: str, array: Array) -> None:
    """For an array that torch reads before a back end does."""
    if is_tensor(array) and array.layout is not sys.modules["torch"].strided:
        raise TypeError(f"{name} must be a dense tensor, not of the layout {array.layout}")


def check_has_values(name: str, array: Array) -> None:
    check_strided(name, array)
    if getattr(array, "is_meta", False):
        raise ValueError(f"{name} is on the meta device, which holds no values")


def check_mapping(name: str, value: object, meaning: str) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping from {meaning}, not {type(value).__name__}")


def as_scalar(value: Any) -> Any:
    """The element of an array that has just one; anything else as it is. A traced number becomes a constant."""
    # torch.compile cannot trace a union of NumPy's types.
    if (isinstance(value, (np.generic, np.ndarray)) or is_tensor(value)) and math.prod(value.shape) == 1:
        value = value.item()
    if is_compiling() and isinstance(value, (int, float)):
        return sys.modules["torch"].fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def as_number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    value = as_scalar(value)
    if not isinstance(value, int) and (hasattr(value, "__len__") or not hasattr(type(value), "__float__")):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is too large for a float")
    return float(value)


def as_scale(scale: Any, operand: str) -> float:
    """The constant factor of a product with `operand`."""
    if is_tensor(scale) and scale.requires_grad:
        raise TypeError(f"scale is a constant, and would get no gradient; multiply {operand} by it instead")
    if not abs(scale := as_number("scale", scale)) <= LARGEST_FLOATS["float32"]:
        raise ValueError(f"scale must be finite in float32, not {scale}")
    return scale


def as_integer(name: str, value: Any) -> int:
    if type(value) is int:  # operator.index would make a traced one a constant
        return value
    if is_compiling() and isinstance(value, (np.generic, np.ndarray)):  # few releases of torch trace their __index__
        value = as_scalar(value)
    if not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def as_size(name: str, value: Any) -> int:
    """An integer that int64 holds, and that is not negative."""
    if not 0 <= (value := as_integer(name, value)) <= 2**63 - 1:
        raise ValueError(f"{name} must be from 0 to 2**63 - 1, not {value}")
    return value


def check_probability(name: str, value: Any) -> float:
    if not 0 <= (value := as_number(name, value)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return value


def flatten_rows(array: Array) -> Array:
    """[..., N] -> [rows, N], even when either is 0."""
    return array if array.ndim == 2 else array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
