"""Raw values to ids."""

import math
import sys
from typing import Any

import numpy as np

from hotrow.arrays import Array, check_has_values, is_tensor
from hotrow.coercion import Bags, require_room_for_ids
from hotrow.columns import Conversion, Text, Vector, is_column, read_column
from hotrow.cpu.embeddings.hashing import hash_integers, hash_objects, hash_padded_text, hash_text
from hotrow.spec import MOST_ROWS, check_count

_MOST_PADDED_BYTES = 256  # one long text pads all of an ndarray's. Beyond this, an object for each costs less


class _ToHashes(Conversion):
    def __init__(self, rows: int) -> None:
        super().__init__("values")
        self._rows = rows

    def of_integers(self, values: Vector) -> Vector:
        return hash_integers(np.require(values, np.int64, ["C", "ALIGNED"]), self._rows)

    def of_objects(self, values: list[Any]) -> Vector:
        return hash_objects(values, self._rows, self.whole_number)

    def of_text(self, text: Text, codes: Vector | None = None) -> Vector:
        return hash_text(*text, codes, self._rows)

    def of_other_dtype(self, values: Vector) -> Vector:
        if values.dtype.kind in "SU" and values.itemsize <= _MOST_PADDED_BYTES:
            return hash_padded_text(np.require(values, values.dtype.newbyteorder("="), ["C", "ALIGNED"]), self._rows)
        return self.of_integers(values) if values.dtype.kind == "b" else self.of_objects(values.tolist())

    def refusal(self, kind: str) -> TypeError:
        return TypeError(f"hash_ids takes strings, bytes, whole numbers and None, not {kind}")


def hash_ids(values: Any, rows: int) -> Array:
    """Turns strings, bytes or whole numbers into int64 ids from 0 to `rows - 1`.

    `values` is a list, an array or a column of a data frame, and the ids have its shape. A column of lists, or a list
    of lists that differ in length, gives the tuple `(values, offsets)` that `Batch.from_dict` takes. A missing value,
    such as None, gives -1.

    A value has the same id on every machine and in every release. Different values may get the same id, less often the
    larger `rows` is.
    """
    hashes = _ToHashes(check_count("rows", rows, MOST_ROWS))
    # The two usual cases skip `read_column`, which takes longer than hashing a small request.
    if type(values) is list and (not values or type(values[0]) is str):
        return hashes.of_objects(values.copy())
    if type(values) is np.ndarray and values.dtype.kind in "iu":
        require_room_for_ids("the ids", values.size)
        return hashes.of_integers(values).reshape(values.shape)
    if is_tensor(values):
        check_has_values("values", values)
        if values.is_floating_point() and values.itemsize < 4:
            raise TypeError(f"hash_ids takes no tensors of {values.dtype}, which rounds all but small integers")
        return sys.modules["torch"].from_numpy(hash_ids(values.numpy(force=True), rows)).to(values.device)
    if not (isinstance(values, np.ndarray) or is_column(values)):
        values = _as_objects(values)
    ids, offsets = read_column(values, hashes)
    return ids if offsets is None else Bags(ids, offsets)


def _as_objects(values: Any) -> Vector:
    """So that NumPy does not spell a list's integers as strings, or round large ones to floats."""
    count = len(values) if isinstance(values, range) else math.prod(getattr(values, "shape", ()))
    require_room_for_ids("the ids", count)
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], np.ndarray):  # NumPy would drop masks
        values = [row.tolist() if isinstance(row, np.ma.MaskedArray) else row for row in values]
    try:
        return np.asarray(values, dtype=object)
    except ValueError:
        raise ValueError("values has entries with different numbers of axes, or of different shapes") from None
