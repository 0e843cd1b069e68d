"""Argument checks shared by the facade. An array is an ndarray or a torch tensor; torch is never imported here."""

import math
import operator
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hotrow.columns import ToFloats, ToIds, ToIntegers, is_column, read_column, read_list
from hotrow.cpu.runtime.pool import require_room

Array: TypeAlias = Any

FLOAT_DTYPES = ("float32", "bfloat16", "float16")
LARGEST_FLOATS = {"float32": 2.0**128 - 2.0**104, "bfloat16": 2.0**128 - 2.0**120, "float16": 65504.0}
INDEX_DTYPES = ("int32", "int64")

_OTHER_INTEGER_DTYPES = ("int8", "int16", "uint8", "uint16", "uint32", "uint64")

_dtype_names: dict[Any, str] = {}


class Bags(NamedTuple):
    """A `DataLoader` turns a plain tuple into a list, which could be two bags. It leaves a named one as it is."""

    values: Array
    offsets: Array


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


def require_room_for_ids(name: str, count: int) -> None:
    """Before a copy by NumPy of a range or a broadcast array, which can be of any size."""
    if not is_compiling():
        require_room(8 * count, name)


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


def as_floats(name: str, values: Any) -> Array:
    """A list or a column of numbers, or of lists of them, as a float32 ndarray; anything else as it is."""
    if not isinstance(values, (list, tuple)) and (is_tensor(values) or not is_column(values)):
        return values
    read = read_list if isinstance(values, (list, tuple)) else read_column
    values, offsets = read(values, ToFloats(name, None))
    return values if offsets is None else as_matrix(name, values, offsets)


def as_matrix(name: str, values: Array, offsets: Array, empty: int | None = None) -> Array:
    """Bags of one length as rows. With `empty`, an empty bag is a row of that."""
    lengths = np.diff(offsets)
    width = int(lengths.max(initial=0))
    if (filled := lengths == width).all():
        return values.reshape(len(lengths), width)
    if empty is None or lengths[~filled].any():
        raise ValueError(f"{name} has entries of different lengths")
    rows = np.full((len(lengths), width), empty, values.dtype)
    rows[filled] = values.reshape(-1, width)
    return rows


def _widen_tensor(tensor: Array, conversion: ToIds) -> Array:
    if (dtype := dtype_name(conversion.name, tensor)) not in _OTHER_INTEGER_DTYPES:
        raise conversion.refusal(dtype)
    check_has_values(conversion.name, tensor)
    require_room_for_ids(conversion.name, tensor.numel())
    if dtype != "uint64":
        return tensor.long()
    if tensor.is_cpu and not is_compiling():
        return sys.modules["torch"].from_numpy(read_column(tensor.numpy(force=True), conversion)[0])
    # Without waiting for the values: those that int64 cannot hold become a number that no table has as an id.
    return tensor.long().masked_fill(tensor.long() < 0, 2**63 - 1)


def read_ids(name: str, given: Any, missing: int | None = -1) -> tuple[Array, Array | None]:
    """An int32 or int64 array in the shape of `given`, and the offsets of its bags if it holds lists.

    It may be the caller's memory. A missing list is empty. A missing id becomes `missing`, or is refused if that is
    None.
    """
    is_list = isinstance(given, (list, tuple, range))
    if not is_list and (type(given) is np.ndarray or is_tensor(given)) and dtype_name(name, given) in INDEX_DTYPES:
        return given, None
    if isinstance(given, range):
        require_room_for_ids(name, len(given))
        if max(abs(given.start), abs(given.stop), abs(given.step)) < 2**53:
            return np.arange(given.start, given.stop, given.step), None  # without a Python int for each
    conversion = ToIntegers(name, None) if missing is None else ToIds(name, missing)
    if is_list:
        return read_list(given, conversion)
    if is_tensor(given):
        return _widen_tensor(given, conversion), None
    if not (isinstance(given, np.ndarray) or is_column(given)):
        raise TypeError(f"{name} must be a list, a NumPy array, a torch tensor or a column, not {type(given).__name__}")
    return read_column(given, conversion)


def in_kind_of(like: Array, array: Array) -> Array:
    """Beside a tensor `like`, an ndarray becomes a tensor too."""
    if is_tensor(like) and not is_tensor(array):
        return sys.modules["torch"].from_numpy(array.astype(array.dtype.newbyteorder("="))).to(like.device)
    return array


def as_traced_tensor(given: Any, like: Array) -> Any:
    """For a list or an ndarray beside a tensor, under torch.compile, which cannot read an ndarray's dtype."""
    if isinstance(given, (list, tuple, range, np.ndarray)) and is_compiling() and is_tensor(like):
        torch = sys.modules["torch"]
        return torch.as_tensor(given, dtype=None if len(given) else torch.int64, device=like.device)
    return given


def is_ready_beside(like: Array, ids: Any) -> bool:
    """The usual case, told quickly: int32 or int64, and of the same kind as `like`."""
    return (
        type(ids) is type(like)
        and (type(ids) is np.ndarray or is_tensor(ids))
        and dtype_name("ids", ids) in INDEX_DTYPES
    )


def as_indices(name: str, indices: Any, like: Array = None, missing: int | None = -1) -> Array:
    """Ids as a one-dimensional int32 or int64 array. Beside a tensor `like`, it is a tensor too."""
    if is_ready_beside(like, indices) and indices.ndim == 1:
        return indices
    indices, offsets = read_ids(name, indices if like is None else as_traced_tensor(indices, like), missing)
    if offsets is not None:
        raise ValueError(f"{name} must have one axis, but it holds lists")
    if indices.ndim != 1:
        raise ValueError(f"{name} must have one axis, not the shape {list(indices.shape)}")
    return indices if like is None else in_kind_of(like, indices)


def as_integers(name: str, values: Any, like: Array = None) -> Array:
    """The same for offsets, lengths and times, of which none may be missing."""
    return as_indices(name, values, like, None)


def flatten_rows(array: Array) -> Array:
    """[..., N] -> [rows, N], even when either is 0."""
    return array if array.ndim == 2 else array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
