"""`hotrow.nn.ShardedEmbeddings`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._compile import _disable_dynamo  # the public one imports all of dynamo at once

from hotrow.arrays import Array
from hotrow.embeddings import collection
from hotrow.embeddings.batch import Batch
from hotrow.embeddings.optimizers import Optimizer
from hotrow.embeddings.query import Query
from hotrow.embeddings.table import Table
from hotrow.functional.operator import native_apply
from hotrow.nn.embeddings import Embeddings
from hotrow.nn.embeddings_ledger import TableOptimizer
from hotrow.nn.sharded.channel import lines_of
from hotrow.nn.sharded.ledger import ShardedLedger
from hotrow.nn.sharded.tables import ShardedTables


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, weights: Any, ledger: ShardedLedger, query: Query, joined: bool) -> Any:
        ctx.set_materialize_grads(False)
        trained_weights = ctx.needs_input_grad[1]
        replies = ledger.embeddings._router.lookup(query, anchor is not None, trained_weights)
        ctx.call = ledger, query, joined, replies if trained_weights else None
        output = replies.outputs(True, joined)
        return output if joined else tuple(output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        ledger, query, joined, replies = ctx.call
        weights_grad = None
        if replies is not None and any(grad is not None for grad in grads):
            if torch.is_grad_enabled():
                raise RuntimeError("a batch's weights have no second derivative, so create_graph cannot be used")
            weights_grad = replies.weight_gradients(grads[0] if joined else grads)
        anchor_grad, _ = ledger.backward(query, joined, grads, ctx.needs_input_grad[0], False)
        return anchor_grad, weights_grad, None, None, None


def _connect(group: Any) -> dict[str, Any]:
    lines = lines_of(group)
    channel, channel_ahead = lines.new_channels()
    return {"lines": lines, "channel": channel, "channel_ahead": channel_ahead}


class ShardedEmbeddings(Embeddings):
    """`Embeddings` whose rows are spread over the ranks of `group`, by default all. Every rank feeds its own batches,
    and a step takes the mean of their gradients, as DistributedDataParallel does.

    `cache_bytes` is each rank's own. With `sharding="auto"` small tables are dealt out whole; "rows" spreads all.
    The constructor, lookups, `prefetch`, `optimizer.step`, clipping and whatever reads or writes rows or checkpoints
    are collective: every rank must call them, in the same order. `backward`, `zero_grad` and `stats` are not.
    """

    _embeddings: ShardedTables
    _record = staticmethod(native_apply(_Lookup))

    def __init__(
        self, tables: Iterable[Table], optimizer: Optimizer | None = None, *, group: Any = None, **options: Any
    ) -> None:
        self._adopt(ShardedTables(tables, optimizer, **_connect(group), **options))

    def _adopt(self, embeddings: collection.Embeddings) -> None:
        super()._adopt(embeddings)
        self._ledger = ShardedLedger(embeddings)
        if self._trains:
            self._ledger.follow(self.anchor)  # a rank may be given gradients before it records any
        self.optimizer = TableOptimizer(self._ledger) if self.optimizer else None

    @classmethod
    def _around(cls, embeddings: collection.Embeddings) -> Embeddings:
        return super()._around(embeddings) if isinstance(embeddings, ShardedTables) else Embeddings._around(embeddings)

    @classmethod
    def open(cls, path: Any, **options: Any) -> Embeddings:
        """The tables that as many ranks left at `path`. Takes `group` and the options of `hotrow.Embeddings.open`."""
        return cls._around(ShardedTables.open(path, **_connect(options.pop("group", None)), **options))

    @_disable_dynamo
    def forward(self, batch: Batch) -> torch.Tensor:
        """Collective. float32 [B, sum of dims], the features side by side; or [ids, dim] when every pooling is None."""
        with self._embeddings._channel.failing_together():
            query = self._embeddings._query(batch := self._embeddings._resolver.batch(batch))
            self._embeddings._resolver.joined_shape(batch, query)
        return self._read(query, batch._weights, True)

    lookup = forward

    @_disable_dynamo
    def lookup_features(self, batch: Batch) -> dict[str, Any]:
        """Collective. For each feature of this rank's batch, [B, dim], or (values, offsets) if it is unpooled."""
        with self._embeddings._channel.failing_together():
            query = self._embeddings._query(batch := self._embeddings._resolver.batch(batch))
        return self._embeddings._by_name(batch, query, self._read(query, batch._weights, False))

    @_disable_dynamo
    def rows(self, table: str | int | Table, ids: Any = None) -> torch.Tensor:
        """Collective. A differentiable copy of the rows that this rank asks for."""
        with self._embeddings._channel.failing_together():
            return super().rows(table, ids)

    def _expect_gradient(self) -> None:
        self._ledger.follow(self.anchor)

    def _read(self, query: Query, weights: Array, joined: bool) -> Any:
        output, device = super()._read(query, weights, joined), self.anchor.device
        return output.to(device) if joined else [each.to(device) for each in output]

    def _which_share(self) -> torch.Tensor | None:
        """What a `state_dict` with this rank's rows says of them, since another rank's may have the same shapes."""
        if self._embeddings._placement.store is not None:
            return None
        share = self._embeddings._share
        return torch.tensor([share.rank, share.ranks, *share.homes.tolist()], device="cpu")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (share := self._which_share()) is not None:
            destination[prefix + "share"] = share

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        given, own, errors = state_dict.pop(prefix + "share", None), self._which_share(), rest[-1]
        has_rows = any(key.startswith(prefix) and key != prefix + "anchor" for key in state_dict)
        if own is not None and has_rows and (given is None or given.tolist() != own.tolist()):
            whose = "unsharded tables" if given is None else f"rank {given[0]} of {given[1]}"
            errors.append(
                f"the rows under {prefix!r} are those of {whose}, and not the share of rank {own[0]} of {own[1]}; "
                "give each rank its own state_dict, or use save(directory) and load(directory)"
            )
            return
        super()._load_from_state_dict(state_dict, prefix, *rest)
