"""Sorts the tables' keys of a `state_dict` by the process that saved them and by table, and checks their tensors."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.recfunctions import unstructured_to_structured

from hotrow.arrays import Array
from hotrow.cpu.cache.waiting import AGES, WAITING
from hotrow.devices import to_host
from hotrow.nn.embeddings.saving import SHARD, STATE_KEYS, named_views
from hotrow.spec import QUANTIZED_DTYPES, Layout, Table
from hotrow.tables.history import Clock, check_time

Tensors = dict[str, Any]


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


class _Keys(NamedTuple):
    """Those of `given` that begin with `start`."""

    given: Tensors
    start: str
    outcome: Outcome

    def under(self, name: str) -> "_Keys":
        return self._replace(start=self.start + name)

    def refuse(self, key: str, rule: str) -> None:
        self.outcome.errors.append(f"{self.start}{key} must {rule}")

    def take(self, key: str, shape: tuple[int, ...] | None = None, required: bool = False) -> Any:
        """Removes a tensor, by default one with one axis. None if it is absent or unfit."""
        if (tensor := self.given.pop(self.start + key, None)) is None:
            if required:
                self.outcome.missing.append(self.start + key)
            return None
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta and tensor.shape == (shape or (tensor.numel(),)):
            return tensor.detach()
        self.refuse(key, f"be a tensor of the shape {list(shape or ['n'])}, not {list(getattr(tensor, 'shape', ()))}")
        return None


def _take_rows(layout: Layout, n: int, keys: _Keys, is_shard: bool, needs_state: bool) -> Tensors | None:
    """The tensors that have an entry for each row. None without the weights."""
    table, ids = layout.tables[n], keys.take("ids")
    if ids is not None and (ids.dtype != torch.int64 or (len(ids) and not 0 <= ids.min() <= ids.max() < table.rows)):
        keys.refuse("ids", f"be int64 ids below {table.rows}")
    rows = table.rows if ids is None else len(ids)
    if is_shard and ids is None:  # as 0.1.0 saved a shard, which only the same arrays take
        rows = len(keys.given.get(keys.start + ("codes" if table.dtype in QUANTIZED_DTYPES else "weight"), ()))
    one_row = (np.zeros((1, size), np.uint8) for size in (layout.weight_bytes[n], layout.state_bytes[n]))
    fields = {
        field: keys.take(field, (rows, view.shape[1]), required=needs_state or field not in STATE_KEYS)
        for field, view in named_views(layout, n, *one_row).items()
    }
    if not layout.trains[n]:  # so that rows load for serving, with or without their state
        for key in STATE_KEYS:
            keys.given.pop(keys.start + key, None)
    if (times := keys.take("times")) is not None and not len(times):
        times = None
    if times is not None and not (len(times) == rows and times.isfinite().all()):
        keys.refuse("times", "have a finite time for each row")
    if any(tensor is None for field, tensor in fields.items() if field not in STATE_KEYS):
        return None
    return {field: tensor for field, tensor in (fields | {"ids": ids, "times": times}).items() if tensor is not None}


def _steps_by_table(layout: Layout, numbers: Sequence[int], names: list[str], steps: list[int]) -> dict[int, int]:
    by_name = dict(zip(names, steps, strict=False))
    by_position = steps if len(steps) == len(numbers) else [0] * len(numbers)  # as 0.1.0 saved, or renamed since
    return {n: by_name.get(layout.tables[n].name, count) for n, count in zip(numbers, by_position, strict=True)}


def _take_part(layout: Layout, table: int | None, keys: _Keys, names: list[str]) -> Part:
    """A stand-in, which has one `table`, also takes the `state_dict` of torch's module: its weight alone."""
    numbers = range(len(layout.tables)) if table is None else [table]
    steps = keys.take("steps", (len(names or numbers),), required=table is None)
    seed, shard, clock = keys.take("seed"), keys.take(SHARD), keys.take("clock")
    tables, saved_as, waiting = {}, {}, {}
    for n in numbers:
        described = layout.tables[n]
        its = keys.under(f"{described.name}.") if table is None else keys
        first_values, counts = its.take("first_values"), its.take("waiting")
        if rows := _take_rows(layout, n, its, shard is not None, table is None and bool(layout.trains[n])):
            tables[n] = rows
            if first_values is not None:
                saved_as[n] = dataclasses.replace(described, admit_after=None, **_from_bytes(first_values))
        if counts is not None and (entries := _waiting(counts, described.rows)) is not None:
            waiting[n] = entries
        elif counts is not None:
            its.refuse("waiting", "hold int64 triples of an id, its count and its age")
    times = None if clock is None else _from_bytes(clock)
    return Part(
        tables,
        saved_as,
        steps=_steps_by_table(layout, numbers, names, [] if steps is None else steps.tolist()),
        seed=None if seed is None else _from_bytes(seed),
        shard=[] if shard is None else shard.tolist(),
        clock=times and Clock(*map(check_time, times)),
        has_clock=clock is not None,
        waiting=waiting,
    )


def read_parts(
    layout: Layout, table: int | None, given: Tensors, names: list[str], own_shard: list[int]
) -> tuple[list[Part], Outcome]:
    """Those that this process is to load, and what is missing, unexpected or unfit."""
    outcome, left = Outcome([], [], []), dict(given)
    starts = _parts_to_load(left, own_shard, outcome)
    parts = [_take_part(layout, table, _Keys(left, start, outcome), names) for start in starts]
    outcome.unexpected.extend(key for key in left if not re.match(r"rank-\d+\.", key))
    return parts, outcome


def count_rows(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))
