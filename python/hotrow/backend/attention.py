from typing import Any, Protocol

from hotrow.arrays import Array


class AttentionBackend(Protocol):
    """Attention and the batched products. Sequence i is rows [offsets[i], offsets[i + 1])."""

    def jagged_dense_bmm(self, values: Array, offsets: Array, dense: Array) -> Array:
        """[total, N]: the rows of sequence i of values [total, K] times dense[i], of dense [B, K, N]."""

    def jagged_jagged_bmm(self, x: Array, y: Array, offsets: Array) -> Array:
        """[B, M, N]: x^T y over the rows of each sequence, for x [total, M] and y [total, N]."""

    def jagged_attention(
        self, q: Array, k: Array, v: Array, offsets: Array, causal: bool, activation: str, scale: float
    ) -> tuple[Array, Array]:
        """activation(scale q k^T) v for each sequence and head, in the shape of v, and the softmax's statistics.

        q and k are [total, heads, dim] and v is [total, heads, value_dim]. With `causal`, later keys weigh nothing.
        The statistics are float32. For "softmax" they are [2, heads, total]: each query's largest scaled score, and its
        sum of exp(scaled score - largest). For "silu" they are [0, heads, total].
        """

    def jagged_attention_backward(
        self,
        grad: Array,
        q: Array,
        k: Array,
        v: Array,
        out: Array | None,
        statistics: Array,
        offsets: Array,
        causal: bool,
        activation: str,
        scale: float,
    ) -> tuple[Array, Array, Array]:
        """The gradients of q, k and v, given what `jagged_attention` returned. `out` is None for "silu"."""

    def jagged_attention_with_options(
        self, q: Array, k: Array, v: Array, offsets: Array, causal: bool, activation: str, scale: float, *options: Any
    ) -> tuple[Array, Array]:
        """`jagged_attention` with the fields of an `AttentionOptions`, by the rules of shared/attention.h.

        The result has the rows of q. A query that sees no key gets zeros, and a sum of 1 in the statistics.
        """

    def jagged_attention_with_options_backward(
        self,
        grad: Array,
        q: Array,
        k: Array,
        v: Array,
        out: Array | None,
        statistics: Array,
        offsets: Array,
        causal: bool,
        activation: str,
        scale: float,
        with_biases: bool,
        *options: Any,
    ) -> tuple[Array, Array, Array, Array | None, Array | None]:
        """The gradients of q, k and v; and if `with_biases`, in float32, of the position and time biases that exist."""
