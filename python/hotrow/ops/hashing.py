"""Raw values to ids."""

import math
import sys
from typing import Any

import numpy as np

from hotrow.arrays import Array, check_has_values, is_tensor, require_room_for_ids
from hotrow.cpu.embeddings.hashing import hash_integers, hash_objects
from hotrow.spec import MOST_ROWS, check_count


def hash_ids(values: Any, rows: int) -> Array:
    """int64 ids in [0, rows) for strings, bytes or integers, in the shape of `values`: a list, an array or a tensor.

    A value has the same id on every machine and in every release. None and masked values give -1, "no item".
    """
    rows = check_count("rows", rows, MOST_ROWS)
    if type(values) is list and (not values or type(values[0]) is str):
        return hash_objects(values.copy(), rows)
    if is_tensor(values):
        check_has_values("values", values)
        if values.is_floating_point():
            raise TypeError(f"hash_ids takes tensors of integers, not of {values.dtype}")
        return sys.modules["torch"].from_numpy(hash_ids(values.numpy(force=True), rows)).to(values.device)
    require_room_for_ids(
        "the ids", len(values) if isinstance(values, range) else math.prod(getattr(values, "shape", ()))
    )
    # As objects, so that NumPy does not spell a list's integers as strings, or round large ones to floats.
    array = values if isinstance(values, np.ndarray) else np.asarray(values, dtype=object)
    if array.dtype.kind in "iu" and not hasattr(array, "mask"):
        return hash_integers(np.require(array, np.int64, ["C", "ALIGNED"]), rows).reshape(array.shape)
    return hash_objects(array.ravel().tolist(), rows).reshape(array.shape)
