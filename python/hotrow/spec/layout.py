"""One set of tables: their features, the bytes of their rows, their device, and the settings that they train with.

A row is its weights and its state: the optimizer's float32 numbers, or a quantized row's scale and bias. A *record* is
the two side by side, which is how rows travel between storages.
"""

import hashlib
import operator
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hotrow.spec.optimizers import OPTIMIZERS, Optimizer
from hotrow.spec.table import POOLINGS, QUANTIZED_DTYPES, Table

# In the order of the row formats in specs.h.
BITS_PER_WEIGHT = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "int4": 4}
UNPOOLED = POOLINGS.index(None)
MAX_POOLED = POOLINGS.index("max")
WINNERS = len(POOLINGS)  # only in queries; see shared/max_pooling.h


class Feature(NamedTuple):
    name: str
    table: int
    pooling: int  # a position in POOLINGS


def _refuse_repeats(kind: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} {kind} are named {name!r}")


def _key(seed: int, name: str) -> int:
    """What a table's initial values and rounding noise are drawn from. It is part of the storage format."""
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


class Layout:
    """Only the seed, the optimizer's settings and `lr` ever change. `device` is "cpu", or "cuda:" and an index."""

    def __init__(self, tables: Iterable[Table], optimizer: Optimizer | None, seed: int, device: str = "cpu") -> None:
        self.device = device
        self.tables = (tables,) if isinstance(tables, Table) else tuple(tables)
        if not all(isinstance(table, Table) for table in self.tables):
            raise TypeError("tables must be a list of hotrow.Table")
        if not self.tables:
            raise ValueError("there must be at least one table")
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(f"optimizer must be hotrow's {', '.join(OPTIMIZERS)}, or None, not {type(optimizer)}")
        self.optimizer = optimizer
        self.lr = optimizer.lr if optimizer else 0.0
        self.seed = operator.index(seed)
        self.features = tuple(
            Feature(name, number, POOLINGS.index(pooling))
            for number, table in enumerate(self.tables)
            for name, pooling in table.poolings.items()
        )
        _refuse_repeats("tables", (table.name for table in self.tables))
        _refuse_repeats("features", (feature.name for feature in self.features))
        self._table_numbers = {table.name: number for number, table in enumerate(self.tables)}
        self.trains = tuple(table.trainable and optimizer is not None for table in self.tables)
        # Padded to four bytes, so that the state in a record is aligned.
        self.weight_bytes = tuple(-(-table.dim * BITS_PER_WEIGHT[table.dtype] // 32) * 4 for table in self.tables)
        self.state_bytes = tuple(4 * self._state_size(table) for table in self.tables)
        self.record_bytes = tuple(map(operator.add, self.weight_bytes, self.state_bytes))
        self.specs = np.array([self._spec(number) for number in range(len(self.tables))], np.int64)

    def set_seed(self, seed: int) -> None:
        if seed != self.seed:
            self.specs[:] = Layout(self.tables, self.optimizer, seed).specs  # in place, for the caches that hold it
            self.seed = seed

    def _state_size(self, table: Table) -> int:
        if table.dtype in QUANTIZED_DTYPES:
            return 2
        return self.optimizer.state_size(table.dim) if self.optimizer and table.trainable else 0

    def _spec(self, number: int) -> tuple[int, ...]:
        """The fields of `TableSpec` in specs.h."""
        table = self.tables[number]
        return (
            table.rows,
            table.dim,
            list(BITS_PER_WEIGHT).index(table.dtype),
            self.weight_bytes[number],
            self.state_bytes[number],
            self.trains[number],
            _key(self.seed, table.name),
            int(np.float64(table.init_range).view(np.int64)),
        )

    def table_number(self, table: str | int | Table) -> int:
        """The position of a table that is given by name, by position or as itself."""
        if isinstance(table, (str, Table)):
            name = table if isinstance(table, str) else table.name
            if name not in self._table_numbers:
                raise ValueError(f"there is no table named {name!r}; the tables are {list(self._table_numbers)}")
            return self._table_numbers[name]
        if not 0 <= operator.index(table) < len(self.tables):
            raise ValueError(f"there is no table {table}; there are {len(self.tables)} tables")
        return operator.index(table)
