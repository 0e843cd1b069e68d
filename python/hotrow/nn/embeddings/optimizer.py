"""The `torch.optim.Optimizer` that steps one module's tables."""

import dataclasses
from typing import Any

import torch

from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.old_pickles import upgraded
from hotrow.spec import Adam
from hotrow.tables.embeddings import Embeddings


class _StandIn(torch.Tensor):
    """The one parameter of a `TableOptimizer`. Its gradient is computed only if somebody looks."""

    pending: PendingGradient

    @property
    def grad(self) -> torch.Tensor:  # type: ignore[override]
        return self.pending.probe()


def _momentum(embeddings: Embeddings) -> dict[str, Any]:
    """Cyclic schedulers insist on one of the two. A rule without momentum has nothing that the second could change."""
    optimizer = embeddings._layout.optimizer
    return {"betas": optimizer.betas} if isinstance(optimizer, Adam) else {"momentum": 0.0}


class TableOptimizer(torch.optim.Optimizer):
    """Steps the tables at the `lr`, and for Adam the `betas`, of its one parameter group.

    The rows' state is in the module's `state_dict`.
    """

    steps_tables = True

    def __init__(self, pending: PendingGradient) -> None:
        self._pending = pending
        super().__init__([self._stand_in()], {"lr": pending.embeddings.lr} | _momentum(pending.embeddings))

    def _stand_in(self) -> torch.Tensor:
        stand_in = torch.zeros(1, device="cpu").as_subclass(_StandIn)
        stand_in.pending = self._pending
        return stand_in

    def step(self, closure: Any = None) -> Any:
        """Applies the pending gradient, which is then gone."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        embeddings, group = self._pending.embeddings, self.param_groups[0]
        embeddings.lr = float(group["lr"])
        if isinstance(rule := embeddings._layout.optimizer, Adam) and tuple(group["betas"]) != rule.betas:
            embeddings._layout.optimizer = dataclasses.replace(rule, betas=group["betas"])
        self._pending.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pending.clear()

    def __getstate__(self) -> dict[str, Any]:
        groups: list[dict[str, Any]] = [group | {"params": []} for group in self.param_groups]
        return super().__getstate__() | {"param_groups": groups, "_pending": self._pending}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded(state))
        self.param_groups[0]["params"] = [self._stand_in()]
