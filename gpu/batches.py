"""A batch's own copy of ids that are on the device: one launch and one wait, however many features it has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.gpu.bounds import refuse_arguments
from hotrow.gpu.device import Report, plain
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import LARGEST
from hotrow.gpu.table_streams import upload

__all__ = ["join_features", "snapshot_ids"]


def _part(ids: Tensor, offsets: Tensor | None) -> tuple[int, ...]:
    """A `Part` of batches.cu."""
    bags = (0, 0, ids.shape[0]) if offsets is None else (offsets.data_ptr(), offsets.itemsize, offsets.numel() - 1)
    return ids.data_ptr(), ids.itemsize, ids.numel(), *bags


def _join(parts: list[tuple[int, ...]], device: torch.device) -> tuple[Tensor, Tensor] | None:
    """None if any offsets are bad. Otherwise the copies are complete, for any stream."""
    ids = torch.empty(sum(part[2] for part in parts), dtype=torch.int64, device=device)
    offsets, report = ids.new_empty(sum(part[5] for part in parts) + 1), Report(1, device)
    kernels.join_features(np.array(parts, np.int64), ids, offsets, report.address)
    return None if report.seal().read()[0] else (ids, offsets)


def snapshot_ids(indices: Array, offsets: Array) -> tuple[Tensor, Tensor]:
    devices = {array.device for array in (indices, offsets) if isinstance(array, Tensor) and not array.is_cpu}
    if len(devices) > 1:
        raise ValueError(f"the ids are on {indices.device}, and the offsets on {offsets.device}")
    device = devices.pop() if devices else indices.device
    ids, bounds = (
        plain(array if isinstance(array, Tensor) and array.device == device else upload(array, torch.int64, device))
        for array in (indices, offsets)
    )
    return _join([_part(ids, bounds)], device) or refuse_arguments(np.zeros(1, np.int64), len(ids), bounds, False)


def _is_ready(array: Any, device: torch.device, most_axes: int) -> bool:
    return (
        type(array) is Tensor
        and array.device == device
        and array.dtype in LARGEST
        and array.layout is torch.strided
        and 0 < array.ndim <= most_axes
        and not array.is_neg()
    )


def join_features(
    features: Mapping[str, Any], device: torch.device
) -> tuple[Tensor, Tensor, dict[str, tuple[int, int]], bool] | None:
    """As the CPU's, for tensors on `device`. None leaves any other form, and any fault, to the facade."""
    held, bags, first_bag = [], {}, 0
    for name, given in features.items():
        if type(given) is tuple and len(given) == 2 and all(_is_ready(each, device, 1) for each in given):
            held.append((given[0].contiguous(), given[1].contiguous()))
            count = given[1].numel() - 1
        elif _is_ready(given, device, 2):
            held.append((given.contiguous(), None))
            count = given.shape[0]
        else:
            return None
        if type(name) is not str or count < 0:
            return None
        bags[name], first_bag = (first_bag, count), first_bag + count
    joined = _join([_part(*pair) for pair in held], device)
    return joined and (*joined, bags, True)
