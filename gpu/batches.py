"""A batch's own copy of ids that are on the device: one launch and one wait, however many features it has."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.gpu.bounds import refuse_arguments
from hotrow.gpu.checks import raise_for_earlier_calls
from hotrow.gpu.device import Report
from hotrow.gpu.loader import kernels
from hotrow.gpu.table_streams import refuse_capture, upload
from hotrow.gpu.tensors import LARGEST_INDEX, plain

__all__ = ["join_features", "snapshot_ids"]


def _part(ids: Tensor, offsets: Tensor | None) -> tuple[int, ...]:
    """A `Part` of batches.cu."""
    bags = (0, 0, ids.shape[0]) if offsets is None else (offsets.data_ptr(), offsets.itemsize, offsets.numel() - 1)
    return ids.data_ptr(), ids.itemsize, ids.numel(), *bags


def _copies(launch: Callable[..., object], ids: int, bags: int, beside: Tensor, *given: Any) -> Any:
    """The ids and offsets, or None if any offsets are bad. The copies are complete, for any stream."""
    refuse_capture(beside)
    raise_for_earlier_calls(beside)  # a compiled step may make no other call outside its CUDA graphs
    copies = beside.new_empty(ids, dtype=torch.int64), beside.new_empty(bags + 1, dtype=torch.int64)
    report = Report(1, beside.device)
    launch(*given, *copies, report.address)
    return None if report.seal().read()[0] else copies


def _together(indices: Array, offsets: Array) -> list[Tensor]:
    devices = {array.device for array in (indices, offsets) if isinstance(array, Tensor) and not array.is_cpu}
    if len(devices) > 1:
        raise ValueError(f"the ids are on {indices.device}, and the offsets on {offsets.device}")
    device = devices.pop() if devices else indices.device
    return [
        array if isinstance(array, Tensor) and array.device == device else upload(array, torch.int64, device)
        for array in (indices, offsets)
    ]


def snapshot_ids(indices: Array, offsets: Array) -> tuple[Tensor, Tensor]:
    if not (type(indices) is type(offsets) is Tensor and indices.device == offsets.device):
        indices, offsets = _together(indices, offsets)
    ids, bounds, total = plain(indices), plain(offsets), indices.numel()
    copies = _copies(kernels.copy_ids, total, bounds.numel() - 1, ids, ids, bounds)
    return copies or refuse_arguments(np.zeros(1, np.int64), total, bounds, False)


def _is_ready(array: Any, device: torch.device, most_axes: int) -> bool:
    return (
        type(array) is Tensor
        and array.device == device
        and array.dtype in LARGEST_INDEX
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
    parts = np.array([_part(*pair) for pair in held], np.int64)
    joined = _copies(kernels.join_features, int(parts[:, 2].sum()), first_bag, held[0][0], parts)
    return joined and (*joined, bags, True)
