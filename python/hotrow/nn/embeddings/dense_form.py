"""The dense tensor that an anchor or its gradient stands for: one table as a matrix, or several end to end."""

import math
from typing import Any

import torch

from hotrow.nn.embeddings.overriding import Function, name_of
from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.nn.embeddings.read_only_copy import read_only

_LARGEST_DENSE_CONSTANT = 1 << 22


def shaped_like(pending: PendingGradient, dtype: torch.dtype) -> torch.Tensor:
    """Without values. The anchor of several tables has no shape to take but its own."""
    if pending.table is None:
        return torch.empty(1, dtype=dtype, device="meta")
    table = pending.embeddings.tables[pending.table]
    return torch.empty(table.rows, table.dim, dtype=dtype, device="meta")


def _in_memory(pending: PendingGradient) -> bool:
    return not pending.sharded and pending.embeddings._storage.local()[0].scans_in_place


def make_like(pending: PendingGradient, dtype: torch.dtype, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function such as `zeros_like` or `new_ones`, as on a tensor of that shape and this dtype."""
    one, shape = torch.empty((), dtype=dtype, device=pending.device), shaped_like(pending, dtype).shape
    constant = name_of(function) in ("zeros_like", "ones_like", "full_like")
    if constant and not _in_memory(pending) and shape.numel() > _LARGEST_DENSE_CONSTANT:
        return read_only(function(one, *args, **kwargs).expand(shape))  # optimizers ask for one for each parameter
    if not constant and pending.table is None and _in_memory(pending):  # one random number must not go to every row
        shape = torch.Size([sum(table.rows * table.dim for table in pending.embeddings.tables)])
    return function(one.expand(shape), *args, **kwargs)


def table_numbers(pending: PendingGradient, action: str) -> list[int]:
    """Those that stand behind an anchor, for work on every one of their rows."""
    if pending.table is not None:
        return [pending.table]
    if not _in_memory(pending):
        raise RuntimeError(
            f"{action} would take every row of {pending.embeddings}, which are not all in this process's memory. Leave "
            "hr.nn.table_parameters(model) out of it, and use read_rows, write_rows or the optimizer's weight_decay"
        )
    return list(range(len(pending.embeddings.tables)))


def joined(pending: PendingGradient, tables: list[torch.Tensor]) -> torch.Tensor:
    return tables[0] if pending.table is not None else torch.cat([table.reshape(-1) for table in tables])


def split(pending: PendingGradient, values: torch.Tensor) -> dict[int, torch.Tensor]:
    """The inverse of `joined`, by table."""
    tables = pending.embeddings.tables
    shapes = {n: (tables[n].rows, tables[n].dim) for n in table_numbers(pending, "setting it")}
    if values.numel() != sum(sizes := list(map(math.prod, shapes.values()))):
        raise ValueError(
            f"the tables' parameter stands for {sum(sizes):,} numbers, not for {values.numel():,}; to resize a table, "
            "do so before hr.optimize"
        )
    return {n: part.view(shapes[n]) for n, part in zip(shapes, values.reshape(-1).split(sizes), strict=True)}
