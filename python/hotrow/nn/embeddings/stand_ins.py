"""Modules with the call and the results of `nn.Embedding` and `nn.EmbeddingBag`, over one of hotrow's tables."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hotrow.nn.embeddings.anchored import Anchored
from hotrow.nn.embeddings.lookup import look_up, one_table_queries
from hotrow.nn.embeddings.module import Embeddings
from hotrow.spec import POOLINGS, UNPOOLED
from hotrow.torch_compat import never_compiled


class StandIn(Anchored):
    """`tables` are those that all stand-ins of a model share. `weight` is the anchor of this one's."""

    tables: Embeddings
    padding_idx: int | None
    num_embeddings: int
    _anchor_name = "weight"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("max_norm", "scale_grad_by_freq") and value:
            raise RuntimeError(f"hotrow's tables have no {name}; set it before hr.optimize, to keep torch's module")
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """A table that was never in memory has its first values already."""
        if self._all_rows_written:
            super().reset_parameters()  # type: ignore[misc]

    def _look_up(self, pooling: int, ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        pending, padding = self._pending, self.padding_idx
        padding = -1 if padding is None else padding if padding >= 0 else padding + self.num_embeddings
        if is_dynamo_compiling() and pending.sharded:  # a compiler could reorder or drop collective calls
            return _outside_graph(self, pooling, ids, offsets, weights)
        if is_dynamo_compiling():
            rows = self._handle.one_table(pending, pooling, ids, offsets, weights, padding)
        else:
            query, trained = one_table_queries(pending, pooling, ids, offsets, weights, padding)
            rows = look_up(pending, self._own_anchor(), query, weights, True, trained)
        return rows if pending.dtype is torch.float32 else rows.to(pending.dtype)


_outside_graph = never_compiled(StandIn._look_up)


class Embedding(StandIn, torch.nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 1:
            return self._look_up(UNPOOLED, input, None, None)
        rows = self._look_up(UNPOOLED, input.reshape(-1), None, None)
        return rows.view(*input.shape, rows.shape[1])


class EmbeddingBag(StandIn, torch.nn.EmbeddingBag):
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        weights: Any = per_sample_weights
        if weights is not None and self.mode != "sum":
            raise NotImplementedError(f"per_sample_weights needs mode='sum', as in torch, not {self.mode!r}")
        if weights is not None and weights.shape != input.shape:
            raise ValueError(f"per_sample_weights must have the shape {list(input.shape)}, not {list(weights.shape)}")
        if input.is_nested:
            offsets, input = input.offsets(), input.values()  # type: ignore[attr-defined]
            weights = None if weights is None else weights.values()
        elif input.ndim == 2 and offsets is None:
            offsets = torch.arange(len(input) + 1, device=input.device) * input.shape[1]
        elif input.ndim != 1 or offsets is None or offsets.ndim != 1:
            raise ValueError("input must have two axes and no offsets, or one axis and offsets with one")
        elif not self.include_last_offset:
            offsets = F.pad(offsets, (0, 1), value=len(input))
        weights = None if weights is None else weights.reshape(-1).float()
        return self._look_up(POOLINGS.index(self.mode), input.reshape(-1), offsets, weights)
