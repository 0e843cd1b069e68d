"""Checks ids and offsets on the device, and raises what the CPU back end raises, from the same call.

Each check is one wait for the device. Ids that are on the host are checked there, and cost none.
"""

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.cpu.embeddings import bounds as on_cpu
from hotrow.embeddings.query import Query
from hotrow.gpu.device import plain, runtime
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import LARGEST, on_host
from hotrow.gpu.queries import Staged
from hotrow.gpu.residence import announce, upload

__all__ = ["check_bounds", "find_bad_ids", "snapshot_ids"]

# As in bounds.cu.
VERDICT_WORDS = 3
POSITION_BITS = 40


def _new_verdict(beside: Tensor, extra_words: int = 0) -> Tensor:
    return beside.new_zeros(VERDICT_WORDS + extra_words, dtype=torch.int64)


def _refuse(rows: Array, total: int, offsets: Tensor, repair: bool) -> None:
    """The CPU's check stops at the rows or the offsets, so these ids are never read, and take no memory."""
    on_cpu.check_bounds(rows, np.zeros(total, np.int32), on_host(offsets).copy(), repair)
    raise ValueError("the offsets changed during the call")


def snapshot_ids(indices: Array, offsets: Array) -> tuple[Tensor, Tensor]:
    devices = {array.device for array in (indices, offsets) if isinstance(array, Tensor) and not array.is_cpu}
    if len(devices) > 1:
        raise ValueError(f"the ids are on {indices.device}, and the offsets on {offsets.device}")
    device = devices.pop() if devices else indices.device
    given = [upload(array, torch.int64, device) for array in (indices, offsets)]
    ids, bounds = (array.clone(memory_format=torch.contiguous_format) for array in given)
    verdict = _new_verdict(ids)
    kernels.check_arguments(None, bounds, len(ids), verdict)
    if verdict.tolist()[0]:  # from here on the copies are complete, for any stream
        _refuse(np.zeros(1, np.int64), len(ids), bounds, False)
    return ids, bounds


def find_bad_ids(query: Query, repaired: Array) -> tuple[int, int, int]:
    if isinstance(query.indices, np.ndarray):
        return on_cpu.find_bad_ids(Query(query.layout, query.features, query.indices, query.offsets), repaired)
    announce(runtime().current_stream(query.indices.device), query.indices, query.offsets)
    verdict = _new_verdict(query.indices, 2 * len(query.features))
    kernels.check_query(query.layout.specs, query.features, query.indices, query.offsets, False, verdict)
    if repaired is not None:
        kernels.check_query(query.layout.specs, query.features, repaired, query.offsets, True, verdict)
    words = on_host(verdict)
    query.staged = Staged(query.features, words[VERDICT_WORDS:].reshape(-1, 2))
    _, count, first = words[:VERDICT_WORDS].tolist()
    return (count, *divmod(~first, 1 << POSITION_BITS)) if count else (0, 0, 0)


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
    rows, ids, total = plain(upload(rows_per_table, torch.int64, indices.device)), plain(indices), len(indices)

    def judge() -> list[int]:
        verdict, bounds = _new_verdict(ids), plain(offsets)
        kernels.check_arguments(rows, bounds, total, verdict)
        kernels.check_ids(rows, ids, bounds, False, verdict)
        return verdict.tolist()

    bad_arguments, bad_ids, first = judge()
    bad_offsets = 0
    if bad_arguments:
        mendable = (len(offsets) > 1 or not total) and total <= LARGEST[offsets.dtype]
        if not (repair and mendable) or bool((rows < 0).any()):
            _refuse(on_host(rows), total, offsets, repair)
        bad_offsets = _repair_offsets(offsets, total)
        _, bad_ids, first = judge()
    if not bad_ids:
        return bad_offsets, 0, 0, 0, 0
    position, table_ends = ~first, on_host(offsets[:: (len(offsets) - 1) // len(rows)])[1:]
    value = int(ids[position])
    if repair:
        kernels.check_ids(rows, ids, plain(offsets), True, None)
        if ids is not indices:
            indices.copy_(ids)
    return bad_offsets, bad_ids, int(np.searchsorted(table_ends, position, side="right")), position, value
