"""The linear layer."""

import torch

from hotrow.functional.dense.linear import check_activation, linear

__all__ = ["Linear"]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters and initial values, and a fused `activation`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation: str | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_activation(activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.with_activation(input, self.activation)

    def with_activation(self, input: torch.Tensor, activation: str | None) -> torch.Tensor:
        """`forward`, with `activation` in place of the layer's own."""
        return linear(input, self.weight, self.bias, activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"
