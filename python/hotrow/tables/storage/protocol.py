"""All that `Embeddings` asks of the place where its rows live. Its arguments have been checked.

With several ranks, every method is collective and concerns all ranks' rows, unless it says otherwise.
"""

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from hotrow.arrays import Array
from hotrow.progress import Progress
from hotrow.spec import Layout, Query
from hotrow.store import Chunk, Ids, Records
from hotrow.store.following import Position
from hotrow.tables.changes import Changes
from hotrow.tables.gradient import Gradient
from hotrow.tables.history import Clock, History
from hotrow.tables.holding import Hold

Result = TypeVar("Result")


class Standing(enum.Enum):
    """How the current rows stand to those that a directory opens with."""

    COMMITTED = enum.auto()
    CHANGED = enum.auto()  # by training or another write, which the end of the program keeps
    LOADED = enum.auto()  # from elsewhere and not written since, so that only a checkpoint or `close` commits them
    RESTORED = enum.auto()  # and not written since, so that only a checkpoint commits them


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
    admitted: Counter[str] = field(default_factory=Counter, hash=False)  # these three by table
    waiting: Counter[str] = field(default_factory=Counter, hash=False)
    expired: Counter[str] = field(default_factory=Counter, hash=False)

    @property
    def hit_rate(self) -> float:
        return self.hits / (self.hits + self.misses) if self.misses else 1.0


class Source(NamedTuple):
    """Rows to take the place of all others, or of those of some `tables`. Only the former bring a seed and a clock."""

    name: str
    history: History
    tables: list[int] | None
    row_counts: list[int]
    size: int  # about that of all chunks
    chunks: Callable[[Progress], Iterator[Chunk]]  # a row may come several times, and the last counts


class RowArrays(NamedTuple):
    """The live memory of plain arrays."""

    weights: list[Array]  # for each table, uint8 [rows, bytes]
    state: list[Array]
    steps: Array
    ids: Callable[[int], Ids]  # of a table's rows, in order
    access: Callable[[], AbstractContextManager[object]]  # for touching them
    before_next_write: Callable[[Any, Callable[[Any], None]], None]  # calls the second on the first, if that lives


class Ranks:
    """The processes that hold a storage, here just one. `call` names what they do, so that a stray one finds out."""

    def __init__(self, rank: int = 0, count: int = 1) -> None:
        self.rank, self.count = rank, count

    def fail(self, error: Exception) -> None:
        """Has the other ranks raise the like of `error` when they next meet this one."""

    def gather(self, call: str, compute: Callable[[], Any]) -> list[Any]:
        """What each rank computes, which must suit JSON."""
        return [compute()]

    def from_first(self, call: str, compute: Callable[[], Any]) -> Any:
        """What rank 0 computes."""
        return self.gather(call, compute if self.rank == 0 else lambda: None)[0]

    def all_to_all(self, call: str, parts: Sequence[Array]) -> list[Array]:
        """Gives each rank the bytes of its part. Returns uint8 arrays, one from each rank."""
        return [np.ascontiguousarray(parts[0]).reshape(-1).view(np.uint8)]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """For work after which the ranks meet."""
        try:
            yield
        except Exception as error:
            self.fail(error)
            raise

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """No rank goes on from here unless the work succeeded on all."""
        with self.failing_together():
            yield
        self.gather(call, tuple)


