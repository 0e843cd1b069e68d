from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from hotrow.arrays import Array
from hotrow.cpu.store.control import Log
from hotrow.spec import CachePlan, Groups, Layout, Query, Rows


class TablesBackend(Protocol):
    """The embedding tables. A function that takes `rows` runs inside `LocalStorage.visit`.

    `gradients` is one array in the shape of a joined lookup, or a list with an array for each feature of the query.
    The gradient of a table's row is the sum, over the row's entries in `Groups.positions`, of the bag's gradient times
    the entry's weight, divided by the bag's number of items for a mean.
    Only lookups take max features, whose rules are in shared/max_pooling.h.
    The tables are on `layout.device`. A GPU's functions take arrays from the host as well as its own.
    """

    def snapshot_ids(self, indices: Array, offsets: Array, /) -> tuple[Array, Array]:
        """int64 copies of both. Raises ValueError unless the offsets rise from 0 to the number of ids."""

    def check_bounds(
        self, rows_per_table: Array, indices: Array, offsets: Array, repair: bool, /
    ) -> tuple[int, int, int, int, int]:
        """The numbers of bad offsets and of bad ids, and the table, position and value of the first bad id.

        With `repair`, offsets are clamped and bad ids become 0, in place. Without it, bad offsets raise ValueError.
        """

    def find_bad_ids(self, query: Query, repaired: Array, /) -> tuple[int, int, int]:
        """The number of bad ids, and the feature and position of the first. They become -1 in `repaired`, if given."""

    def group_by_row(self, query: Query, background: bool, /) -> tuple[Array, Array, Array, Array]:
        """The fields of `Groups`. With `background`, on this thread only."""

    def lookup_rows(self, query: Query, like: Array, joined: bool, rows: Rows, /) -> Array:
        """Each feature's pooled or unpooled rows, as float32 of the kind of `like`: in a list, or `joined`.

        Joined, pooled features stand side by side and unpooled ones below each other.
        """

    def lookup_into(self, query: Query, out: Array, starts: Array, rows: Rows, /) -> None:
        """As `lookup_rows`, but each feature's rows go to the flat float32 `out`, from its entry of `starts` on."""

    def weight_gradients(self, query: Query, like: Array, gradients: Array, rows: Rows, /) -> Array:
        """The gradient of `query.weights`."""

    def check_gradient(self, query: Query, gradients: Array, scale: float, /) -> None:
        """Raises FloatingPointError if the squares of `scale` times some row's gradient have no finite sum in float32.

        What reaches no row of a training table does not count. On a GPU the host waits for the answer.
        """

    def update_rows(
        self, query: Query, gradients: Array, scale: float, rules: Array, steps: Array, checked: bool, rows: Rows, /
    ) -> None:
        """Steps each row once with `scale` times its gradient, and counts a step for each training table queried.

        `rules` is from `Layout.rules`. Unless the gradient is `checked` already, it first raises what
        `check_gradient` would, and changes nothing.
        """

    def sum_by_row(self, query: Query, groups: Groups, gradients: Array, /) -> dict[int, Array]:
        """For each training table queried, its rows' gradients in the order of `groups.ids`."""

    def read_records(self, query: Query, rows: Rows, /) -> Array:
        """A uint8 ndarray [ids, record bytes], for a query of one feature."""

    def write_rows(self, query: Query, values: Array, rows: Rows, /) -> None:
        """Stores float32 weights, or uint8 records, for a query of one feature. The last of a row's entries wins.

        Weights saturate in a 16-bit table. Their row's optimizer state starts afresh if any of it is NaN or overflowed.
        """

    def table_arrays(self, layout: Layout, shapes: Sequence[tuple[int, int]], /) -> list[Array]:
        """uint8 arrays of zeros, each aligned to a CPU cache line. Raises MemoryError if they do not fit."""

    def turn(self, layout: Layout, /) -> AbstractContextManager[object]:
        """A context for touching those arrays directly, after the work on them that is still queued on a device."""

    def row_cache(self, layout: Layout, plan: CachePlan, log: Log, inherited: bool, /) -> Any:
        """An empty cache with the methods of the CPU's `RowCache`. If it is `inherited`, a forked child may use it."""

    def locate_rows(
        self,
        cache: Any,
        query: Query,
        addressing: Array,
        group: Callable[[], Groups] | None,
        reads: bool,
        background: bool,
        /,
    ) -> tuple[Any, Rows]:
        """Locks the query's rows in that cache, and gives the lease. `group` is given if they are to be changed.

        Unless the caller `reads` them, hits are not counted. With `background`, on one thread or on a side stream.
        """

    def initialize_tables(self, layout: Layout, addressing: Array, /) -> None:
        """Gives every row its first weights. An optimizer's state is left as it is."""


class EmbeddingsBackend(TablesBackend, Protocol):
    """Adds what only tables on the CPU offer."""

    def sum_into(self, query: Query, groups: Groups, gradients: Array, out: Array, starts: Array, /) -> None:
        """As `sum_by_row`, but each table's sums go to the flat float32 `out`, from its entry of `starts` on."""

    def initial_records(self, layout: Layout, table: int, ids: Array, /) -> Array:
        """uint8 [ids, record bytes]: those rows as they are before anything writes them."""
