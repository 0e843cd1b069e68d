"""The description of one table."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from hotrow.arrays import FLOAT_DTYPES, LARGEST_FLOATS, as_integer
from hotrow.spec.optimizers import OPTIMIZERS, Optimizer, check_setting

POOLINGS = ("sum", "mean", None, "max")
QUANTIZED_DTYPES = ("int8", "int4")
MOST_ROWS = 2**63 - 1
WIDEST_ROW = 2**24
HIGHEST_THRESHOLD = 2**29


def check_count(name: str, value: Any, most: int) -> int:
    if not 1 <= (value := as_integer(name, value)) <= most:
        raise ValueError(f"{name} must be from 1 to {most:,}, not {value}")
    return value


def check_optimizer(name: str, optimizer: Any) -> Optimizer | None:
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"{name} must be hotrow's {', '.join(OPTIMIZERS)}, or None, not {type(optimizer)}")
    return optimizer


@dataclass(frozen=True)
class Table:
    """Describes one embedding table: `rows` vectors of `dim` numbers each.

    A `Table` holds no rows. Pass a list of them to `Embeddings`, which makes the rows. The arguments become read-only
    attributes, and the attribute `poolings` maps each feature to its pooling.

    `admit_after`, `expire_after` and `max_rows` keep a table at a steady size while new ids arrive. They need
    `Embeddings` with a `path` or `cache_bytes`.

    Args:
        name: Identifies the table in calls and in files.
        rows: The ids go from 0 to `rows - 1`. With a `path` or `cache_bytes`, only rows that were written take space,
            so it may be as large as `2**63 - 1`.
        pooling: How the rows of a bag, which is one sample's ids for a feature, become one vector: "sum", "mean" or
            "max". With None, each id gives its own row.
        features: The names of the model's inputs that read this table. By default there is one, named like the table. A
            mapping from names to poolings gives each feature its own pooling.
        dtype: How the rows are stored: "float32", "bfloat16" or "float16". Lookups give float32 in any case. Tables of
            "int8" and "int4" come from `Embeddings.quantize`.
        init_range: A row's first values are uniform between `-init_range` and `init_range`.
        trainable: If False, updates leave this table as it is.
        optimizer: Trains this table, in place of the optimizer that the other tables share.
        admit_after: An id has no row, and reads as zeros, until updates have seen it this many times.
        max_waiting: About how many ids are counted for `admit_after` at once. Beyond that, those that were seen longest
            ago are forgotten.
        expire_after: `Embeddings.advance` removes a row that was last updated or written longer ago than this, in the
            unit of its clock.
        max_rows: `Embeddings.advance` then removes the oldest rows until no more than this many are left.
    """

    name: str
    rows: int
    dim: int
    pooling: str | None = "sum"
    features: Sequence[str] | Mapping[str, str | None] | None = field(default=None, compare=False)
    _: KW_ONLY
    dtype: str = "float32"
    init_range: float = 0.01
    trainable: bool = True
    optimizer: Optimizer | None = None
    admit_after: int | None = None
    max_waiting: int = 2**22
    expire_after: float | None = None
    max_rows: int | None = None
    poolings: Mapping[str, str | None] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a table's name must be a string, not {type(self.name).__name__}")
        of_table = f"of table {self.name!r}"
        dtype = getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")
        if dtype not in FLOAT_DTYPES + QUANTIZED_DTYPES:
            raise TypeError(f"the dtype {of_table} must be float32, bfloat16 or float16, not {dtype}")
        largest = LARGEST_FLOATS.get(dtype, LARGEST_FLOATS["bfloat16"])
        settled = {
            "rows": check_count(f"rows {of_table}", self.rows, MOST_ROWS),
            "dim": check_count(f"dim {of_table}", self.dim, WIDEST_ROW),
            "poolings": (poolings := self._feature_poolings(of_table)),
            "dtype": dtype,
            "init_range": check_setting(f"init_range {of_table}", self.init_range, largest),
            "trainable": bool(self.trainable) and dtype in FLOAT_DTYPES,
            "optimizer": check_optimizer(f"the optimizer {of_table}", self.optimizer),
            "max_waiting": check_count(f"max_waiting {of_table}", self.max_waiting, MOST_ROWS),
        }
        for name, most in ("admit_after", HIGHEST_THRESHOLD), ("max_rows", MOST_ROWS):
            if (value := getattr(self, name)) is not None:
                settled[name] = check_count(f"{name} {of_table}", value, most)
        if self.expire_after is not None:
            settled["expire_after"] = check_setting(f"expire_after {of_table}", self.expire_after)
        if self.features is not None:  # a copy of the same kind, so that `dataclasses.replace` means what it says
            settled["features"] = dict(poolings) if isinstance(self.features, Mapping) else tuple(poolings)
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    @property
    def ages(self) -> bool:
        """Whether `advance` may remove its rows."""
        return self.expire_after is not None or self.max_rows is not None

    @property
    def absent_range(self) -> float:
        """The `init_range` of what an id without a row reads as."""
        return 0.0 if self.admit_after else self.init_range

    def _feature_poolings(self, of_table: str) -> dict[str, str | None]:
        features = [self.name] if self.features is None else self.features
        # A set's order, and so that of a lookup's columns, would change from run to run.
        if isinstance(features, str | set | frozenset) or not all(isinstance(feature, str) for feature in features):
            raise TypeError(f"features {of_table} must be a list of names, or a mapping from names to poolings")
        poolings: dict[str, Any] = (
            dict(features) if isinstance(features, Mapping) else dict.fromkeys(features, self.pooling)
        )
        if len(poolings) != len(features):
            raise ValueError(f"features {of_table} has a name twice: {list(features)}")
        for pooling in (self.pooling, *poolings.values()):
            if pooling not in POOLINGS:
                raise ValueError(f"the pooling {of_table} must be 'sum', 'mean', 'max' or None, not {pooling!r}")
        return poolings

    def __hash__(self) -> int:
        return hash((self.name, self.rows, self.dim))
