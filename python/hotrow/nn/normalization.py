"""Torch's normalization modules, with their arguments, parameters and `state_dict` keys, on hotrow's kernels."""

import math
from collections.abc import Callable, Sequence

import torch

from hotrow.nn.inputs import needs_torch
from hotrow.ops.normalization import layer_norm, rms_norm

__all__ = ["LayerNorm", "RMSNorm"]

_FLOAT32_EPS = torch.finfo(torch.float32).eps


class LayerNorm(torch.nn.LayerNorm):
    """A `torch.nn.LayerNorm` that is computed by `hotrow.layer_norm`, with torch's arguments and parameters."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if needs_torch(input):
            return super().forward(input)
        return _over_last_axes(layer_norm, self.normalized_shape, input, (self.weight, self.bias), self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """A `torch.nn.RMSNorm` that is computed by `hotrow.rms_norm`, with torch's arguments and parameters.

    As in torch, `eps=None` means the machine epsilon of float32.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if needs_torch(x):
            return super().forward(x)
        eps = _FLOAT32_EPS if self.eps is None else self.eps
        return _over_last_axes(rms_norm, self.normalized_shape, x, (self.weight,), eps)


def _over_last_axes(
    norm: Callable[..., torch.Tensor],
    shape: tuple[int, ...],
    x: torch.Tensor,
    parameters: Sequence[torch.Tensor | None],
    eps: float,
) -> torch.Tensor:
    if tuple(x.shape)[-len(shape) :] != shape:
        raise ValueError(f"the input's shape must end with {list(shape)}, but is {list(x.shape)}")
    if len(shape) == 1:
        return norm(x, *parameters, eps)
    flat = [None if parameter is None else parameter.flatten() for parameter in parameters]
    return norm(x.reshape(*x.shape[: -len(shape)], math.prod(shape)), *flat, eps).reshape(x.shape)
