"""What `python -m hotrow inspect` and `verify` print. Neither changes anything, so both may run beside a writer."""

import os
from collections.abc import Iterator

from hotrow.progress import Progress
from hotrow.spec import Layout
from hotrow.store import Store
from hotrow.store.verification import verify
from hotrow.tables import schema
from hotrow.tables.history import from_contents
from hotrow.tables.io.copies import extent, open_stores, shard_path


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _options(layout: Layout, number: int) -> str:
    table, optimizer = layout.tables[number], layout.optimizer_of(number)
    words = [f"{optimizer.kind}(lr={optimizer.lr:g})" if optimizer and table.trainable else "frozen"]
    limits = {name: getattr(table, name) for name in ("admit_after", "expire_after", "max_rows")}
    return " ".join(words + [f"{name}={value:.15g}" for name, value in limits.items() if value is not None])


def _count(stores: list[Store], layouts: list[Layout], name: str) -> tuple[int, int, int]:
    """A table's rows, waiting ids and steps."""
    rows = waiting = steps = 0
    for store, layout in zip(stores, layouts, strict=True):
        if name in (table.name for table in layout.tables):
            number = layout.table_number(name)
            rows += store.by_position(store.origin.rows)[number]
            waiting += store.by_position(store.state.get("waiting", []))[number]
            steps = max(steps, store.by_position(store.state["steps"])[number])
    return rows, waiting, steps


def describe(path: str) -> Iterator[str]:
    with Store.without_rows(path) as top:
        manifest = top.manifest
    with open_stores(path, False, None) as (stores, _):
        layout = max(layouts := list(map(schema.interpret, stores)), key=extent)
        clock = [from_contents(store, store.contents, with_waiting=False) for store in stores][-1].clock
        lines, live = [["table", "ids", "dim", "dtype", "rows", "waiting", "size", "steps", "training"]], 0
        for number, table in enumerate(layout.tables):
            rows, waiting, steps = _count(stores, layouts, table.name)
            live += (size := rows * layout.record_bytes[number])
            counts = [f"{rows:,}", f"{waiting:,}", _size(size), f"{steps:,}", _options(layout, number)]
            lines.append([table.name, f"{table.rows:,}", str(table.dim), table.dtype, *counts])
        held = sum(store.stats().bytes_held for store in stores)
        current = sum(segment.size for store in stores for segment in store.origin.segments)
    ranks = f", sharded over {len(stores)} ranks" if "ranks" in manifest.schema else ""
    yield f"{path}: format version {manifest.version}{ranks}, seed {layout.seed}, time {clock and clock.time}\n"
    yield from _aligned(lines)
    yield f"\nspace: {_size(held)} on disk, {_size(current)} of it for the current rows, which need {_size(live)}"
    kept = [f"{each.id}{' (keep)' * each.keep}" for each in manifest.checkpoints]
    yield f"checkpoints: {', '.join(kept) or 'none'}"


def find_damage(path: str) -> tuple[int, list[OSError]]:
    """The number of files read, and what is wrong with them."""
    with Store.without_rows(path) as top:
        shards = [shard_path(path, rank) for rank in range(len(top.state.get("pins", ())))]
    files, errors = 0, []
    with Progress(f"verifying {path}") as progress:
        for each in [path, *shards]:
            try:
                for size, error in verify(os.path.realpath(each)):
                    files, progress.done = files + 1, progress.done + size
                    errors += [error] if error else []
            except OSError as error:
                errors.append(error)
    if not errors:
        list(describe(path))  # which checks that the files fit each other
    return files, errors
