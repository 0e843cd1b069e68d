"""Torch's dropout module on hotrow's kernel."""

import torch

from hotrow.nn.inputs import needs_torch
from hotrow.ops.dropout import dropout

__all__ = ["Dropout"]


class Dropout(torch.nn.Dropout):
    """A `torch.nn.Dropout` that is computed by `hotrow.dropout`.

    It takes torch's arguments, `p=0.5` and `inplace=False`.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training or self.p == 0 or needs_torch(input):
            return super().forward(input)
        output = dropout(input, self.p)
        return input.copy_(output) if self.inplace else output
