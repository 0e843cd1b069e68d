"""The bounds check as a function of its own, and the words in which every check reports a bad id."""

import warnings
from typing import Any

import numpy as np

from hotrow.arrays import Array, check_index_dtype, is_tensor
from hotrow.backend import CPU, backend_for
from hotrow.coercion import as_indices, as_integers
from hotrow.columns import is_column
from hotrow.cpu.embeddings.batches import are_host_indices
from hotrow.devices import to_host

MODES = ("fatal", "warning", "ignore")


def check_mode(name: str, mode: str) -> str:
    if mode not in MODES:
        raise ValueError(f"{name} must be 'fatal', 'warning' or 'ignore', not {mode!r}")
    return mode


def bag_at(offsets: Array, position: int) -> int:
    return int(np.searchsorted(to_host(offsets), position, side="right")) - 1


def describe_bad_ids(count: int, value: int, rows: int, table: str, where: str) -> str:
    others = f"; {count - 1:,} more ids are bad" if count > 1 else ""
    return f"id {int(value)} is out of range for table {table}, which has {rows} rows, in {where}{others}"


def _check_repairable(name: str, array: Any) -> None:
    if not is_tensor(array) and (not isinstance(array, np.ndarray) or is_column(array)):
        raise TypeError(f"{name} must be an array or a tensor to be repaired in place, not a {type(array).__name__}")
    check_index_dtype(name, array)  # any other would be repaired in a copy
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{name} is read-only, so it cannot be repaired in place")


def bounds_check_indices(rows_per_table: Any, indices: Array, offsets: Array, mode: str = "fatal") -> int:
    """Checks the raw arrays of a batch, and returns how many ids and offsets are bad.

    Lookups check their batches themselves, so you need this only for arrays that go elsewhere. The id -1 is never bad.

    Args:
        rows_per_table: Each table's number of rows. The batch has one feature for each table.
        indices: The ids, feature after feature, as `Batch` takes them.
        offsets: Where each bag starts, and where the last one ends.
        mode: "fatal" raises at the first fault, and changes nothing. "ignore" repairs both arrays in place: a bad id
            becomes 0, and the offsets are clamped until they rise from 0 to the number of ids. "warning" repairs them
            too, and gives a RuntimeWarning.

    Raises:
        IndexError: An id is out of range, and `mode` is "fatal".
        ValueError: An offset is out of order or out of range, and `mode` is "fatal".
    """
    repair = check_mode("mode", mode) != "fatal"
    if repair:
        _check_repairable("indices", indices)
        _check_repairable("offsets", offsets)
    if not (on_host := are_host_indices(rows_per_table, indices, offsets)):
        indices = as_indices("indices", indices)
        offsets = as_integers("offsets", offsets, None if isinstance(offsets, np.ndarray) else indices)
        rows_per_table = as_integers("rows_per_table", rows_per_table)
    tables, bags = rows_per_table.shape[0], offsets.shape[0] - 1
    if bags < 0 or (bags % tables if tables else bags):
        raise ValueError(f"offsets must have tables * batch size + 1 entries, not {bags + 1} for {tables} tables")
    backend = CPU if on_host else backend_for((indices, offsets))
    bad_offsets, bad_ids, table, position, value = backend.check_bounds(rows_per_table, indices, offsets, repair)
    if mode != "ignore" and (bad_offsets or bad_ids):
        faults = [f"{bad_offsets:,} offsets were out of order or out of range"] if bad_offsets else []
        if bad_ids:
            sample = f"sample {bag_at(offsets, position) % (bags // tables)}"
            faults.append(describe_bad_ids(bad_ids, value, int(rows_per_table[table]), str(table), sample))
        if not repair:
            raise IndexError(faults[0])
        warnings.warn("; ".join(faults), RuntimeWarning, stacklevel=2)
    return bad_offsets + bad_ids
