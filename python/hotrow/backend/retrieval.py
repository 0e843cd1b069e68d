from typing import Protocol

from hotrow.arrays import Array


class RetrievalBackend(Protocol):
    """Products of rows x [N, D] with items [V, D]. Ids are int32 or int64; a bad one raises IndexError."""

    def linear_cross_entropy(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        targets: Array,
        scale: float,
        ignore_index: int,
        reduction: str,
        for_x: bool,
        for_weight: bool,
    ) -> tuple[Array, Array, Array, Array]:
        """The loss, its slopes by x and by weight, and its statistics: all float32, and zero for ignored rows.

        The first slopes are the gradient of each row's own loss by that row, and the second that of the whole loss,
        or of its sum. Each has no rows unless it is asked for. The statistics are [4, N]: the largest logit,
        1 / sum(exp(logit - largest)), 1 - the target's probability, and the weight of the row's loss in the result.
        """

    def linear_cross_entropy_backward(
        self,
        grad: Array,
        x: Array,
        weight: Array,
        bias: Array | None,
        targets: Array,
        statistics: Array,
        scale: float,
        ignore_index: int,
        for_weight: bool,
        for_bias: bool,
    ) -> tuple[Array | None, Array | None]:
        """The gradient of weight, and the float32 one of the bias, given the float32 `grad` of each row's loss."""

    def gather_dot(self, x: Array, weight: Array, ids: Array) -> Array:
        """x[n] . weight[ids[n, k]] in the dtype of both, or 0 for the id -1."""

    def gather_dot_backward(
        self, grad: Array, x: Array, weight: Array, ids: Array, for_x: bool, for_weight: bool
    ) -> tuple[Array | None, Array | None]:
        """The gradients of x and weight. `grad` and `weight` may each have any floating dtype."""

    def top_k(
        self, queries: Array, items: Array, k: int, exclude_ids: Array | None, exclude_offsets: Array | None
    ) -> tuple[Array, Array]:
        """As `hotrow.top_k`."""

    def packed_top_k(
        self,
        queries: Array,
        packed: Array,
        count: int,
        dtype: str,
        k: int,
        exclude_ids: Array | None,
        exclude_offsets: Array | None,
    ) -> tuple[Array, Array]:
        """`top_k` with the result of `pack_weight` for `count` items."""
