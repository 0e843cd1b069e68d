from collections.abc import Sequence
from typing import Any, Protocol

from hotrow.arrays import Array


class JaggedBackend(Protocol):
    """Sequences of rows. Values are [total, ...], and a row is everything after the first axis.

    `*offsets` are n nested levels, outermost first: each divides the sequences of the next, and the last divides the
    rows. Their padded form is [B, L1, ..., Ln, ...], and keeps the first Lk entries at level k. Offsets that do not
    start at 0, that decrease, or that end elsewhere than at the number of things they divide raise ValueError.
    """

    def jagged_to_padded_dense(
        self, values: Array, max_lengths: Sequence[int], padding_value: Any, *offsets: Array
    ) -> Array:
        """The padded form, for any dtype. `padding_value` is a Python scalar that the dtype can hold."""

    def jagged_padded_product(self, x: Array, y: Array, max_lengths: Sequence[int], *offsets: Array) -> Array:
        """The padded form of x * y, with zeros for padding."""

    def dense_to_jagged(self, dense: Array, total: int | None, *offsets: Array) -> Array:
        """The values of a padded array of any dtype. Rows that it has no place for are zero.

        `total` is their number where the caller knows it, which lets a traced graph know it too.
        """

    def jagged_dense_add(self, values: Array, dense: Array, *offsets: Array) -> Array:
        """values + dense_to_jagged(dense)."""

    def jagged_dense_mul(self, values: Array, dense: Array, *offsets: Array) -> Array:
        """values * dense_to_jagged(dense), but exactly zero in the rows that `dense` has no place for."""

    def jagged_softmax(self, values: Array, offsets: Array) -> Array:
        """Softmax along the rows of each sequence, separately for each element of a row."""

    def jagged_softmax_backward(self, grad: Array, output: Array, offsets: Array) -> Array:
        """(grad - sum(grad * output)) * output, summing along the rows of each sequence."""

    def jagged_index_select(self, values: Array, offsets: Array, indices: Array) -> tuple[Array, Array]:
        """The values, of any dtype, and the offsets, in the dtype of `offsets`, of the sequences `indices`.

        An index outside [0, B) raises IndexError, and a total that the offsets' dtype cannot hold ValueError.
        """

    def jagged_index_select_backward(self, grad: Array, offsets: Array, indices: Array, total: int) -> Array:
        """For each sequence of `offsets`, which end at `total`, the sum of `grad` over its selected copies."""

    def jagged_reduce(self, values: Array, offsets: Array, mode: str) -> Array:
        """[B, ...]: the "sum", "mean" or "max" of each sequence's rows, and zeros for none. A NaN is the largest."""

    def jagged_max_backward(self, grad: Array, values: Array, maxima: Array, offsets: Array) -> Array:
        """Zeros like `values`, with `grad` at the first row of each sequence that has its column's maximum."""

    def jagged_repeat(self, rows: Array, offsets: Array, total: int | None, mean: bool) -> Array:
        """Row i for every row of sequence i, in any dtype; if `mean`, divided by that sequence's length."""

    def jagged_positions(self, offsets: Array, total: int | None) -> Array:
        """Each row's number within its sequence, in the dtype of `offsets`."""

    def lengths_to_offsets(self, lengths: Array) -> Array:
        """0 and then the running sums, in the same dtype. A negative length or an overflow raises ValueError."""
