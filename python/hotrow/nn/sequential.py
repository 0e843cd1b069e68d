"""A Sequential that computes a linear layer and the activation after it in one call.

The pairs are found anew at each call, and the layers stay as they are. So a slice, a layer called on its own, and a
hook that is added later all see what they would in torch.
"""

from typing import Any

import torch

from hotrow.nn.linear import Linear
from hotrow.nn.packed_linear import PackedLinear
from hotrow.torch_compat import has_hooks

_ACTIVATIONS = {torch.nn.ReLU: "relu", torch.nn.GELU: "gelu", torch.nn.SiLU: "silu", torch.nn.Sigmoid: "sigmoid"}


def _is_observed(layer: torch.nn.Module) -> bool:
    """A hook or an override would see the difference that fusing makes."""
    return has_hooks(layer) or "forward" in layer.__dict__


def fusable_activation(layer: Any, following: Any) -> str | None:
    """The name under which `layer` can apply the module or function `following` itself, if it can."""
    if type(layer) not in (Linear, PackedLinear) or layer.activation is not None or _is_observed(layer):
        return None
    if following is torch.relu:
        return "relu"
    activation = _ACTIVATIONS.get(type(following))
    if activation is None or (activation == "gelu" and following.approximate != "none"):
        return None
    return None if _is_observed(following) else activation


class FusedSequential(torch.nn.Sequential):
    """What `hotrow.optimize` turns a Sequential into."""

    def forward(self, input: Any) -> Any:
        layers: list[Any] = list(self)
        activation = None
        for layer, following in zip(layers, [*layers[1:], None], strict=False):
            if activation is not None:  # the layer before has applied it
                activation = None
            elif (activation := fusable_activation(layer, following)) is not None:
                input = layer.with_activation(input, activation)
            else:
                input = layer(input)
        return input