class Storage(Protocol):
    layout: Layout
    path: str | None  # with links resolved
    read_only: bool
    ranks: Ranks
    standing: Standing
    hold: Hold

    @property
    def clock(self) -> Clock | None: ...

    # Some rows. Any thread may call these.

    def lookup(self, query: Query, like: Array, joined: bool, keep: bool) -> Array:
        """As the back end's `lookup_rows`. With `keep` an update is expected, and the rows stay locked for it."""

    def read_natively(self, work: Callable[..., Array | None]) -> Array | None:
        """Local, on the CPU. For work that finds its rows itself: `work(addressing)` if they are in plain arrays, and
        `work(addressing, cache, gate)` if in a cache. It may run twice. None if the rows are elsewhere.
        """

    def weight_gradients(self, query: Query, grads: Sequence[Array], joined: bool, keep: bool) -> Array:
        """Local. A tensor with the gradient of `query.weights`, from those of an earlier lookup's results."""

    def winners(self, query: Query, afresh: bool) -> list[Array]:
        """As `find_winners`, from the current rows. Unless `afresh` it is local, and gives what a lookup has noted."""

    def deliver(self, call: str, gradient: Gradient | None) -> Gradient | None:
        """All ranks' gradients of the rows that this rank holds. Their sum over the ranks is what it was."""

    def update(self, gradient: Gradient) -> None:
        """One step with the mean of the ranks' gradients, or after an error none."""

    def write(self, query: Query, weights: Array) -> None:
        """Sets the float32 weights of one table's rows."""

    def prefetch(self, query: Query) -> None:
        """Starts to load and lock the query's rows, and returns at once."""

    def skip_prefetch(self, error: Exception) -> None:
        """In place of `prefetch`, for a batch that was refused. The error is raised now, or by the batch's lookup."""

    def unlock(self, query: Query) -> None:
        """Local. Ends the query's locks, if it has any."""

    # All rows. The caller holds `exclusive`.

    def exclusive(self, afresh: bool = False) -> AbstractContextManager[object]:
        """Local. Keeps other threads' updates and lookups out. Only with `afresh` may it refuse to nest."""

    def require_writable(self) -> None:
        """Local."""

    def count_rows(self) -> list[int]:
        """How many rows of each table `scan` gives."""

    def count_steps(self) -> list[int]:
        """How many updates each table has had."""

    def history(self) -> History:
        """Rank 0 gets all the waiting ids."""

    def contains(self, table: int, ids: Ids) -> Array:
        """Which of the rows exist, as an ndarray. No id is -1."""

    def delete(self, table: int, ids: Ids) -> None:
        """No id is -1."""

    def advance(self, time: int | float) -> list[int]:
        """Sets the clock, and returns how many rows of each table that has removed."""

    def purge(self) -> bool:
        """Rids some files of dead rows. Once it returns False, those that the next commit will name have none."""

    def existing(self, table: int | None) -> Iterator[Chunk]:
        """Local. The rows that exist, of one table or of all. The caller may leave `exclusive` before it takes any."""

    def holds(self, table: int, ids: Ids) -> Array:
        """Local. Which of the ids are this rank's."""

    def scan(self, only_existing: bool = False) -> Iterator[Chunk]:
        """Every row that may differ from its first value, once. Rank 0 gets them all.

        A store takes all that it is given to exist, so what goes to one must be `only_existing`.
        """

    def scan_table(self, table: int) -> Iterator[Chunk]:
        """The same for one table."""

    def reader(self) -> Callable[[int, Ids], Records]:
        """What reads the records of a table's rows, on the host. Like `scan`, it needs no room on the disk."""

    def overwrite(self, table: int, chunks: Iterable[Chunk], steps: int | None) -> None:
        """Takes records, of which each rank keeps its own, and sets the table's count of `steps` if that is given."""

    def replace(self, source: Source) -> None:
        """If the source is damaged, nothing changes."""

    def repair(self) -> dict[int, Ids]:
        """Local. Gives damaged rows their first values, and returns their ids."""

    # Checkpoints. The caller holds `exclusive`.

    @property
    def durable(self) -> bool:
        """Local. Whether a commit is possible, and would outlast the process."""

    def checkpoint(self, extra: bytes | None, keep: bool) -> int:
        """As `Store.checkpoint`. Returns its id."""

    def commit(self) -> None:
        """Makes the current rows those that the directory opens with."""

    def commit_at_end(self) -> None:
        """Local. The same once every rank has done it, and nothing may follow."""

    def checkpoints(self) -> list[int]:
        """Local."""

    def restore(self, id: int | None, token: int | None) -> bytes | None: ...

    def release(self, id: int) -> None: ...

    # For read-only tables beside their writer. The caller is in `hold.moving`, and holds no `exclusive`.

    @property
    def follows(self) -> bool:
        """Local. Whether these are such tables. Then that holds for `restore` too."""

    def position(self) -> Position:
        """Local."""

    def refresh(self) -> bool:
        """Moves to the writer's last commit, and returns whether that was another."""

    # The storage itself. All of these are local. One that cannot be pickled raises TypeError.

    def stats(self) -> Stats: ...

    def local(self) -> tuple["Local", list[int]]:
        """The storage of this rank's rows. If it is a shard: the rank, the number of ranks, and each table's owner."""

    def row_arrays(self) -> RowArrays | None:
        """None if a store holds the rows."""

    def moved_to(self, layout: Layout) -> "Storage":
        """The same rows on the layout's device, in place of this storage. If there is no room, nothing changes."""

    def close(self) -> None:
        """Lets go of the files, and commits nothing."""


class Local(Storage, Protocol):
    """One process's rows. The caller holds `exclusive`."""

    changes: dict[str, Changes]  # by publication
    scans_in_place: bool  # whether a scan sees later changes

    def track_changes(self, publication: str) -> Changes:
        """Afresh."""

    def peek(self, table: int, ids: Ids) -> tuple[Array, Records]:
        """Which of the rows exist, and the records of those."""

    def read_in_place(self, table: int, work: Callable[[Iterator[Chunk]], Result]) -> Result | None:
        """Has `work` read the weights of all of a table's ids, perhaps twice. None for a store. Any thread may call."""
        return None
