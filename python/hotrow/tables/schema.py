"""How tables and their optimizers are written in a store's manifest, and how they may change from run to run.

The field names are part of the storage format.
"""

import dataclasses
import errno
from contextlib import suppress
from typing import Any

from hotrow.spec import OPTIMIZERS, Layout, Optimizer, Table, check_setting
from hotrow.store import SMALLEST_SEGMENT, Json, Store, damage
from hotrow.store.following import FollowingStore
from hotrow.store.parsing import parsing

SEGMENTS_PER_COPY = 32
BY_SCANNING = "For another dtype, fewer rows or a hashed table's seed, copy the rows with scan and write_rows."
_TABLE_FIELDS = ("name", "rows", "dim", "pooling", "features", "dtype", "init_range", "trainable")
_OPTIONS = ("admit_after", "max_waiting", "expire_after", "max_rows")


def _describe_optimizer(optimizer: Optimizer | None, lr: float) -> Json:
    settings = dataclasses.asdict(optimizer) if optimizer else {}
    if optimizer:
        with suppress(TypeError, ValueError):  # no step takes such a rate, and the tables would not open with it
            settings["lr"] = check_setting("lr", lr)
    return {"optimizer": optimizer and optimizer.kind, "settings": settings}


def _optimizer(fields: Json) -> Optimizer | None:
    return None if fields.get("optimizer") is None else OPTIMIZERS[fields["optimizer"]](**fields["settings"])


def _describe_table(layout: Layout, number: int) -> Json:
    fields = {field: getattr(layout.tables[number], field) for field in _TABLE_FIELDS + _OPTIONS}
    fields |= {"features": layout.tables[number].poolings, "state": layout.state_kinds[number]}
    return fields | _describe_optimizer(layout.own_optimizers.get(number), layout.own_lrs.get(number, 0.0))


def _table(fields: Json) -> Table:
    """With its features in their plainest form."""
    options = {name: fields[name] for name in _OPTIONS if name in fields}
    table = Table(**{name: fields[name] for name in _TABLE_FIELDS}, **options, optimizer=_optimizer(fields))
    forms = (dataclasses.replace(table, features=features) for features in (None, list(table.poolings)))
    return next((form for form in forms if form == table), table)


def describe(layout: Layout) -> Json:
    """With the optimizers' current settings."""
    described = _describe_optimizer(layout.optimizer, layout.lr)
    return {"tables": [_describe_table(layout, number) for number in range(len(layout.tables))]} | described


def to_layout(described: Json, seed: int) -> Layout:
    kept_state = {fields["name"]: fields.get("state") for fields in described["tables"]}
    return Layout(list(map(_table, described["tables"])), _optimizer(described), seed, kept_state=kept_state)


def interpret(store: Store, allow_unfinished: bool = False) -> Layout:
    """The tables of a store that has not been redefined. `load` may have brought in another seed than their first."""
    schema, state = store.schema, store.state
    if "replica" in schema:
        raise ValueError(f"{store.path} holds a replica; Embeddings.follow(url, path=...) opens it")
    if "ranks" in schema:
        raise ValueError(
            f"{store.path} holds tables sharded over {schema['ranks']} ranks; load(path) reads them into others"
        )
    if state.get("copy") == "unfinished" and not allow_unfinished:
        raise damage("these tables were being saved, and the save never finished", store.manifest_path)
    with parsing("the manifest's description of the tables", store.manifest_path):
        layout = to_layout({"settings": state.get("settings")} | schema, state["seed"])  # where version 1 has them
        if layout.record_bytes != store.record_bytes or type(schema["seed"]) is not int:
            raise ValueError("the tables do not fit their records")
        return layout


def refuse(path: str | None, differences: list[str], advice: str) -> None:
    if differences:
        raise ValueError(f"{path} holds other tables than these: {'; '.join(differences[:5])}. {advice}")


