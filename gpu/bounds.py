"""Checks ids and offsets on the device, and raises what the CPU back end raises, from the same call.

Each check is one wait for the device. Ids that are on the host are checked there, and cost none.
"""

from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.cpu.embeddings import bounds as on_cpu
from hotrow.devices import to_host
from hotrow.gpu.device import Report
from hotrow.gpu.loader import kernels
from hotrow.gpu.queries import DROP, FIND, NOTICE, REPAIR, inspect
from hotrow.gpu.table_streams import upload
from hotrow.gpu.tensors import LARGEST_INDEX, plain
from hotrow.spec import Query

__all__ = ["check_bounds", "find_bad_ids", "has_only_rows"]

# As in bounds.cu.
VERDICT_WORDS = 3
POSITION_BITS = 40


def _new_verdict(beside: Tensor) -> Tensor:
    return beside.new_zeros(VERDICT_WORDS, dtype=torch.int64)


def refuse_arguments(rows: Array, total: int, offsets: Tensor, repair: bool) -> NoReturn:
    """The CPU's check stops at the rows or the offsets, so these ids are never read, and take no memory."""
    on_cpu.check_bounds(rows, np.zeros(total, np.int32), to_host(offsets).copy(), repair)
    raise ValueError("the offsets changed during the call")


def find_bad_ids(query: Query, repaired: Array) -> tuple[int, int, int]:
    ids, offsets = query.indices, query.offsets
    if isinstance(ids, np.ndarray):
        return on_cpu.find_bad_ids(Query(query.layout, query.features, ids, offsets), repaired)
    query.on_device, any_bad = inspect(query)
    if not any_bad:
        return 0, 0, 0
    described = query.layout.specs, query.features
    kernels.check_query(*described, ids, offsets, FIND, False, verdict := _new_verdict(ids))
    if repaired is not None:
        kernels.check_query(*described, repaired, offsets, DROP, False, None)
    _, count, first = verdict.tolist()
    return count, *divmod(~first, 1 << POSITION_BITS)


def has_only_rows(query: Query) -> bool:
    """For ids on the device: whether none is bad, or even -1."""
    query.on_device, any_bad = inspect(query, only_rows=True)
    return not any_bad


def _repair_offsets(offsets: Tensor, total: int) -> int:
    """Makes them start at 0, rise and end at `total`, and returns how many changed."""
    mended = offsets.clamp(0, total)
    mended[0], mended[-1] = 0, total
    mended = mended.cummax(0).values
    faults = int((mended != offsets).sum())
    offsets.copy_(mended)
    return faults


def check_bounds(
    rows_per_table: Array, indices: Tensor, offsets: Tensor, repair: bool
) -> tuple[int, int, int, int, int]:
    device = indices.device
    rows, ids, total = plain(upload(rows_per_table, torch.int64, device)), plain(indices), indices.shape[0]
    report, bounds = Report(VERDICT_WORDS, device), plain(offsets)
    kernels.check_ids(rows, ids, bounds, NOTICE, report.address)
    kernels.check_arguments(rows, bounds, total, report.address)
    bad_arguments, bad_ids, _ = report.seal().read()
    if not (bad_arguments or bad_ids):
        return 0, 0, 0, 0, 0
    bad_offsets = 0
    if bad_arguments:
        mendable = (len(offsets) > 1 or not total) and total <= LARGEST_INDEX[offsets.dtype]
        if not (repair and mendable) or bool((rows < 0).any()):
            refuse_arguments(to_host(rows), total, offsets, repair)
        bad_offsets = _repair_offsets(offsets, total)
    kernels.check_ids(rows, ids, plain(offsets), FIND, verdict := _new_verdict(ids))
    _, bad_ids, first = verdict.tolist()
    if not bad_ids:
        return bad_offsets, 0, 0, 0, 0
    position, table_ends = ~first, to_host(offsets[:: (len(offsets) - 1) // len(rows)])[1:]
    value = int(ids[position])
    if repair:
        kernels.check_ids(rows, ids, plain(offsets), REPAIR, None)
        if ids is not indices:
            indices.copy_(ids)
    return bad_offsets, bad_ids, int(np.searchsorted(table_ends, position, side="right")), position, value
