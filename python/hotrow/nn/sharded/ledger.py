"""The gradient of sharded tables between `backward` and `step`. Backward communicates nothing.

The true gradient is always the mean over the ranks of what each has pending. Delivering the pending gradients to the
rows' owners keeps that so; it is done for a step, or earlier if a norm is wanted.
"""

import math

import torch

from hotrow.embeddings.gradient import Gradient
from hotrow.embeddings.optimizers import check_setting
from hotrow.embeddings.query import Query
from hotrow.nn.embeddings_ledger import Ledger
from hotrow.nn.sharded.tables import ShardedTables


class ShardedLedger(Ledger):
    embeddings: ShardedTables
    # DistributedDataParallel may average it with the +0.0 of a rank that has no gradient, which -0.0 would not survive.
    mark = -(2.0**-100)
    averages_ranks = True

    def stage(self, gradient: Gradient) -> None:
        # A callback's callback runs after DistributedDataParallel has written its averages, perhaps through float16.
        queue, backwards = torch.autograd.Variable._execution_engine.queue_callback, self._backwards
        queue(lambda: queue(lambda: self._mark() if self._backwards > backwards else None))
        super().stage(gradient)

    def norm(self, order: float) -> float:
        """Collective. Of the mean gradient, over all ranks' rows."""
        channel = self.embeddings._channel
        with self._lock:
            self._deliver("clipping or unscaling")
            own = super().norm(order)
        norms = torch.tensor(channel.gather("clipping or unscaling", lambda: own), dtype=torch.float64, device="cpu")
        return float(torch.linalg.vector_norm(norms, order)) / channel.ranks if not norms.isnan().any() else math.nan

    def step(self) -> None:
        """Collective."""
        with self._lock:
            self._deliver("optimizer.step()")
            super().step()

    def _deliver(self, call: str) -> None:
        with self.embeddings._channel.failing_together():
            check_setting("lr", self.embeddings.lr)
            self.notice_zero_grad()
            pending = self._settled()
        self._pending, self._pending_versions = self.embeddings._router.deliver(call, pending), []
        if pending is None and self._pending is not None:
            self._mark()

    def _mark(self) -> None:
        """Gives the anchor the gradient that stands for a pending one."""
        if self.anchor is not None and self.anchor.grad is not None:
            self.anchor.grad.detach().fill_(self.mark)
        elif self.anchor is not None:
            self.anchor.grad = torch.full_like(self.anchor, self.mark)

    def _release(self, *queries: Query) -> None:
        for query in queries:
            self.embeddings._router.release(query)
            query.forget_groups()
