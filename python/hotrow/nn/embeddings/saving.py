"""The tables' part of a `state_dict`, which holds the rows in every placement. See docs/checkpoints.md for the keys.

Plain arrays give views of themselves. A store's rows are copied to a file without a name, which the tensors map: they
take no memory that the system cannot drop, and the file is gone with the last of them.
"""

import json
import math
import os
import tempfile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured

from hotrow import torch_compat
from hotrow.arrays import Array
from hotrow.cpu.cache.waiting import WAITING
from hotrow.cpu.runtime.pool import require_room
from hotrow.devices import as_tensor, note_writable
from hotrow.nn.embeddings.overriding import call_plainly, name_of
from hotrow.progress import Progress
from hotrow.spec import QUANTIZED_DTYPES, Layout, Table
from hotrow.tables.embeddings import Embeddings
from hotrow.tables.records import counted, total_bytes
from hotrow.tables.storage.protocol import Storage

SHARD = "share"  # the key that says which rank's rows they are
STATE_KEYS = "optimizer_state", "ftrl_state"


class TableRows(NamedTuple):
    ids: Array  # None for all rows in order
    weights: Array  # uint8 [rows, bytes]
    state: Array
    times: Array = None  # for a table whose rows age


class StoredTensor(torch.Tensor):
    """One whose length may differ from that of the tensor saved under its key."""

    __torch_function__: Any = torch.nn.Parameter.__torch_function__
    __create_write_items__ = torch_compat.write_as_bytes

    def __get_tensor_shard__(self, index: object = None) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__get_tensor_shard__().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone().as_subclass(type(self))


