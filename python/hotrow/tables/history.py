"""What goes with a set of rows wherever they go, and how a store's snapshot holds it.

The field names are part of the storage format.
"""

import math
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hotrow.arrays import Array, as_number, as_scalar
from hotrow.cpu.cache.waiting import AGES, WAITING
from hotrow.store import MANIFEST, Contents, Json, Store, damage


class Clock(NamedTuple):
    time: int | float
    start: int | float  # the time of the rows from before it was first set


@dataclass(frozen=True)
class History:
    steps: list[int]  # each table's number of updates
    seed: int
    clock: Clock | None = None
    waiting: dict[int, Array] = field(default_factory=dict)  # by table, arrays of `WAITING`


def check_time(time: Any) -> int | float:
    """An integer stays one."""
    if not math.isfinite(number := as_number("time", time)):
        raise ValueError(f"time must be finite, not {number}")
    return int(scalar) if isinstance(scalar := as_scalar(time), int | np.integer) else number


def check_waiting(entries: Array, rows: int) -> Array:
    if len(entries) and not (0 <= entries["id"].min() <= entries["id"].max() < rows and entries["age"].max() < AGES):
        raise ValueError("a waiting id or its age is out of range")
    return entries


def to_contents(store: Store, history: History) -> tuple[Json, dict[str, bytes]]:
    """The state and the attachments to commit."""
    state: Json = {"steps": store.by_number(history.steps), "seed": history.seed}
    if history.clock:
        state["clock"] = history.clock
    if "gained_state" in store.schema:
        state["gained_state"] = store.schema["gained_state"]
    if not any(map(len, history.waiting.values())):
        return state, {}
    state["waiting"] = store.by_number([len(history.waiting.get(table, ())) for table in range(len(history.steps))])
    tables = sorted(history.waiting, key=store.numbers.__getitem__)
    return state, {"waiting": b"".join(history.waiting[table].tobytes() for table in tables)}


def _counts(values: Any) -> list[int]:
    if not all(type(count) is int and 0 <= count < 1 << 63 for count in values):
        raise ValueError("a count is out of range")
    return list(values)


def from_contents(store: Store, contents: Contents, with_waiting: bool = True) -> History:
    state, waiting = contents.state, {}
    try:
        if type(state["seed"]) is not int:
            raise TypeError("the seed is no integer")
        clock = Clock(*map(check_time, state["clock"])) if "clock" in state else None
        if with_waiting and "waiting" in state:
            entries, ends = (
                np.frombuffer(contents.attachments["waiting"](), WAITING),
                np.cumsum(_counts(state["waiting"])),
            )
            parts = np.split(check_waiting(entries, 1 << 63), ends[:-1])
            waiting = {table: parts[number] for table, number in enumerate(store.numbers) if number < len(parts)}
        # Steps from before a table had optimizer state would spoil Adam's correction of the fresh one.
        fresh = set(store.schema.get("gained_state", ())) - set(state.get("gained_state", ()))
        steps = [0 if number in fresh else count for number, count in enumerate(_counts(state["steps"]))]
        return History(store.by_position(steps), state["seed"], clock, waiting)
    except (ValueError, TypeError, KeyError) as error:
        manifest = os.path.join(store.path or "", MANIFEST)
        raise damage(f"the manifest's description of the tables is malformed ({error!r})", manifest) from error
