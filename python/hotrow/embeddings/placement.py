"""Where rows live. A placement only says where a query's rows are; the back end's drivers do all the arithmetic."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from hotrow.arrays import Array
from hotrow.embeddings.query import Groups, Query

Result = TypeVar("Result")


class Access(enum.Enum):
    READ = enum.auto()  # and then end the query's locks
    READ_AND_KEEP = enum.auto()  # an update is expected
    WRITE = enum.auto()  # an update: the rows change if their table trains; then the locks end
    SET = enum.auto()  # likewise, but they change in any table


class Standing(enum.Enum):
    """How the current rows stand to those that a directory opens with."""

    COMMITTED = enum.auto()
    CHANGED = enum.auto()  # by training or another write, which the end of the program keeps
    RESTORED = enum.auto()  # and not written since, so that only a checkpoint commits them


class Rows(NamedTuple):
    """A row's weights are at base + place * stride, and so is its state, with a base and stride of its own.

    With bases of 0 and `weight_bytes`, and strides of 1, a place is the address of a record.
    """

    addressing: Array  # int64 [tables, 4]: weight base, weight stride, state base, state stride, all in bytes
    places: Array = None  # int64, one for each of `groups.ids`; None if a row's place is its id
    id_places: Array = None  # int64, one for each of `query.indices`, -1 for -1; derived if missing
    groups: Groups | None = None  # those that `places` goes with


@dataclass(frozen=True)
class Stats:
    """Counts since the tables were opened, and sizes now. In memory, only `bytes_held` and `pending_bytes` apply."""

    hits: int = 0
    misses: int = 0
    conflict_misses: int = 0
    evictions: int = 0
    locked_lines: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    bytes_held: int = 0
    pending_bytes: int = 0
    lines: int = 0
    cache_bytes: int = 0
    pad_bytes: int = 0
    index_bytes: int = 0
    rows_stored: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / (self.hits + self.misses) if self.misses else 1.0


class Placement(Protocol):
    steps: Array  # int64 [tables]: how many updates each table has had. Changed in place, during a WRITE visit.

    def visit(self, query: Query, access: Access, work: Callable[[Rows], Result]) -> Result:
        """Calls `work` while the query's rows stay where they are and nobody else writes them.

        Any thread may call this. Work that only reads may be run more than once.
        """

    def prefetch(self, query: Query) -> None:
        """Starts to load and lock the query's rows, and returns at once."""

    def release(self, query: Query) -> None:
        """Ends the query's locks, if it has any."""

    def stats(self) -> Stats: ...
