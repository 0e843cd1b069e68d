"""Makes arrays of what callers may pass in their place: lists, ranges, columns, and integers of other widths."""

import sys
from typing import Any, NamedTuple

import numpy as np

from hotrow.arrays import INDEX_DTYPES, Array, check_has_values, dtype_name, is_compiling, is_tensor
from hotrow.columns import ToFloats, ToIds, ToIntegers, is_column, read_column
from hotrow.cpu.runtime.pool import require_room

_OTHER_INTEGER_DTYPES = ("int8", "int16", "uint8", "uint16", "uint32", "uint64")


class Bags(NamedTuple):
    """A `DataLoader` turns a plain tuple into a list, which could be two bags. It leaves a named one as it is."""

    values: Array
    offsets: Array


def require_room_for_ids(name: str, count: int) -> None:
    """Before a copy by NumPy of a range or a broadcast array, which can be of any size."""
    if not is_compiling():
        require_room(8 * count, name)


def as_floats(name: str, values: Any) -> Array:
    """A list or a column of numbers, or of lists of them, as a float32 ndarray; anything else as it is."""
    if is_tensor(values) or not (isinstance(values, (list, tuple)) or is_column(values)):
        return values
    values, offsets = read_column(values, ToFloats(name, None))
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
    if is_tensor(given):
        return _widen_tensor(given, conversion), None
    if not (is_list or isinstance(given, np.ndarray) or is_column(given)):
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
