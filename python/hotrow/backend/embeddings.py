from typing import TYPE_CHECKING, Protocol

from hotrow.arrays import Array

if TYPE_CHECKING:
    from hotrow.embeddings.layout import Layout
    from hotrow.embeddings.placement import Rows
    from hotrow.embeddings.query import Groups, Query


class EmbeddingsBackend(Protocol):
    """The embedding tables. A function that takes `rows` runs inside `Placement.visit`.

    `gradients` is one array in the shape of a joined lookup, or a list with an array for each feature of the query.
    The gradient of a table's row is the sum, over the row's entries in `Groups.positions`, of the bag's gradient times
    the entry's weight, divided by the bag's number of items for a mean.
    """

    def snapshot_ids(self, indices: Array, offsets: Array, /) -> tuple[Array, Array]:
        """int64 copies of both. Raises ValueError unless the offsets rise from 0 to the number of ids."""

    def check_bounds(
        self, rows_per_table: Array, indices: Array, offsets: Array, repair: bool, /
    ) -> tuple[int, int, int, int, int]:
        """The numbers of bad offsets and of bad ids, and the table, position and value of the first bad id.

        With `repair`, offsets are clamped and bad ids become 0, in place. Without it, bad offsets raise ValueError.
        """

    def find_bad_ids(self, query: "Query", repaired: Array, /) -> tuple[int, int, int]:
        """The number of bad ids, and the feature and position of the first. They become -1 in `repaired`, if given."""

    def group_by_row(self, query: "Query", alone: bool, /) -> tuple[Array, Array, Array, Array]:
        """The fields of `Groups`. With `alone`, on the calling thread only."""

    def places_by_id(self, query: "Query", groups: "Groups", places: Array, alone: bool, /) -> Array:
        """`Rows.id_places` from `Rows.places`."""

    def lookup_rows(self, query: "Query", like: Array, joined: bool, rows: "Rows", /) -> Array:
        """Each feature's pooled or unpooled rows, as float32 of the kind of `like`: in a list, or `joined`.

        Joined, pooled features stand side by side and unpooled ones below each other.
        """

    def lookup_into(self, query: "Query", out: Array, starts: Array, rows: "Rows", /) -> None:
        """As `lookup_rows`, but each feature's rows go to the flat float32 `out`, from its entry of `starts` on."""

    def weight_gradients(self, query: "Query", like: Array, gradients: Array, rows: "Rows", /) -> Array:
        """The gradient of `query.weights`."""

    def update_rows(
        self, query: "Query", gradients: Array, scale: float, lr: float, steps: Array, rows: "Rows", /
    ) -> None:
        """Steps each row once with `scale` times its gradient, and counts a step for each training table queried."""

    def sum_by_row(self, query: "Query", groups: "Groups", gradients: Array, /) -> dict[int, Array]:
        """For each training table queried, its rows' gradients in the order of `groups.ids`."""

    def sum_into(self, query: "Query", groups: "Groups", gradients: Array, out: Array, starts: Array, /) -> None:
        """As `sum_by_row`, but each table's sums go to the flat float32 `out`, from its entry of `starts` on."""

    def read_records(self, query: "Query", rows: "Rows", /) -> Array:
        """uint8 [ids, record bytes], for a query of one feature."""

    def write_rows(self, query: "Query", values: Array, rows: "Rows", /) -> None:
        """Stores float32 weights, or uint8 records, for a query of one feature. The last of a row's entries wins."""

    def table_memory(self, size: int, /) -> Array:
        """So many zero bytes, aligned to a cache line."""

    def initialize_tables(self, layout: "Layout", addressing: Array, /) -> None:
        """Gives every row its first weights. An optimizer's state is left as it is."""

    def initial_records(self, layout: "Layout", table: int, ids: Array, /) -> Array:
        """uint8 [ids, record bytes]: those rows as they are before anything writes them."""
