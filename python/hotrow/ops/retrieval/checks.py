"""The argument checks that the retrieval functions share."""

from typing import Any

from hotrow.arrays import Array, as_integer, as_scalar, check_float, check_ndim
from hotrow.ops.dense.packing import PackedWeight


def check_rows_and_items(rows_name: str, rows: Array, items_name: str, items: Array | PackedWeight) -> None:
    check_float(rows_name, rows)
    check_ndim(rows_name, rows, "[N, D]")
    if type(items) is not PackedWeight:
        check_float(items_name, items)
    if len(items.shape) != 2 or items.shape[1] != rows.shape[1]:
        raise ValueError(
            f"{items_name} must have the shape [V, {rows.shape[1]}] to match {rows_name}, not {list(items.shape)}"
        )


def as_int64(name: str, value: Any) -> int:
    value = as_integer(name, as_scalar(value))
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} does not fit in 64 bits")
    return value
