"""Loads the tables' part of a `state_dict`, whichever placement saved it."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.recfunctions import unstructured_to_structured

from hotrow.arrays import Array
from hotrow.cpu.cache.waiting import AGES, WAITING
from hotrow.devices import to_host
from hotrow.nn.embeddings.saving import SHARD, STATE_KEYS, named_views, state_key
from hotrow.spec import QUANTIZED_DTYPES, Layout, Table
from hotrow.store import Chunk
from hotrow.tables.embeddings import Embeddings
from hotrow.tables.history import Clock, History, check_time
from hotrow.tables.io import commits
from hotrow.tables.io.absent import AbsentRows
from hotrow.tables.records import counted, encode, row_ranges, total_bytes
from hotrow.tables.storage.protocol import RowArrays, Source, Storage

Tensors = dict[str, Any]
_CALL = "load_state_dict()"


class _Way(Enum):
    """All ranks take the last that any of them needs."""

    COPY = 0
    WRITE = 1
    NONE = 2


class Outcome(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    errors: list[str]


class Part(NamedTuple):
    """What one process saved."""

    tables: dict[int, Tensors]  # by number, those that have weights
    saved_as: dict[int, Table]  # where some rows may be left out: the table whose first values they had
    steps: dict[int, int]
    seed: int | None
    shard: list[int]
    clock: Clock | None
    has_clock: bool  # even if it was never set; tables whose rows do not age save none
    waiting: dict[int, Array]


def _from_bytes(tensor: torch.Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))


def _waiting(triples: torch.Tensor, rows: int) -> Array:
    """None if they are unfit."""
    if triples.dtype != torch.int64 or len(triples) % 3:
        return None
    fields = to_host(triples).reshape(-1, 3)
    return (
        unstructured_to_structured(fields, WAITING) if ((fields >= 0) & (fields < [rows, 2**32, AGES])).all() else None
    )


def _whose(shard: list[int]) -> str:
    return f"rank {shard[0]} of {shard[1]}" if shard else "unsharded tables"


def _parts_to_load(given: Tensors, own_shard: list[int], outcome: Outcome) -> list[str]:
    """The starts of their keys: those of all ranks if all are there, and otherwise this rank's."""
    shards = {
        key.removesuffix(SHARD): given[key].tolist() for key in given if re.fullmatch(rf"(rank-\d+\.)?{SHARD}", key)
    }
    if not shards or ("" not in shards and all(shard[1] == len(shards) for shard in shards.values())):
        return list(shards) or [""]
    if not (own := [start for start, shard in shards.items() if shard == own_shard]):
        outcome.errors.append(
            f"the rows are those of {_whose(next(iter(shards.values())))}, and not of {_whose(own_shard)}; load the "
            "state_dicts of all ranks as one, or use save(directory) and load(directory)"
        )
    return own


