"""HSTU (Zhai et al., 2024) and SASRec (Kang and McAuley, 2018) on jagged rows: nothing is padded."""

from dataclasses import dataclass
from typing import Any

import torch

import hotrow as hr
from hotrow.examples.histories import Steps

INITIAL_STD = 0.02
EPS = 1e-6


@dataclass(frozen=True)
class Settings:
    dim: int
    layers: int
    heads: int
    max_length: int
    dropout: float
    plain_attention: bool = False  # without biases or dropout


def linear(inputs: int, outputs: int, **options: Any) -> hr.nn.Linear:
    layer = hr.nn.Linear(inputs, outputs, **options)
    torch.nn.init.normal_(layer.weight, std=INITIAL_STD)
    if layer.bias is not None:
        torch.nn.init.zeros_(layer.bias)
    return layer


class Block(torch.nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings, self.dropout = settings, hr.nn.Dropout(settings.dropout)

    def by_head(self, x: torch.Tensor, parts: int) -> tuple[torch.Tensor, ...]:
        return x.unflatten(1, (parts, self.settings.heads, -1)).unbind(1)

    def attention_dropout(self) -> float:
        return self.settings.dropout if self.training and not self.settings.plain_attention else 0.0


class HSTUBlock(Block):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.project = linear(settings.dim, 4 * settings.dim, bias=False, activation="silu")
        self.output = linear(settings.dim, settings.dim)
        torch.nn.init.xavier_uniform_(self.output.weight)
        self.position_bias = torch.nn.Parameter(INITIAL_STD * torch.randn(2 * settings.max_length - 1))
        self.time_bias = torch.nn.Parameter(INITIAL_STD * torch.randn(129))

    def forward(self, x: torch.Tensor, steps: Steps) -> torch.Tensor:
        gate, v, q, k = self.by_head(self.project(hr.layer_norm(x, eps=EPS)), 4)
        biases: dict[str, Any] = {}
        if not self.settings.plain_attention:
            biases = {"position_bias": self.position_bias, "time_bias": self.time_bias}
            biases |= {"query_times": steps.target_times, "key_times": steps.times}
        attended = hr.jagged_attention(q, k, v, steps.offsets, causal=True, activation="silu", scale=1.0, **biases)
        # The paper divides by the maximum length first. Under a norm, that is the same as a larger epsilon.
        attended = hr.layer_norm(attended.flatten(1), eps=EPS * self.settings.max_length**2)
        return x + self.output(self.dropout(gate.flatten(1) * attended))


class SASRecBlock(Block):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        dim = settings.dim
        self.norm, self.feed_forward_norm = hr.nn.LayerNorm(dim, EPS), hr.nn.LayerNorm(dim, EPS)
        self.query, self.key_and_value, self.output = linear(dim, dim), linear(dim, 2 * dim), linear(dim, dim)
        self.feed_forward = torch.nn.Sequential(linear(dim, dim, activation="relu"), self.dropout, linear(dim, dim))

    def forward(self, x: torch.Tensor, steps: Steps) -> torch.Tensor:
        # As in the authors' model, the keys and values skip the norm, and the residuals start after it.
        k, v = self.by_head(self.key_and_value(x), 2)
        x = self.norm(x)
        q = self.query(x).view_as(k)
        attended = hr.jagged_attention(q, k, v, steps.offsets, causal=True, dropout=self.attention_dropout())
        x = self.feed_forward_norm(x + self.output(attended.flatten(1)))
        return x + self.dropout(self.feed_forward(x))


class NextItemModel(torch.nn.Module):
    """Gives each step of a history a state, whose dot product with an item's vector scores that item as the next."""

    block: type[Block]
    scale = 1.0  # of those products, in the softmax

    def __init__(self, items: int, settings: Settings, lr: float = 0.001, seed: int = 0) -> None:
        super().__init__()
        self.settings, self.dropout = settings, hr.nn.Dropout(settings.dropout)
        tables = [  # a uniform distribution's range is sqrt(3) standard deviations
            hr.Table("item", items, settings.dim, None, init_range=3**0.5 * INITIAL_STD),
            hr.Table("position", settings.max_length, settings.dim, None, init_range=3**0.5 * self.position_std()),
        ]
        self.tables = hr.nn.Embeddings(tables, hr.Adam(lr), seed=seed)
        self.blocks = torch.nn.ModuleList(self.block(settings) for _ in range(settings.layers))
        self.norm: torch.nn.Module = hr.nn.LayerNorm(settings.dim, EPS)

    def forward(self, steps: Steps) -> torch.Tensor:
        ids = {"item": steps.items, "position": hr.jagged_positions(steps.offsets, total=steps.items.shape[0])}
        rows = self.tables.lookup_features(hr.Batch.from_dict({name: (ids[name], steps.offsets) for name in ids}))
        x = self.dropout(rows["position"][0].add(rows["item"][0], alpha=self.settings.dim**0.5))
        for block in self.blocks:
            x = block(x, steps)
        return self.norm(x)

    def position_std(self) -> float:
        return INITIAL_STD

    def item_vectors(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The output layer is the item table itself."""
        return self.tables.rows("item", ids)

    def loss(
        self,
        states: torch.Tensor,
        targets: torch.Tensor,
        candidates: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Cross-entropy among all items, or among `candidates`, in which case `targets` are positions in those."""
        return hr.linear_cross_entropy(states, self.item_vectors(candidates), targets, bias=bias, scale=self.scale)


class SASRec(NextItemModel):
    block = SASRecBlock


class HSTU(NextItemModel):
    """Its logits are cosines over a temperature."""

    block = HSTUBlock
    TEMPERATURE = 0.05

    def __init__(self, items: int, settings: Settings, lr: float = 0.001, seed: int = 0) -> None:
        super().__init__(items, settings, lr, seed)
        self.norm = hr.nn.RMSNorm(settings.dim, EPS**2, elementwise_affine=False)
        self.scale = 1 / (self.TEMPERATURE * settings.dim)  # that norm leaves vectors with the length sqrt(dim)

    def position_std(self) -> float:
        return self.settings.dim**-0.5

    def item_vectors(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        return self.norm(super().item_vectors(ids))


MODELS = {"hstu": HSTU, "sasrec": SASRec}
