from typing import Protocol

from hotrow.arrays import Array


class NormalizationBackend(Protocol):
    """Reductions along the last axis of `x`, which has at least one axis.

    Results and `grad` have the shape and dtype of `x`. `weight` and `bias` have one entry per column, each in any of
    the floating dtypes; None stands for ones and zeros. The gradients of the norms need only `x`, so the forward
    pass returns no statistics.
    """

    def layer_norm(self, x: Array, weight: Array | None, bias: Array | None, eps: float) -> Array:
        """(x - mean) / sqrt(variance + eps) * weight + bias, with the biased variance."""

    def rms_norm(self, x: Array, weight: Array | None, eps: float) -> Array:
        """x / sqrt(mean(x * x) + eps) * weight."""

    def softmax(self, x: Array) -> Array:
        """exp(x - max) / sum(exp(x - max)). A row that holds NaN, +inf or nothing but -inf becomes NaN."""

    def layer_norm_backward(
        self, grad: Array, x: Array, weight: Array | None, eps: float, with_parameters: bool
    ) -> tuple[Array, Array | None, Array | None]:
        """The gradients of x, weight and bias. The last two are float32, or None unless `with_parameters`."""

    def rms_norm_backward(
        self, grad: Array, x: Array, weight: Array | None, eps: float, with_parameters: bool
    ) -> tuple[Array, Array | None]:
        """The gradients of x and weight. The second is float32, or None unless `with_parameters`."""

    def softmax_backward(self, grad: Array, output: Array) -> Array:
        """(grad - sum(grad * output)) * output."""