def _take_part(
    layout: Layout, table: int | None, given: Tensors, names: list[str], start: str, outcome: Outcome
) -> Part:
    """Takes its keys out of `given`, and checks their tensors."""

    def take(key: str, shape: tuple[int, ...] | None, required: bool) -> Any:
        if (tensor := given.pop(start + key, None)) is None:
            outcome.missing.extend([start + key] * required)
        elif (
            not isinstance(tensor, torch.Tensor)
            or tensor.is_meta
            or tuple(tensor.shape) != (shape or (tensor.numel(),))
        ):
            found = list(getattr(tensor, "shape", ()))
            outcome.errors.append(f"{start}{key} must be a tensor of the shape {list(shape or ['n'])}, not {found}")
            return None
        return None if tensor is None else tensor.detach()

    numbers = range(len(layout.tables)) if table is None else [table]
    steps, seed, shard = (
        take("steps", (len(names or numbers),), table is None),
        take("seed", None, False),
        take(SHARD, None, False),
    )
    tables, saved_as, waiting, clock = {}, {}, {}, take("clock", None, False)
    for n in numbers:
        described, name = layout.tables[n], f"{layout.tables[n].name}." if table is None else ""
        ids, first_values = take(name + "ids", None, False), take(name + "first_values", None, False)
        if ids is not None and (
            ids.dtype != torch.int64 or (len(ids) and not 0 <= ids.min() <= ids.max() < described.rows)
        ):
            outcome.errors.append(f"{start}{name}ids must be int64 ids below {described.rows}")
        rows = described.rows if ids is None else len(ids)
        if shard is not None and ids is None:  # as 0.1.0 saved a shard, which only the same arrays take
            rows = len(given.get(f"{start}{name}{'codes' if described.dtype in QUANTIZED_DTYPES else 'weight'}", ()))
        one_row = (np.zeros((1, size), np.uint8) for size in (layout.weight_bytes[n], layout.state_bytes[n]))
        optional = () if layout.trains[n] else STATE_KEYS  # so that rows load for serving, with or without their state
        fields = {
            field: take(
                name + field, (rows, view.shape[1]), field not in optional and (table is None or field == "weight")
            )
            for field, view in named_views(layout, n, *one_row).items()
        }
        for key in optional:
            given.pop(start + name + key, None)
        times, counts = take(name + "times", None, False), take(name + "waiting", None, False)
        if times is not None and len(times) and not (len(times) == rows and times.isfinite().all()):
            outcome.errors.append(f"{start}{name}times must have a finite time for each row")
        if counts is not None and (entries := _waiting(counts, described.rows)) is not None:
            waiting[n] = entries
        elif counts is not None:
            outcome.errors.append(f"{start}{name}waiting must hold int64 triples of an id, its count and its age")
        if all(tensor is not None for field, tensor in fields.items() if field not in STATE_KEYS):
            fields |= {"ids": ids, "times": times if times is not None and len(times) else None}
            tables[n] = {field: tensor for field, tensor in fields.items() if tensor is not None}
            if first_values is not None:
                saved_as[n] = dataclasses.replace(described, admit_after=None, **_from_bytes(first_values))
    in_order = [] if steps is None else steps.tolist()
    by_name = dict(zip(names, in_order, strict=False))
    by_position = in_order if len(in_order) == len(numbers) else [0] * len(numbers)  # as 0.1.0 saved, or renamed since
    steps = {n: by_name.get(layout.tables[n].name, count) for n, count in zip(numbers, by_position, strict=True)}
    has_clock = clock is not None
    seed, clock = (None if each is None else _from_bytes(each) for each in (seed, clock))
    shard = [] if shard is None else shard.tolist()
    return Part(tables, saved_as, steps, seed, shard, clock and Clock(*map(check_time, clock)), has_clock, waiting)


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
                own[: len(tensors[field])].copy_(tensors[field]) if field in tensors else own.zero_()
                if own.itemsize == 2:  # 16-bit tables saturate
                    own.clamp_(-torch.finfo(own.dtype).max, torch.finfo(own.dtype).max)


def _count_rows(layout: Layout, parts: list[Part]) -> list[int]:
    given = [[part.tables[n] for part in parts if n in part.tables] for n in range(len(layout.tables))]
    return [sum(len(next(iter(tensors.values()))) for tensors in its) for its in given]


def _write(storage: Storage, parts: list[Part], seed: int, absent: AbsentRows) -> None:
    layout, numbers = storage.layout, list(parts[0].tables)
    whole, counts = len(numbers) == len(layout.tables), _count_rows(layout, parts)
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


def load_tensors(embeddings: Embeddings, table: int | None, given: Mapping[str, Any], names: list[str]) -> Outcome:
    """Into one table, or into all. It loads the tables that are given, or none if any tensor is unfit.

    `names` are those of the saved tables in the order of their steps, or empty if that is not known.
    """
    outcome, given, layout = Outcome([], [], []), dict(given), embeddings._layout
    local, own_shard = embeddings._storage.local()
    if (name := given.pop("checkpoint", None)) is not None:  # as 0.1.0 saved a store
        embeddings._restore(*name.tolist())
        return Outcome([], list(given), [])
    is_local = SHARD in given  # as 0.1.0 saved one rank's arrays
    starts = _parts_to_load(given, own_shard, outcome)
    parts = [_take_part(layout, table, given, names, start, outcome) for start in starts]
    outcome.unexpected.extend(key for key in given if not re.match(r"rank-\d+\.", key))
    if outcome.errors or not all(part.tables and part.tables.keys() == parts[0].tables.keys() for part in parts):
        if outcome.errors and not is_local:
            embeddings._storage.ranks.gather(_CALL, lambda: _Way.NONE.value)
        return outcome
    first, arrays, whole = parts[0], local.row_arrays(), len(parts[0].tables) == len(layout.tables)
    seed = first.seed if whole and first.seed is not None else layout.seed
    absent, way = AbsentRows(local, first.saved_as, _count_rows(layout, parts), first.seed or 0, seed), _Way.WRITE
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
        outcome.errors.extend([] if outcome.errors else ["another rank's tensors are unfit"])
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
        else len(next(iter(tensors.values()))) == len(arrays.weights[n])
        for n, tensors in part.tables.items()
    )
