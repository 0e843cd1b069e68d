"""BERT4Rec (Sun et al., 2019), on jagged rows and padded. Its events see each other in both directions."""

import torch
import torch.nn.functional as F

import hotrow as hr
from hotrow.examples.histories import Steps
from hotrow.examples.sequence_models import EPS, Block, NextItemModel, Settings, linear
from tests.examples.padded_models import Padded

MASKED = 0.2  # of the events, whose items it predicts


class TransformerBlock(Block):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        dim = settings.dim
        self.project, self.output = linear(dim, 3 * dim), linear(dim, dim)
        self.widen, self.narrow = linear(dim, 4 * dim, activation="gelu"), linear(4 * dim, dim)
        self.first_norm, self.second_norm = hr.nn.LayerNorm(dim, EPS), hr.nn.LayerNorm(dim, EPS)

    def forward(self, x: torch.Tensor, steps: Steps) -> torch.Tensor:
        q, k, v = self.by_head(self.project(x), 3)
        attended = hr.jagged_attention(q, k, v, steps.offsets, dropout=self.attention_dropout())
        x = self.first_norm(x + self.dropout(self.output(attended.flatten(1))))
        return self.second_norm(x + self.dropout(self.narrow(self.widen(x))))


class BERT4Rec(NextItemModel):
    block = TransformerBlock

    def __init__(self, items: int, settings: Settings) -> None:
        super().__init__(items, settings)
        self.norm, self.head = torch.nn.Identity(), linear(settings.dim, settings.dim, activation="gelu")
        self.item_bias = torch.nn.Parameter(torch.zeros(items))


class PaddedBERT4Rec(Padded):
    def for_all_blocks(self, steps: Steps) -> torch.Tensor:
        return torch.where(steps.offsets, 0.0, -torch.inf)[:, None, None]

    def block(self, name: str, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        attended = self.attend(*self.by_head(self.dense(f"{name}.project", x), 3), mask)
        x = self.norm(f"{name}.first_norm", x + self.dropout(self.dense(f"{name}.output", attended)))
        hidden = F.gelu(self.dense(f"{name}.widen", x))
        return self.norm(f"{name}.second_norm", x + self.dropout(self.dense(f"{name}.narrow", hidden)))

    def states_and_items(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return F.gelu(self.dense("head", x)), self.weights["item"]
