"""The few things that the facade does to a table's arrays itself, for ndarrays and tensors on any device alike."""

import sys
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from hotrow.arrays import Array, is_tensor

_writable: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # tensors' memory, by id


def note_writable(view: Array) -> Array:
    """For a tensor that a caller gets, which may be a view of a table."""
    memory = view.untyped_storage()
    _writable[id(memory)] = memory
    return view


def writable_addresses() -> list[int]:
    """Where the memory of those that are still alive begins."""
    return [memory.data_ptr() for reference in _writable.valuerefs() if (memory := reference()) is not None]


@cache
def example_array(tensor: bool) -> Array:
    """Tells a back end which kind of array to return."""
    return sys.modules["torch"].empty(0, device="cpu") if tensor else np.empty(0)


def on_device(array: Array) -> bool:
    """Whether host code cannot read it."""
    return type(array) is not np.ndarray and is_tensor(array) and not array.is_cpu


def to_host(array: Array) -> Array:
    """An ndarray: the same memory, or a copy of a device's."""
    return array.numpy(force=True) if is_tensor(array) else array


def detached(array: Array) -> Array:
    """The same memory outside autograd: an ndarray, unless it is on a device."""
    return array.detach() if on_device(array) else to_host(array)


def as_tensor(array: Array) -> Array:
    return array if is_tensor(array) else sys.modules["torch"].from_numpy(array)


def copy_of(array: Array) -> Array:
    return array.clone() if is_tensor(array) else array.copy()


def beside(array: Array, other: Array) -> Array:
    """`array` in the kind of `other` and on its device."""
    if not is_tensor(other):
        return to_host(array)
    if not is_tensor(array):
        array = sys.modules["torch"].from_numpy(array if array.flags.writeable else array.copy())
    return array.to(other.device)


def concatenate(parts: Sequence[Array]) -> Array:
    """A tensor if any part is one, and on a device if any part is."""
    tensors = [part for part in parts if type(part) is not np.ndarray and is_tensor(part)]
    if not tensors:
        return np.concatenate(parts)
    leader = ([part for part in tensors if on_device(part)] or tensors)[0]
    torch = sys.modules["torch"]
    return torch.cat([torch.as_tensor(part).to(leader.device) for part in parts])