class ShardTensor(StoredTensor):
    """It keeps one rank's rows from being saved as if they were the model."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call_plainly(function, *args, **kwargs or {})
        is_copy = name_of(function) in ("detach", "data", "clone", "contiguous", "cpu", "cuda", "to")
        return result.as_subclass(cls) if is_copy and isinstance(args[0], cls) else result

    def _refuse(self, *_: object) -> Any:
        raise RuntimeError(
            "this state_dict has only one rank's rows of the sharded tables. Call their save(directory) or "
            "checkpoint() on every rank, or give the state_dict to torch.distributed.checkpoint.save"
        )

    __reduce_ex__ = untyped_storage = _refuse  # type: ignore[assignment]


def state_key(layout: Layout, number: int) -> str:
    """FTRL's state has the shape of Adam's, so only its key keeps the one from loading as the other."""
    return "ftrl_state" if layout.state_kinds[number] == "Ftrl" else "optimizer_state"


def named_views(layout: Layout, number: int, weights: Array, state: Array) -> dict[str, torch.Tensor]:
    table, weights, state = layout.tables[number], as_tensor(weights), as_tensor(state)
    floats = state.view(torch.float32) if state.numel() else state.new_empty((len(state), state.shape[1] // 4)).float()
    if table.dtype in QUANTIZED_DTYPES:
        return {"codes": weights, "scale_and_bias": floats}
    dtype = getattr(torch, table.dtype)
    views = {"weight": weights.view(dtype)[:, : table.dim] if len(weights) else torch.empty(0, table.dim, dtype=dtype)}
    return views | ({state_key(layout, number): floats} if state.shape[1] else {})


def first_values_of(table: Table) -> dict[str, Any]:
    """What, with the seed, decides the rows that were never written."""
    return {"name": table.name, "init_range": table.absent_range}


def _as_bytes(value: Any) -> torch.Tensor:
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device="cpu")


def _scratch_arrays(storage: Storage, shapes: list[tuple[int, int]]) -> list[Array]:
    starts = np.cumsum([0, *(-(-math.prod(shape) // 64) * 64 for shape in shapes)]).tolist()
    if storage.path is None or not starts[-1]:
        require_room(starts[-1], "a state_dict of the tables")
        memory: Array = np.empty(starts[-1], np.uint8)
    else:
        with tempfile.TemporaryFile(dir=None if storage.read_only else storage.path) as file:
            os.posix_fallocate(file.fileno(), 0, starts[-1])  # or a full disk would kill the process
            memory = np.asarray(np.memmap(file, np.uint8, "r+"))
    return [memory[start:][: math.prod(shape)].reshape(shape) for start, shape in zip(starts, shapes, strict=False)]


def _copied_rows(storage: Storage, numbers: list[int], without_ids: bool) -> dict[int, TableRows]:
    """A table that has all its rows has them in order."""
    layout, counts = storage.layout, storage.count_rows()
    timed = {n: layout.tables[n].ages and storage.clock is not None for n in numbers}
    sizes = {n: (8, layout.weight_bytes[n], layout.state_bytes[n], 8 * timed[n]) for n in numbers}
    arrays = iter(_scratch_arrays(storage, [(counts[n], size) for n in numbers for size in sizes[n]]))
    rows, done = {}, dict.fromkeys(numbers, 0)
    for n in numbers:
        ids, weights, state, times = (next(arrays) for _ in sizes[n])
        times = times.reshape(-1).view(np.float64) if timed[n] else None
        rows[n] = TableRows(ids.reshape(-1).view(np.int64), weights, state, times)
    full = {n: counts[n] == layout.tables[n].rows for n in numbers}
    chunks = storage.scan() if len(numbers) == len(counts) else storage.scan_table(*numbers)
    with Progress("copying the rows for a state_dict", total_bytes(layout, counts)) as progress:
        for n, ids, records, times in counted(chunks, progress):
            places, its = ids if full[n] else slice(done[n], done[n] + len(ids)), rows[n]
            its.ids[places] = ids
            its.weights[places], its.state[places] = np.hsplit(records, [layout.weight_bytes[n]])
            if timed[n] and storage.clock:
                its.times[places] = storage.clock.time if times is None else times
            done[n] += len(ids)
    return {n: its._replace(ids=None) for n, its in rows.items()} if without_ids and all(full.values()) else rows


def saved_tensors(embeddings: Embeddings, table: int | None, all_written: bool) -> dict[str, torch.Tensor]:
    """Of one table, or of all. No other rank takes part."""
    (storage, shard), tables = embeddings._storage.local(), embeddings.tables
    numbers = list(range(len(tables))) if table is None else [table]
    with storage.exclusive(afresh=True):
        if arrays := storage.row_arrays():
            steps, rows = arrays.steps, {n: TableRows(None, arrays.weights[n], arrays.state[n]) for n in numbers}
            for n in numbers if shard else ():
                ids = arrays.ids(n)
                rows[n] = TableRows(ids, arrays.weights[n][: len(ids)], arrays.state[n][: len(ids)])
        else:
            steps, rows = np.array(storage.count_steps()), _copied_rows(storage, numbers, all_written and not shard)
        history = storage.history()
    tensors = {"steps": torch.from_numpy(steps if table is None else steps[table : table + 1])}
    if sparse := any(its.ids is not None for its in rows.values()):
        tensors["seed"] = _as_bytes(storage.layout.seed)
    if table is None and any(its.admit_after or its.ages for its in tables):
        tensors["clock"] = _as_bytes(history.clock)
    for n, (ids, weights, state, times) in rows.items():
        # Safetensors takes no view with gaps, and torch.save would keep what lies in them.
        views = named_views(storage.layout, n, weights, state)
        if sparse:
            views |= {"ids": torch.from_numpy(ids), "first_values": _as_bytes(first_values_of(tables[n]))}
        if tables[n].ages:
            views["times"] = torch.from_numpy(np.empty(0) if times is None else times)
        if tables[n].admit_after:
            entries = history.waiting.get(n, np.empty(0, WAITING))
            entries = entries[np.argsort(entries["id"])]
            views["waiting"] = torch.from_numpy(structured_to_unstructured(entries, np.int64).reshape(-1))
        start = f"{tables[n].name}." if table is None else ""
        tensors |= {start + name: note_writable(view.contiguous()) for name, view in views.items()}
    if sparse:
        tensors = {key: tensor.as_subclass(StoredTensor) for key, tensor in tensors.items()}
    if not shard:
        return tensors
    tensors[SHARD] = torch.tensor(shard, device="cpu").as_subclass(ShardTensor)
    return {f"rank-{shard[0]}.{key}": tensor for key, tensor in tensors.items()}
