"""How tables and their training state are written in a store's manifest, and which stores they may use.

The field names are part of the storage format.
"""

import dataclasses
import errno
import os
from contextlib import suppress
from typing import Any, NamedTuple

from hotrow.spec import OPTIMIZERS, Layout, Optimizer, Table, check_setting
from hotrow.store import MANIFEST, SMALLEST_SEGMENT, Json, Store, damage

SEGMENTS_PER_COPY = 32
_TABLE_FIELDS = ("name", "rows", "dim", "pooling", "features", "dtype", "init_range", "trainable")
_FIELDS_OF_ROWS = ("rows", "dim", "dtype", "init_range")


class Stored(NamedTuple):
    """What a store's current rows mean. `load` may have brought in another seed than the tables were made with."""

    layout: Layout
    steps: list[int]
    first_seed: int


def _optimizer_name(layout: Layout) -> str | None:
    return next((name for name, kind in OPTIMIZERS.items() if isinstance(layout.optimizer, kind)), None)


def _fields(table: Table) -> Json:
    return {field: table.poolings if field == "features" else getattr(table, field) for field in _TABLE_FIELDS}


def _table(fields: Json) -> Table:
    """With its features in their plainest form."""
    table = Table(**fields)
    forms = (dataclasses.replace(table, features=features) for features in (None, list(table.poolings)))
    return next((form for form in forms if form == table), table)


def describe(layout: Layout) -> Json:
    tables = list(map(_fields, layout.tables))
    return {"tables": tables, "optimizer": _optimizer_name(layout), "seed": layout.seed}


def describe_state(layout: Layout, steps: list[int]) -> Json:
    settings = dataclasses.asdict(layout.optimizer) if layout.optimizer else {}
    if settings:
        with suppress(TypeError, ValueError):  # no step takes such a rate, and the tables would not open with it
            settings["lr"] = check_setting("lr", layout.lr)
    return {"steps": steps, "seed": layout.seed, "settings": settings}


def interpret(store: Store, state: Json | None = None, allow_unfinished: bool = False) -> Stored:
    """With the `state` of a checkpoint, what that one's rows mean."""
    manifest = os.path.join(store.path or "", MANIFEST)
    schema, state = store.schema, store.state if state is None else state
    if "ranks" in schema:
        raise ValueError(
            f"{store.path} holds tables sharded over {schema['ranks']} ranks; load(path) reads them into others"
        )
    if state.get("copy") == "unfinished" and not allow_unfinished:
        raise damage("these tables were being saved, and the save never finished", manifest)
    try:
        optimizer: Optimizer | None = None
        if schema["optimizer"] is not None:
            optimizer = OPTIMIZERS[schema["optimizer"]](**state["settings"])
        layout = Layout(list(map(_table, schema["tables"])), optimizer, state["seed"])
        steps = list(state["steps"])
        if not all(type(count) is int and 0 <= count < 1 << 63 for count in steps):
            raise ValueError("a step count is out of range")
        if layout.record_bytes != store.record_bytes or len(steps) != len(layout.tables):
            raise ValueError("the tables do not fit their records")
        return Stored(layout, steps, schema["seed"])
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise damage(f"the manifest's description of the tables is malformed ({error!r})", manifest) from error


def _refuse(path: str | None, differences: list[str], advice: str) -> None:
    if differences:
        raise ValueError(f"{path} holds other tables than these: {'; '.join(differences[:5])}. {advice}")


def _table_differences(stored: Layout, given: Layout, fields: tuple[str, ...]) -> list[str]:
    names = [table.name for table in stored.tables], [table.name for table in given.tables]
    if names[0] != names[1]:
        return [f"they are named {names[0]}, not {names[1]}"]
    return [
        f"{field} of table {theirs['name']!r} is {theirs[field]!r}, not {ours[field]!r}"
        for theirs, ours in zip(map(_fields, stored.tables), map(_fields, given.tables), strict=True)
        for field in fields
        if theirs[field] != ours[field]
    ]


def _optimizer_difference(stored: Layout, given: Layout) -> list[str]:
    theirs, ours = _optimizer_name(stored), _optimizer_name(given)
    return [f"the optimizer is {theirs}, not {ours}"] if theirs != ours else []


def _taking_the_weights(given: Layout) -> str:
    return (
        f"To go on from its weights with {_optimizer_name(given)}: load it into tables that have a new path and no "
        "optimizer, close those, and load their path into tables that have a third path."
    )


def _check_resumable(path: str | None, stored: Stored, given: Layout) -> None:
    """Only the optimizer's settings may change from one run to the next."""
    differences = _table_differences(stored.layout, given, _TABLE_FIELDS)
    if given.seed not in (stored.first_seed, stored.layout.seed):
        differences.append(f"the seed is {stored.layout.seed}, not {given.seed}")
    optimizer = _optimizer_difference(stored.layout, given)
    advice = "Choose another path, or take them as they are with Embeddings.open(path)."
    _refuse(path, differences + optimizer, advice if differences else f"{advice} {_taking_the_weights(given)}")


def check_loadable(path: str | None, stored: Layout, given: Layout) -> None:
    """Optimizers may differ as long as no table would go on training with another's state."""
    _refuse(path, _table_differences(stored, given, _FIELDS_OF_ROWS), "Embeddings.open(path) takes them as they are.")
    if any(theirs and ours for theirs, ours in zip(stored.trains, given.trains, strict=True)):
        _refuse(path, _optimizer_difference(stored, given), _taking_the_weights(given))


def read_layout(path: str) -> Layout:
    with Store(path, None, read_only=True, indexed=False, at_head=False) as store:
        return interpret(store).layout


def _store_for(path: str | None, layout: Layout, notes: Json, **options: Any) -> Store:
    state = describe_state(layout, [0] * len(layout.tables)) | notes
    return Store(path, layout.record_bytes, describe(layout), state=state, **options)


def resume(path: str | None, layout: Layout, read_only: bool) -> Store:
    """A new store, or the one at `path` if it holds the same tables."""

    def check(store: Store) -> None:
        _check_resumable(store.path, interpret(store), layout)

    return _store_for(path, layout, {}, read_only=read_only, check=check)


def new_copy(path: str | None, layout: Layout, size: int) -> Store:
    """A store to be filled with about `size` bytes of distinct rows. It may replace an earlier copy, nothing else."""

    def check(store: Store) -> None:
        if "copy" not in store.state or store.checkpoints():
            raise FileExistsError(errno.EEXIST, "the directory holds tables that are not just a saved copy", store.path)
        _check_resumable(store.path, interpret(store, allow_unfinished=True), layout)

    segment = max(size // SEGMENTS_PER_COPY, SMALLEST_SEGMENT)
    return _store_for(path, layout, {"copy": "unfinished"}, check=check, indexed=False, smallest_segment=segment)