def row_differences(stored: Table, given: Table, fields: tuple[str, ...] = ()) -> list[str]:
    """Why the one's rows are not rows of the other. It may have more of them."""
    fields = ("dim", "dtype", *fields, *(["rows"] if stored.rows > given.rows else []))
    pairs = {field: (getattr(stored, field), getattr(given, field)) for field in fields}
    return [f"{field} of table {given.name!r} is {a!r}, not {b!r}" for field, (a, b) in pairs.items() if a != b]


def optimizer_difference(table: Table, stored: str | None, given: Optimizer | None) -> list[str]:
    if stored and given and table.trainable and stored != given.kind:
        return [f"the optimizer of table {table.name!r} is {stored}, not {given.kind}"]
    return []


def _redefine(store: Store, given: Layout, stored: Layout) -> Layout:
    """Refuses what would lose rows or state. A table that stops training keeps its optimizer's state."""
    ours = {table.name: number for number, table in enumerate(given.tables)}
    theirs = {table.name: number for table, number in zip(stored.tables, store.numbers, strict=True)}
    differences = [f"there is a table {name!r} too" for name in theirs if name not in ours]
    differences += [f"there is no table {name!r}" for name in ours if name not in theirs and store.read_only]
    for table, kind in zip(stored.tables, stored.state_kinds, strict=True):
        if (number := ours.get(table.name)) is not None:
            differences += row_differences(table, given.tables[number], ("init_range",))
            differences += optimizer_difference(given.tables[number], kind, given.optimizer_of(number))
    if given.seed not in (store.schema["seed"], stored.seed):
        differences.append(f"the seed is {stored.seed}, not {given.seed}")
    advice = (
        "Take them as they are with Embeddings.open(path), or give these a new path and call "
        "load(old_path, tables=[...]) with the names of those whose weights should carry over. " + BY_SCANNING
    )
    refuse(store.path, differences, advice)
    layout = given.like(kept_state=dict(zip(theirs, stored.state_kinds, strict=True)))
    store.redefine(layout.record_bytes, [theirs.get(name) for name in ours])
    store.schema = store.schema | describe(layout)
    kinds = zip(theirs, stored.state_kinds, strict=True)
    if gained := {theirs[name] for name, kind in kinds if not kind and layout.state_kinds[ours[name]]}:
        gained &= {number for state in store.kept_states() for number, count in enumerate(state["steps"]) if count}
    if gained:
        store.schema["gained_state"] = sorted(gained.union(store.schema.get("gained_state", ())))
    return layout


def read_layout(path: str) -> Layout:
    with Store.without_rows(path) as store:
        return interpret(store)


def _store_for(path: str | None, layout: Layout, notes: Json, **options: Any) -> Store:
    state = {"steps": [], "seed": layout.seed} | notes
    kind = FollowingStore if path and options.get("read_only") else Store
    return kind(path, layout.record_bytes, describe(layout) | {"seed": layout.seed}, state=state, **options)


def resume(path: str | None, layout: Layout, read_only: bool) -> tuple[Store, Layout]:
    """A new store, or the one at `path` if these tables take all of its rows; and their layout there."""

    def check(store: Store) -> None:
        nonlocal layout
        layout = _redefine(store, layout, interpret(store))

    return _store_for(path, layout, {}, read_only=read_only, check=check), layout


def new_copy(path: str | None, layout: Layout, size: int) -> Store:
    """A store to be filled with about `size` bytes of distinct rows. It may replace an earlier copy, nothing else."""

    def check(store: Store) -> None:
        if "copy" not in store.state or store.checkpoints():
            raise FileExistsError(errno.EEXIST, "the directory holds tables that are not just a saved copy", store.path)
        _redefine(store, layout, interpret(store, allow_unfinished=True))
        store.redefine(layout.record_bytes, store.numbers)  # none of its state will stay
        store.schema |= describe(layout)

    segment = max(size // SEGMENTS_PER_COPY, SMALLEST_SEGMENT)
    return _store_for(path, layout, {"copy": "unfinished"}, check=check, indexed=False, smallest_segment=segment)
