"""HSTU and SASRec on jagged rows: nothing is padded."""

import torch
import torch.nn.functional as F

import hotrow as hr


class HSTUBlock(torch.nn.Module):
    def __init__(self, dim: int, heads: int, longest: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.longest, self.dropout = heads, longest, dropout
        self.norm = hr.nn.LayerNorm(dim)
        self.project = hr.nn.Linear(dim, 4 * dim, activation="silu")
        self.attended_norm = hr.nn.LayerNorm(dim)
        self.output = hr.nn.Linear(dim, dim)

    def forward(self, x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        gate, v, q, k = self.project(self.norm(x)).unflatten(1, (4, self.heads, -1)).unbind(1)
        attended = hr.jagged_attention(q, k, v, offsets, causal=True, activation="silu", scale=1.0) / self.longest
        gated = gate.flatten(1) * self.attended_norm(attended.flatten(1))
        return x + self.output(F.dropout(gated, self.dropout, self.training))


class SASRecBlock(torch.nn.Module):
    def __init__(self, dim: int, heads: int, longest: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.norm = hr.nn.LayerNorm(dim)
        self.project = hr.nn.Linear(dim, 3 * dim)
        self.output = hr.nn.Linear(dim, dim)
        self.feed_forward = torch.nn.Sequential(
            hr.nn.LayerNorm(dim), hr.nn.Linear(dim, 2 * dim, activation="gelu"), hr.nn.Linear(2 * dim, dim)
        )

    def forward(self, x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(self.norm(x)).unflatten(1, (3, self.heads, -1)).unbind(1)
        attended = hr.jagged_attention(q, k, v, offsets, causal=True).flatten(1)
        x = x + F.dropout(self.output(attended), self.dropout, self.training)
        return x + F.dropout(self.feed_forward(x), self.dropout, self.training)


BLOCKS = {"hstu": HSTUBlock, "sasrec": SASRecBlock}


class NextItemModel(torch.nn.Module):
    """Gives each step of a history a state, whose dot product with an item's row scores that item as the next."""

    def __init__(
        self, kind: str, items: int, dim: int, layers: int, heads: int, longest: int, dropout: float, seed: int = 0
    ) -> None:
        super().__init__()
        self.dropout = dropout
        tables = [hr.Table("item", items, dim, None, init_range=0.1), hr.Table("position", longest, dim, None)]
        self.tables = hr.nn.Embeddings(tables, hr.Adam(lr=0.005), seed=seed)
        self.blocks = torch.nn.ModuleList(BLOCKS[kind](dim, heads, longest, dropout) for _ in range(layers))
        self.norm = hr.nn.LayerNorm(dim)

    def forward(self, items: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(len(items), device=items.device) - offsets[:-1].repeat_interleave(offsets.diff())
        rows = self.tables.lookup_features(
            hr.Batch.from_dict({"item": (items, offsets), "position": (positions, offsets)})
        )
        x = F.dropout(rows["item"][0] + rows["position"][0], self.dropout, self.training)
        for block in self.blocks:
            x = block(x, offsets)
        return self.norm(x)

    def loss(self, states: torch.Tensor, targets: torch.Tensor, negatives: torch.Tensor) -> torch.Tensor:
        """Cross-entropy among the targets and the negatives. The output layer is the item table itself."""
        candidates, places = torch.cat([targets, negatives]).unique(return_inverse=True)
        logits = hr.linear(states, self.tables.rows("item", candidates))
        return F.cross_entropy(logits, places[: len(targets)])
