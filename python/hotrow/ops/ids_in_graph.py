"""`snapshot_ids` as a torch operator, for a batch that is made inside a `torch.compile` graph."""

from typing import Any

import torch
from torch import Tensor

from hotrow.devices import as_tensor
from hotrow.ops.ids import snapshot_ids
from hotrow.ops.library import host_operator, shapes_of


@host_operator("snapshot_ids(Tensor indices, Tensor offsets) -> (Tensor, Tensor)")
def _snapshot_ids(indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    indices, offsets = snapshot_ids(indices, offsets)
    return as_tensor(indices), as_tensor(offsets)


@shapes_of(_snapshot_ids)
def _(indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    leader = offsets if indices.is_cpu else indices  # both go to the GPU if either is there
    return leader.new_empty(indices.shape, dtype=torch.int64), leader.new_empty(offsets.shape, dtype=torch.int64)


def snapshot_in_graph(indices: Any, offsets: Any) -> tuple[Any, Any]:
    """A batch made in a graph may leave it, so it is checked and holds ndarrays like any other."""
    indices, offsets = _snapshot_ids(torch.as_tensor(indices), torch.as_tensor(offsets))
    return (indices.numpy(), offsets.numpy()) if indices.is_cpu else (indices, offsets)
