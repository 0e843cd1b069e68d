"""Checked int64 copies of ids and their offsets: ndarrays, or tensors on a device if either is there."""

from typing import Any

from hotrow.arrays import Array
from hotrow.backend import CPU, backend_on
from hotrow.coercion import as_indices, as_integers
from hotrow.devices import on_device


def copy_checked(indices: Array, offsets: Array) -> tuple[Array, Array]:
    given = indices if on_device(indices) else offsets if on_device(offsets) else None
    return (CPU if given is None else backend_on(given.device)).snapshot_ids(indices, offsets)


def snapshot_ids(indices: Any, offsets: Any) -> tuple[Array, Array]:
    """The same, for whatever a caller passed."""
    offsets = as_integers("offsets", offsets)
    if not offsets.shape[0]:
        raise ValueError("offsets must have one more entry than there are bags, so they cannot be empty")
    return copy_checked(as_indices("indices", indices), offsets)
