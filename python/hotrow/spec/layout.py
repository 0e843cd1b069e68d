"""One set of tables: their features, the bytes of their rows, their device, and the settings that they train with.

A row is its weights and its state: the optimizer's float32 numbers, or a quantized row's scale and bias. A *record* is
the two side by side, which is how rows travel between storages.
"""

import hashlib
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hotrow.arrays import Array
from hotrow.spec.optimizers import OPTIMIZERS, SGD, Optimizer, check_setting
from hotrow.spec.table import POOLINGS, QUANTIZED_DTYPES, Table, check_optimizer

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
    """Only the seed and the optimizers' settings ever change. `device` is "cpu", or "cuda:" and an index.

    `kept_state` names, for tables that do not train now, the kind of optimizer whose state their records hold.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        optimizer: Optimizer | None,
        seed: int,
        device: str = "cpu",
        kept_state: Mapping[str, str | None] | None = None,
    ) -> None:
        self.device = device
        self.tables = (tables,) if isinstance(tables, Table) else tuple(tables)
        if not all(isinstance(table, Table) for table in self.tables):
            raise TypeError("tables must be a list of hotrow.Table")
        if not self.tables:
            raise ValueError("there must be at least one table")
        self.optimizer = check_optimizer("optimizer", optimizer)
        self.lr = optimizer.lr if optimizer else 0.0
        self.own_optimizers = {n: table.optimizer for n, table in enumerate(self.tables) if table.optimizer}
        self.own_lrs = {n: own.lr for n, own in self.own_optimizers.items()}  # like `lr`, checked only by a step
        self._rules: tuple[Any, Array] = None, None
        self.seed = operator.index(seed)
        self.features = tuple(
            Feature(name, number, POOLINGS.index(pooling))
            for number, table in enumerate(self.tables)
            for name, pooling in table.poolings.items()
        )
        self.joined_width = sum(self.tables[feature.table].dim for feature in self.features)  # if all are pooled
        self.has_max = any(feature.pooling == MAX_POOLED for feature in self.features)
        _refuse_repeats("tables", (table.name for table in self.tables))
        _refuse_repeats("features", (feature.name for feature in self.features))
        self._table_numbers = {table.name: number for number, table in enumerate(self.tables)}
        self.trains = tuple(table.trainable and bool(table.optimizer or optimizer) for table in self.tables)
        self.state_kinds = tuple(self._state_kind(table, kept_state or {}) for table in self.tables)
        self.admitting = [number for number, table in enumerate(self.tables) if table.admit_after]
        self.admits = bytes(bool(table.admit_after) for table in self.tables)
        # Padded to four bytes, so that the state in a record is aligned.
        self.weight_bytes = tuple(-(-table.dim * BITS_PER_WEIGHT[table.dtype] // 32) * 4 for table in self.tables)
        self.state_bytes = tuple(4 * self._state_size(number) for number in range(len(self.tables)))
        self.record_bytes = tuple(map(operator.add, self.weight_bytes, self.state_bytes))
        self.specs = np.array([self._spec(number) for number in range(len(self.tables))], np.int64)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks some."""
        Layout.__init__(self, fields["tables"], fields["optimizer"], fields["seed"])
        vars(self).update(fields)

    @property
    def has_optimizer(self) -> bool:
        return bool(self.optimizer or self.own_optimizers)

    def optimizer_of(self, table: int) -> Optimizer | None:
        return self.own_optimizers.get(table, self.optimizer)

    def counts_steps(self, table: int) -> bool:
        """One that has stopped training keeps its count with its optimizer's state."""
        return self.trains[table] or self.state_kinds[table] is not None

    def rules(self) -> Array:
        """float64 [tables, fields of `RuleSpec`], for the next step."""
        lr = self.lr if type(self.lr) is float else check_setting("lr", self.lr)
        settings = lr, self.optimizer, *self.own_optimizers.values(), *self.own_lrs.values()
        if settings != self._rules[0]:
            lr = check_setting("lr", lr)
            rules = np.array([(self.optimizer or SGD(0))._rule_spec(lr)], np.float64).repeat(len(self.tables), 0)
            for table, own in self.own_optimizers.items():
                rules[table] = own._rule_spec(check_setting("lr", self.own_lrs[table]))
            self._rules = settings, rules
        return self._rules[1]

    def like(
        self, device: str | None = None, kept_state: Mapping[str, str | None] | None = None, seed: int | None = None
    ) -> "Layout":
        """The same tables and settings, on another device, or with other kept state or another seed."""
        kinds = {table.name: kind for table, kind in zip(self.tables, self.state_kinds, strict=True)}
        seed = self.seed if seed is None else seed
        layout = Layout(self.tables, self.optimizer, seed, device or self.device, kept_state or kinds)
        layout.lr, layout.own_optimizers, layout.own_lrs = self.lr, dict(self.own_optimizers), dict(self.own_lrs)
        return layout

    def set_seed(self, seed: int) -> None:
        if seed != self.seed:
            self.specs[:] = self.like(seed=seed).specs  # in place, for the caches that hold it
            self.seed = seed  # last, so that after Ctrl-C a second call does it all

    def _state_kind(self, table: Table, kept_state: Mapping[str, str | None]) -> str | None:
        if table.trainable and (optimizer := table.optimizer or self.optimizer):
            return optimizer.kind if optimizer.state_size(table.dim) else None
        return kept_state.get(table.name)

    def _state_size(self, number: int) -> int:
        table, kind = self.tables[number], self.state_kinds[number]
        return 2 if table.dtype in QUANTIZED_DTYPES else OPTIMIZERS[kind].state_size(table.dim) if kind else 0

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
