from typing import Protocol

from hotrow.arrays import Array


class DenseBackend(Protocol):
    """Matrix products. An activation is None, "relu", "gelu", "silu" or "sigmoid"; a bias has any floating dtype."""

    def linear(self, x: Array, weight: Array, bias: Array | None, activation: str | None) -> Array:
        """activation(x weight^T + bias), for x [..., K] and weight [N, K]."""

    def linear_keeping_input(self, x: Array, weight: Array, bias: Array | None, activation: str) -> tuple[Array, Array]:
        """`linear`, and the input of its activation."""

    def activation_backward(self, grad: Array, saved: Array, activation: str) -> tuple[Array, Array]:
        """The gradient of the activation's input, and its `sum_rows`.

        `saved` is the activation's input for "gelu" and "silu", and its output for the others.
        """

    def sum_rows(self, x: Array) -> Array:
        """The float32 sum over every axis but the last."""

    def pack_weight(self, weight: Array, dtype: str) -> Array:
        """A copy of weight [N, K] as "float32", "bfloat16" or "int8", in an order that only `packed_linear` reads."""

    def packed_linear(
        self, x: Array, packed: Array, out_features: int, dtype: str, bias: Array | None, activation: str | None
    ) -> Array:
        """`linear` with the result of `pack_weight`; x has any floating dtype, and the result has the same."""

    def matmul(self, a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Array:
        """The product over the last two axes, each operand transposed first if asked. Leading axes are equal."""

    def dot_interaction(self, x: Array) -> Array:
        """x[:, i] . x[:, j] for x [B, F, D] and each j < i, ordered by i and then j."""

    def dot_interaction_backward(self, grad: Array, x: Array) -> Array:
        """The gradient of x."""

    def joined_interaction(self, dense: Array, x: Array) -> Array:
        """dense [B, D], and beside it the `dot_interaction` of it and x [B, F, D], with dense as the first feature.

        The result has the dtype of dense. x has any floating dtype, and may be rounded to that.
        """

    def joined_interaction_backward(self, grad: Array, dense: Array, x: Array) -> tuple[Array, Array]:
        """The gradients of dense and of x, each in its own dtype."""

    def dropout(self, x: Array, seed: Array, p: float) -> Array:
        """x times the mask of shared/dropout.h. `seed` is an int64 array without axes."""
