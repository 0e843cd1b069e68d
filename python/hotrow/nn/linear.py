"""The linear layer."""

import torch
import torch.nn.functional as F

from hotrow.nn.inputs import needs_torch
from hotrow.ops.dense.linear import check_activation, linear

__all__ = ["Linear"]


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` that is computed by `hotrow.linear`, and can apply an activation in the same pass.

    It has the same parameters and initial values as torch's layer. `activation` is "relu", "gelu", "silu", "sigmoid" or
    None, and the other arguments are torch's.
    """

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
        if not needs_torch(input):
            return linear(input, self.weight, self.bias, activation)
        output = F.linear(input, self.weight, self.bias)
        return output if activation is None else getattr(F, activation)(output)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"
