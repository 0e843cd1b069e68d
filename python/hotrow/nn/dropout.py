"""Torch's dropout module on hotrow's kernel."""

import torch

from hotrow.nn.inputs import needs_torch
from hotrow.ops.dropout import dropout

__all__ = ["Dropout"]


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout`, computed by `hotrow.dropout`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training or self.p == 0 or needs_torch(input):
            return super().forward(input)
        output = dropout(input, self.p)
        return input.copy_(output) if self.inplace else output
