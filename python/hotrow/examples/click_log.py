"""A click log in memory: labels, numeric columns, and categorical columns as bags of hashed ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import hotrow as hr
from hotrow.examples.files import BadInput, Columns

# Rows that are never written cost nothing, so the tables can be large enough that values do not collide.
TABLE_ROWS = 2**48

CRITEO_DENSE = [f"i{number}" for number in range(1, 14)]
CRITEO_COLUMNS = ["label", *CRITEO_DENSE, *(f"c{number}" for number in range(1, 27))]


@dataclass(frozen=True)
class ClickLog:
    labels: np.ndarray  # [samples]
    dense: np.ndarray  # [samples, numeric columns]
    dense_names: list[str]
    bags: dict[str, tuple[np.ndarray, np.ndarray]]  # ids and offsets, by column

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, run: slice) -> "ClickLog":
        start, stop, _ = run.indices(len(self))
        bags = {
            name: (ids[offsets[start] : offsets[stop]], offsets[start : stop + 1] - offsets[start])
            for name, (ids, offsets) in self.bags.items()
        }
        return ClickLog(self.labels[run], self.dense[run], self.dense_names, bags)

    def shuffled(self, seed: int) -> "ClickLog":
        order = np.random.default_rng(seed).permutation(len(self))
        bags = {name: hr.jagged_index_select(*bag, order) for name, bag in self.bags.items()}
        return ClickLog(self.labels[order], self.dense[order], self.dense_names, bags)

    def batches(self, size: int) -> Iterator[tuple[np.ndarray, hr.Batch, np.ndarray]]:
        """Numeric columns, ids and labels."""
        for start in range(0, len(self), size):
            part = self[start : start + size]
            yield part.dense, hr.Batch.from_dict(part.bags), part.labels


def scaled(numbers: np.ndarray) -> np.ndarray:
    """What the model takes for raw numbers: a signed log1p, since counts and prices have long tails."""
    return (np.sign(numbers) * np.log1p(np.abs(numbers))).astype(np.float32)


def hashed(values: Sequence[str] | np.ndarray) -> np.ndarray:
    """What the model takes for categorical values, which are always text."""
    return hr.hash_ids(values, TABLE_ROWS)


def features(columns: Columns, labels: np.ndarray, dense: Sequence[str], categorical: Sequence[str]) -> ClickLog:
    numbers = np.empty((len(labels), len(dense)), np.float32)
    for position, name in enumerate(dense):
        numbers[:, position] = scaled(columns.numbers(name))
    bags = {}
    for name in categorical:
        values, lengths = columns.lists(name)
        bags[name] = hashed(values), hr.lengths_to_offsets(lengths)
    return ClickLog(labels.astype(np.float32), numbers, list(dense), bags)


def read(path: Path, label: str, dense: Sequence[str], criteo: bool) -> ClickLog:
    """Every column that is neither `label` nor in `dense` is categorical, unless it is wholly empty."""
    columns = Columns(path, CRITEO_COLUMNS if criteo else None)
    if not len(columns):
        raise BadInput(f"{path} has no data rows")
    named = [columns.column(name) for name in (label, *(CRITEO_DENSE if criteo else dense))]
    if len(set(named)) < len(named):
        raise BadInput("--label and --dense name the same column twice")
    categorical = [name for position, name in enumerate(columns.names) if position not in named]
    categorical = [name for name in categorical if not columns.is_empty(name)]
    if not categorical:
        raise BadInput(f"{path} has no categorical column left to embed")
    return features(columns, columns.flags(label), [columns.names[position] for position in named[1:]], categorical)


def generate(samples: int) -> ClickLog:
    """Clicks that depend on the numbers and on a hidden taste for each id. Most ids are rare, as in real logs."""
    random = np.random.default_rng(0)
    dense = random.standard_normal((samples, 4), np.float32)
    logits = 0.5 * dense[:, 0] - 0.3 * dense[:, 1] * dense[:, 2] - 1
    bags = {}
    for name, longest in {"user": 1, "item": 1, "seller": 1, "query": 2, "history": 4}.items():
        offsets = hr.lengths_to_offsets(random.integers(1, longest + 1, samples))
        values, places = np.unique(random.zipf(1.15, offsets[-1]), return_inverse=True)
        tastes = hr.hash_ids(values, TABLE_ROWS) / TABLE_ROWS * 2 - 1
        logits += np.add.reduceat(tastes[places], offsets[:-1])
        bags[name] = hashed(list(map(str, values.tolist())))[places], offsets  # as if read from a file
    labels = (random.logistic(size=samples) < logits).astype(np.float32)
    return ClickLog(labels, scaled(dense), ["price", "position", "age", "hour"], bags)


def require_both_labels(labels: np.ndarray, where: object) -> None:
    if labels.all() or not labels.any():
        raise BadInput(f"{where} must hold both labels, or there is no AUC to report")


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a click outscores a sample without one; a tie counts half."""
    _, place = np.unique(scores, return_inverse=True)
    clicks, others = np.bincount(place, labels), np.bincount(place, 1 - labels)
    return float(clicks @ (others.cumsum() - others / 2) / (clicks.sum() * others.sum()))
