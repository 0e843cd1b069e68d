"""A whole table as a differentiable tensor, for tied weights.

While a gradient is recorded, float32 arrays on the CPU lend their own memory. If the tensor, or one that autograd
saved, is still there when they next change, it gets a copy first. So it keeps its values, and a usual step copies
nothing.
"""

from typing import Any

import numpy as np
import torch

from hotrow import torch_compat
from hotrow.devices import writable_addresses
from hotrow.nn.embeddings.lookup import look_up
from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.tables.resolver import rows_query


def _replace_by_copy(memory: Any) -> None:
    memory.lent = memory.clone()  # after the swap it holds the table's, which an ndarray may still point to
    torch_compat.swap_memory(memory, memory.lent)


def _borrow(pending: PendingGradient, table: int) -> torch.Tensor | None:
    embeddings = pending.embeddings
    if pending.sharded or embeddings.device != "cpu" or embeddings.tables[table].dtype != "float32":
        return None
    if (arrays := embeddings._storage.row_arrays()) is None or not torch_compat.can_swap_memory():
        return None
    rows = torch.from_numpy(arrays.weights[table].view(np.float32))
    if rows.data_ptr() in writable_addresses():  # a write through such a view takes no lock
        return None
    arrays.before_next_write(rows.untyped_storage(), _replace_by_copy)
    return rows


def whole_table(pending: PendingGradient, anchor: Any, table: int) -> torch.Tensor:
    embeddings, count = pending.embeddings, pending.embeddings.tables[table].rows
    if not pending.is_recording() or (borrowed := _borrow(pending, table)) is None:
        return look_up(pending, anchor, embeddings._resolve_rows(table, range(count)), None, True)
    return look_up(pending, anchor, rows_query(embeddings._layout, table, np.arange(count)), None, True, rows=borrowed)
