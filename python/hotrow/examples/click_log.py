"""Click logs, read a block at a time: labels, numeric columns, and categorical columns as bags of hashed ids."""

import argparse
import functools
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

import hotrow as hr
from hotrow.examples import files
from hotrow.examples.cells import Kind
from hotrow.examples.columns import Columns
from hotrow.examples.files import BadInput, Format, column_name

# Rows that are never written cost nothing, so the tables can be large enough that values do not collide.
TABLE_ROWS = 2**48
GENERATED_AT_ONCE = 1_000_000

CRITEO_DENSE = [f"i{number}" for number in range(1, 14)]
CRITEO_COLUMNS = ["label", *CRITEO_DENSE, *(f"c{number}" for number in range(1, 27))]


@dataclass(frozen=True)
class Samples:
    """Some of a log's rows, in memory."""

    labels: np.ndarray  # [samples]
    dense: np.ndarray  # [samples, numeric columns]
    bags: dict[str, tuple[np.ndarray, np.ndarray]]  # ids and offsets, by column

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, run: slice) -> "Samples":
        start, stop, _ = run.indices(len(self))
        bags = {
            name: (ids[offsets[start] : offsets[stop]], offsets[start : stop + 1] - offsets[start])
            for name, (ids, offsets) in self.bags.items()
        }
        return Samples(self.labels[run], self.dense[run], bags)


class ClickLog(Protocol):
    """Samples in time order, which need not fit in memory."""

    numeric: list[str]
    categorical: list[str]

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> Iterator[Samples]: ...

    def has_both_labels(self, start: int) -> bool:
        """Among the samples from `start` on."""

    def checksum(self) -> int:
        """It tells this log from another, or from the same files read in another way."""


def scaled(numbers: np.ndarray) -> np.ndarray:
    """What the model takes for raw numbers: a signed log1p, since counts and prices have long tails."""
    return (np.sign(numbers) * np.log1p(np.abs(numbers))).astype(np.float32)


def hashed(values: Any) -> Any:
    """What the model takes for categorical values, which are always text."""
    return hr.hash_ids(values, TABLE_ROWS)


class StoredLog:
    """A click log in a file, or in a folder of them."""

    def __init__(
        self,
        path: Path,
        label: str | None,
        numeric: Sequence[str],
        categorical: Sequence[str] | None = None,
        format: Format = Format(),  # noqa: B008 (it is frozen)
    ) -> None:
        """By default, the columns that are not named are categorical. Without a `label`, every label is 0."""
        self._label, self.numeric = label and column_name(label), list(map(column_name, numeric))
        named = [(self._label, Kind.LABEL)] if self._label else []
        named += [(name, Kind.NUMBER) for name in self.numeric] + [(name, Kind.BAG) for name in categorical or ()]
        for name, _ in named:
            if sum(name == other for other, _ in named) > 1:
                raise BadInput(f"the column {name!r} is named twice, among the label and the model's inputs")
        self._columns, self._encoding = Columns(path, dict(named), format, others=categorical is None), format.encoding
        self.categorical = [name for name, kind in self._columns.kinds.items() if kind is Kind.BAG]

    def __len__(self) -> int:
        return len(self._columns)

    def read(self, start: int, stop: int) -> Iterator[Samples]:
        for block in self._columns.read(start, stop):
            labels = block[self._label].to_numpy() > 0 if self._label else np.zeros(len(block))
            dense = np.empty((len(block), len(self.numeric)), np.float32)
            for position, name in enumerate(self.numeric):
                dense[:, position] = scaled(block[name].to_numpy())
            dense[np.isnan(dense)] = 0  # those that are missing
            yield Samples(labels.astype(np.float32), dense, {name: hashed(block[name]) for name in self.categorical})

    def has_both_labels(self, start: int) -> bool:
        return self._columns.has_both_labels(start)

    def checksum(self) -> int:
        contents = [(files.checksum(file.path), file.constants) for file in self._columns.files]
        reading = self._label, self.numeric, self.categorical, self._columns.decimal, self._encoding
        return zlib.crc32(json.dumps([contents, reading]).encode())


class GeneratedLog:
    """Clicks that depend on the numbers and on a hidden taste for each id. Most ids are rare, as in real logs."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._longest_bags = {"user": 1, "item": 1, "seller": 1, "query": 2, "history": 4}
        self.numeric, self.categorical = ["price", "position", "age", "hour"], list(self._longest_bags)
        self._block = functools.lru_cache(maxsize=1)(self._generate)

    def __len__(self) -> int:
        return self._samples

    def read(self, start: int, stop: int) -> Iterator[Samples]:
        for first in range(start - start % GENERATED_AT_ONCE, stop, GENERATED_AT_ONCE):
            yield self._block(first)[max(start - first, 0) : stop - first]

    def has_both_labels(self, start: int) -> bool:
        return any(block.labels.min() < block.labels.max() for block in self.read(start, len(self)))

    def checksum(self) -> int:
        return self._samples

    def _generate(self, first: int) -> Samples:
        random, samples = np.random.default_rng(first), min(GENERATED_AT_ONCE, len(self) - first)
        dense = random.standard_normal((samples, 4), np.float32)
        logits = 0.5 * dense[:, 0] - 0.3 * dense[:, 1] * dense[:, 2] - 1
        bags = {}
        for name, longest in self._longest_bags.items():
            offsets = hr.lengths_to_offsets(random.integers(1, longest + 1, samples))
            values = random.zipf(1.15, offsets[-1])
            logits += np.add.reduceat(hr.hash_ids(values, TABLE_ROWS) / TABLE_ROWS * 2 - 1, offsets[:-1])
            bags[name] = hashed(pa.array(values).cast(pa.string())), offsets  # as if read from a file
        return Samples((random.logistic(size=samples) < logits).astype(np.float32), scaled(dense), bags)


def add_format_options(parser: argparse.ArgumentParser) -> None:
    layout = "no header, a label, 13 numbers, 26 categories"
    parser.add_argument("--criteo", action="store_true", help=f"FILE has Criteo's layout: {layout}")
    files.add_format_options(parser)


def format_of(options: argparse.Namespace) -> Format:
    return Format(CRITEO_COLUMNS if options.criteo else None, options.decimal, options.encoding)


def require_both_labels(log: ClickLog, start: int, where: object) -> None:
    if not log.has_both_labels(start):
        raise BadInput(f"{where} must hold both labels, or there is no AUC to report")
