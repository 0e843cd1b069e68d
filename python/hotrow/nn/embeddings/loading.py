"""Loads the tables' part of a `state_dict`, whichever placement saved it."""

from collections.abc import Iterator
from enum import Enum

import numpy as np
import torch

from hotrow.devices import to_host
from hotrow.nn.embeddings.saved_parts import Outcome, Part, Tensors, count_rows, read_parts
from hotrow.nn.embeddings.saving import SHARD, named_views, state_key
from hotrow.spec import Layout
from hotrow.store import Chunk
from hotrow.tables.embeddings import Embeddings
from hotrow.tables.history import History
from hotrow.tables.io import commits
from hotrow.tables.io.absent import AbsentRows
from hotrow.tables.records import counted, encode, row_ranges, total_bytes
from hotrow.tables.storage.protocol import RowArrays, Source, Storage

_CALL = "load_state_dict()"


class _Way(Enum):
    """All ranks take the last that any of them needs."""

    COPY = 0
    WRITE = 1
    NONE = 2


def _chunks(layout: Layout, table: int, tensors: Tensors) -> Iterator[Chunk]:
    size, weights = layout.weight_bytes[table], tensors["weight" if "weight" in tensors else "codes"]
    for start, end in row_ranges(layout, table, len(weights)):
        if "weight" in tensors:
            records = encode(layout, table, to_host(weights[start:end].float()))
        else:
            records = np.pad(to_host(weights[start:end]), [(0, 0), (0, layout.state_bytes[table])])
        if (state := tensors.get(state_key(layout, table), tensors.get("scale_and_bias"))) is not None:
            records[:, size:] = to_host(state[start:end].float().contiguous()).view(np.uint8)
        ids = to_host(tensors["ids"][start:end]) if "ids" in tensors else np.arange(start, end)
        yield Chunk(table, ids, records, to_host(tensors["times"][start:end].double()) if "times" in tensors else None)


def _copy_in_place(layout: Layout, arrays: RowArrays, part: Part) -> None:
    """The tensors may be views of these very arrays."""
    with arrays.access(), torch.no_grad():
        for n, tensors in part.tables.items():
            arrays.steps[n] = part.steps[n] * layout.trains[n]
            for field, own in named_views(layout, n, arrays.weights[n], arrays.state[n]).items():
                if field in tensors:
                    own[: len(tensors[field])].copy_(tensors[field])
                else:
                    own.zero_()
                if own.itemsize == 2:  # 16-bit tables saturate
                    own.clamp_(-torch.finfo(own.dtype).max, torch.finfo(own.dtype).max)


def _row_counts(layout: Layout, parts: list[Part]) -> list[int]:
    return [sum(count_rows(part.tables[n]) for part in parts if n in part.tables) for n in range(len(layout.tables))]


def _write(storage: Storage, parts: list[Part], seed: int, absent: AbsentRows) -> None:
    layout, numbers = storage.layout, list(parts[0].tables)
    whole, counts = len(numbers) == len(layout.tables), _row_counts(layout, parts)
    steps = [max(part.steps.get(n, 0) for part in parts) for n in range(len(layout.tables))]
    waiting = {n: np.concatenate([part.waiting[n] for part in parts if n in part.waiting]) for n in parts[0].waiting}

    def chunks() -> Iterator[Chunk]:
        yield from absent.chunks()
        for chunk in (chunk for n in numbers for part in parts for chunk in _chunks(layout, n, part.tables[n])):
            yield chunk if whole and parts[0].clock else chunk._replace(times=None)

    clock = parts[0].clock if parts[0].has_clock else storage.clock
    history, size = History(steps, seed, clock, waiting), total_bytes(layout, counts)
    tables = None if whole else numbers
    storage.replace(Source("a state_dict", history, tables, counts, size, lambda progress: counted(chunks(), progress)))


def _has_already(embeddings: Embeddings, parts: list[Part]) -> bool:
    with commits.on_all_rows(embeddings._storage, _CALL) as storage:
        only_own = len(parts) == 1 and parts[0].shard
        read, layout = (storage.local()[0] if only_own else storage).reader(), storage.layout
        given = (chunk for part in parts for n, its in part.tables.items() for chunk in _chunks(layout, n, its))
        same = all(np.array_equal(read(n, ids), records) for n, ids, records, _ in given)
        return all(storage.ranks.gather(_CALL, lambda: same))


def load_tensors(embeddings: Embeddings, table: int | None, given: Tensors, names: list[str]) -> Outcome:
    """Into one table, or into all. It loads the tables that are given, or none if any tensor is unfit.

    `names` are those of the saved tables in the order of their steps, or empty if that is not known.
    """
    layout, (local, own_shard) = embeddings._layout, embeddings._storage.local()
    if "checkpoint" in given:  # as 0.1.0 saved a store
        embeddings._restore(*given["checkpoint"].tolist())
        return Outcome([], [key for key in given if key != "checkpoint"], [])
    is_local = SHARD in given  # as 0.1.0 saved one rank's arrays
    parts, outcome = read_parts(layout, table, given, names, own_shard)
    if outcome.errors or not all(part.tables and part.tables.keys() == parts[0].tables.keys() for part in parts):
        if outcome.errors and not is_local:
            embeddings._storage.ranks.gather(_CALL, lambda: _Way.NONE.value)
        return outcome
    first, arrays, whole = parts[0], local.row_arrays(), len(parts[0].tables) == len(layout.tables)
    seed = first.seed if whole and first.seed is not None else layout.seed
    absent, way = AbsentRows(local, first.saved_as, _row_counts(layout, parts), first.seed or 0, seed), _Way.WRITE
    if arrays and len(parts) == 1 and first.shard == own_shard and _has_the_same_rows(arrays, first):
        way = _Way.COPY
    elif is_local:
        outcome.errors.append("these are one rank's plain arrays, which load only into the same")
    elif absent.refusal:
        outcome.errors.append(absent.refusal)
    way = _Way.NONE if outcome.errors else way
    if not is_local:
        way = _Way(max(embeddings._storage.ranks.gather(_CALL, lambda: way.value)))
    if way is _Way.NONE:
        if not outcome.errors:
            outcome.errors.append("another rank's tensors are unfit")
    elif arrays and way is _Way.COPY:
        _copy_in_place(layout, arrays, first)
    elif arrays or not embeddings.read_only:
        with commits.looking_back(embeddings._storage) as storage:
            _write(storage, parts, seed, absent)
    elif absent.tables or seed != layout.seed or not _has_already(embeddings, parts):
        outcome.errors.append(
            "these tables are read-only, and have other rows; leave out read_only, or call restore(id)"
        )
    return outcome


def _has_the_same_rows(arrays: RowArrays, part: Part) -> bool:
    """In the same order."""
    return all(
        np.array_equal(to_host(tensors["ids"]), arrays.ids(n))
        if "ids" in tensors
        else count_rows(tensors) == len(arrays.weights[n])
        for n, tensors in part.tables.items()
    )
