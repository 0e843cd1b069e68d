"""Columns of data frames to a `Batch`, against the ways there through a Python object for each value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import hotrow as hr
from bench.harness import Case, Comparison, assert_close

ROWS = 2**48
COLUMNS = 8

# From a number to a text.
TEXTS: dict[str, Callable[[int], str]] = {
    "8 hex digits": lambda number: f"{number * 2654435761 % 2**32:08x}",
    "6 to 14 bytes": lambda number: f"user-{number * 2654435761 % 10 ** (1 + number % 9)}",
    "a UUID": lambda number: f"{number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:036x}",
    "20 to 110 bytes": lambda number: f"https://shop.example/{'a/' * (number % 42)}{number}",
}
# From an Arrow array to a column.
TEXT_COLUMNS: dict[str, Callable[[Any], Any]] = {
    "Arrow": lambda array: array,
    "Arrow, dictionary": lambda array: array.dictionary_encode(),
    "Arrow, 8 chunks": lambda array: pa.chunked_array(
        pa.table([array], ["a"]).to_batches(len(array) // 8)[n][0] for n in range(8)
    ),
    "pandas": lambda array: array.to_pandas(),
    "pandas, categorical": lambda array: array.to_pandas().astype("category"),
    "Polars": pl.Series,
    "Polars, categorical": lambda array: pl.Series(array).cast(pl.Categorical),
    "NumPy": lambda array: np.array(array.to_pylist()),
}
FRAMES: dict[str, Callable[[Any], Any]] = {
    "Arrow": lambda table: table,
    "pandas": lambda table: table.to_pandas(),
    "pandas, Arrow-backed": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.DataFrame,
}


def _draw(count: int, gaps: float) -> list[int | None]:
    numbers = (np.random.zipf(1.1, count) % 10**7).tolist()
    return [None if gap else number for number, gap in zip(numbers, np.random.random(count) < gaps, strict=True)]


def _case(ours: Callable[[], hr.Batch], peers: dict[str, Callable[[], hr.Batch]]) -> Case:
    def check() -> None:
        for peer in peers.values():
            assert_close((ours().indices, ours().offsets), (peer().indices, peer().offsets), 0)

    return Case(
        [None], lambda _: ours(), {name: lambda _, peer=peer: peer() for name, peer in peers.items()}, check=check
    )


def text(count: int, spelling: str, library: str, gaps: float) -> Case:
    """The ready list is a yardstick: a user would first have to make it."""
    drawn = [[number and TEXTS[spelling](number) for number in _draw(count, gaps)] for _ in range(COLUMNS)]
    arrays = [pa.array([value or None for value in values], pa.string()) for values in drawn]
    columns, lists = [TEXT_COLUMNS[library](array) for array in arrays], [array.to_pylist() for array in arrays]

    def batch(given: list[Any], prepare: Callable[[Any], Any] = lambda column: column) -> hr.Batch:
        return hr.Batch.from_dict({str(n): hr.hash_ids(prepare(column), ROWS) for n, column in enumerate(given)})

    peers = {
        "as objects": partial(batch, columns, partial(np.asarray, dtype=object)),
        "a ready list": partial(batch, lists),
    }
    return _case(partial(batch, columns), peers)


def ids(count: int, library: str, gaps: float, bag: int) -> Case:
    def column() -> Any:
        if not bag:
            return pa.array(_draw(count, gaps), pa.int64())
        offsets = np.cumsum([0, *np.random.randint(0, 2 * bag, count)])
        absent = pa.array(np.random.random(count) < gaps)
        return pa.array(pa.ListArray.from_arrays(offsets, pa.array(_draw(offsets[-1], 0)), mask=absent).to_pylist())

    table = pa.table({str(number): column() for number in range(COLUMNS)})
    peers = {"as lists": lambda: hr.Batch.from_dict(table.to_pydict())}
    return _case(partial(hr.Batch.from_dict, FRAMES[library](table)), peers)


def _label(count: int, *words: str, gaps: float) -> str:
    return ", ".join([f"{count} rows", *words, *([f"{gaps:.0%} null"] if gaps else [])])


def _texts(title: str, cases: list[tuple[int, str, str, float]]) -> Comparison:
    return Comparison(
        f"{COLUMNS} text columns to a Batch, {title}",
        {_label(*case[:3], gaps=case[3]): partial(text, *case) for case in cases},
        mean_over_each_peer=True,
        ranked=False,
    )


COMPARISONS = [
    _texts(
        "from Arrow",
        [(count, spelling, "Arrow", 0) for count in (4096, 65536) for spelling in TEXTS]
        + [(count, "6 to 14 bytes", "Arrow", 0.1) for count in (1, 16, 256, 4096)],
    ),
    _texts("by library", [(count, "6 to 14 bytes", library, 0) for count in (64, 8192) for library in TEXT_COLUMNS]),
    Comparison(
        f"A data frame of {COLUMNS} integer columns to a Batch",
        {
            _label(count, library, f"bags of {bag}" if bag else "an id each", gaps=gaps): partial(
                ids, count, library, gaps, bag
            )
            for count, gaps, bag in [(16, 0, 0), (4096, 0, 0), (4096, 0.1, 0), (16, 0, 10), (4096, 0.1, 10)]
            for library in FRAMES
        },
        ranked=False,
    ),
]
