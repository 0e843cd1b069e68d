"""Argument checks shared by the facade. An array is an ndarray or a torch tensor; torch is never imported here."""

import math
import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any

FLOAT_DTYPES = ("float32", "bfloat16", "float16")
INDEX_DTYPES = ("int32", "int64")

_dtype_names: dict[Any, str] = {}


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def dtype_name(name: str, array: Array) -> str:
    """The dtype of the argument called `name`, spelled alike for both kinds: "float32", "int64"."""
    if isinstance(array, np.ndarray):
        # NumPy takes microseconds to spell a name.
        return _dtype_names.get(array.dtype) or _dtype_names.setdefault(array.dtype, array.dtype.name)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return "float32" if array.dtype is torch.float32 else str(array.dtype).removeprefix("torch.")
    raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {type(array).__name__}")


def check_float(name: str, array: Array) -> str:
    """Refuses anything but an array that we do arithmetic on, and returns its dtype's name."""
    torch = sys.modules.get("torch")
    if torch is not None and type(array) is torch.Tensor and array.dtype is torch.float32:
        return "float32"  # at once, since a small call takes only a microsecond or two
    dtype = dtype_name(name, array)
    if dtype not in FLOAT_DTYPES:
        cast = ".float()" if is_tensor(array) else ".astype(np.float32)"
        raise TypeError(f"{name} is {dtype}, but must be float32, bfloat16 or float16; cast it with {cast}")
    return dtype


def check_same_dtype(name: str, array: Array, other_name: str, other: Array) -> None:
    """`array` has passed `check_float`."""
    if array.dtype is getattr(other, "dtype", None) and (type(other) is type(array) or is_tensor(other)):
        return
    dtype, other_dtype = dtype_name(name, array), dtype_name(other_name, other)
    if dtype != other_dtype:
        raise TypeError(f"{name} is {dtype} and {other_name} is {other_dtype}; cast one to the dtype of the other")


def check_ndim(name: str, array: Array, layout: str) -> None:
    """Refuses an array that does not have the axes named in `layout`, such as "[B, F, D]"."""
    if array.ndim != layout.count(",") + 1:
        raise ValueError(f"{name} must have the shape {layout}, not {list(array.shape)}")


def as_indices(name: str, indices: Any, like: Array = None) -> Array:
    """Ids, offsets or lengths as a one-dimensional int32 or int64 array. Beside a tensor `like`, it is a tensor too."""
    if isinstance(indices, list | tuple | range):
        indices = np.asarray(indices) if len(indices) else np.empty(0, np.int64)
    dtype = dtype_name(name, indices)
    if dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must be int32 or int64, not {dtype}")
    if indices.ndim != 1:
        raise ValueError(f"{name} must have one axis, not the shape {list(indices.shape)}")
    if is_tensor(like) and not is_tensor(indices):
        return sys.modules["torch"].from_numpy(indices.astype(dtype)).to(like.device)
    return indices


def flatten_rows(array: Array) -> Array:
    """[..., N] -> [rows, N], even when either is 0."""
    return array if array.ndim == 2 else array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
