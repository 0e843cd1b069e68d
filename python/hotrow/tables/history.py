"""What goes with a set of rows wherever they go, and how a store's snapshot holds it.

The field names are part of the storage format.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hotrow.arrays import Array, as_number, as_scalar
from hotrow.cpu.cache.waiting import AGES, WAITING
from hotrow.store import Contents, Json, Store
from hotrow.store.parsing import integer, parsing, typed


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
    state["waiting"], entries = store.join_tables(history.waiting)
    return state, {"waiting": entries}


def from_contents(store: Store, contents: Contents, with_waiting: bool = True) -> History:
    state, waiting = contents.state, {}
    with parsing("the manifest's description of the tables", store.manifest_path):
        clock = Clock(*map(check_time, state["clock"])) if "clock" in state else None
        if with_waiting and "waiting" in state:
            entries = check_waiting(np.frombuffer(contents.attachments["waiting"](), WAITING), 1 << 63)
            waiting = store.split_tables(state["waiting"], entries)
        # Steps from before a table had optimizer state would spoil Adam's correction of the fresh one.
        fresh = set(store.schema.get("gained_state", ())) - set(state.get("gained_state", ()))
        steps = [0 if number in fresh else integer(count, 0, 1 << 63) for number, count in enumerate(state["steps"])]
        return History(store.by_position(steps), typed(state["seed"], int), clock, waiting)
