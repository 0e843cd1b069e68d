"""The tables' own `torch.optim.Optimizer`."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from hotrow.nn.embeddings.anchor_gradient import AnchorGradient
from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.old_pickles import upgraded
from hotrow.spec import Adam
from hotrow.tables.gradient import Gradient


class _Handle(torch.Tensor):
    """A parameter of a `TableOptimizer`. It always has a gradient, since a GradScaler insists on one."""

    pending: PendingGradient

    @property
    def grad(self) -> AnchorGradient:  # type: ignore[override]
        gradient = AnchorGradient.of(self.pending, self.pending.device)
        gradient.of_own_optimizer = True
        return gradient


class TableOptimizer(torch.optim.Optimizer):
    """Steps the tables at the `lr`, and for Adam the `betas`, of its one parameter group.

    The rows' state is in the module's `state_dict`.
    """

    attached_to: Any = None  # a weak reference to another optimizer

    def __init__(self, pending: PendingGradient) -> None:
        self._pending, self._parts = pending, [pending]
        self.unscheduled: dict[str, Any] = {}  # the settings from before they were attached to another optimizer
        self.awaited: dict[PendingGradient, int] = {}  # the generations that a wrapper of that one has seen unapplied
        # Cyclic schedulers insist on one of the two. A rule without momentum has nothing that the second could change.
        rule = pending.embeddings._layout.optimizer
        momentum = {"betas": rule.betas} if isinstance(rule, Adam) else {"momentum": 0.0}
        super().__init__([self._adopt(pending)], {"lr": pending.embeddings.lr} | momentum)

    def also_step(self, pending: PendingGradient) -> None:
        """The gradient of another anchor of the same tables."""
        self._parts.append(pending)
        self.param_groups[0]["params"].append(self._adopt(pending))

    def step(self, closure: Any = None) -> Any:
        """Applies the pending gradient, which is then gone."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.apply([pending for pending in self._parts if not pending.applied], keep=False)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for pending in self._parts:
            pending.clear()

    def pending_bytes(self) -> int:
        return sum(pending.size_in_bytes() for pending in self._parts)

    def apply(self, parts: Sequence[PendingGradient], keep: bool) -> None:
        """One update. With `keep` the gradient stays until it is zeroed, as torch's do."""
        embeddings, group = self._pending.embeddings, self.param_groups[0]
        storage, embeddings.lr = embeddings._storage, float(group["lr"])
        if isinstance(rule := embeddings._layout.optimizer, Adam) and tuple(group["betas"]) != rule.betas:
            embeddings._layout.optimizer = dataclasses.replace(rule, betas=group["betas"])
        with self._pending.lock:
            try:
                gradient = _joined(sorted(parts, key=lambda pending: -1 if pending.table is None else pending.table))
            except Exception as error:
                storage.ranks.fail(error)
                raise
            passed_by = any(pending.passed_by for pending in parts)
            try:
                if gradient := storage.deliver("optimizer.step()", gradient):
                    storage.update(gradient)
            except FloatingPointError:  # no later gradient could mend it
                self.zero_grad()
                raise
            for pending in parts:
                pending.applied = keep
                pending.passed_by.clear() if keep else pending.clear()
        if passed_by and not gradient:
            raise RuntimeError(
                "zero_grad() on the model or another optimizer cleared the tables' gradient before this step; "
                "step every optimizer first, and zero the gradients afterwards"
            )

    def _adopt(self, pending: PendingGradient) -> torch.Tensor:
        handle = torch.zeros(1, device="cpu").as_subclass(_Handle)
        handle.pending, pending.optimizer, pending.lock = pending, weakref.ref(self), self._pending.lock
        return handle

    def __getstate__(self) -> dict[str, Any]:
        groups: list[dict[str, Any]] = [group | {"params": []} for group in self.param_groups]
        return super().__getstate__() | {
            "param_groups": groups,
            "_pending": self._pending,
            "_parts": self._parts,
            "unscheduled": self.unscheduled,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded(state))
        self._parts, self.unscheduled = vars(self).get("_parts", [self._pending]), vars(self).get("unscheduled", {})
        self.awaited = {}
        self.param_groups[0]["params"] = list(map(self._adopt, self._parts))


def _joined(parts: Sequence[PendingGradient]) -> Gradient | None:
    """The anchor of all tables comes before those of single ones, which are in order."""
    of_all = parts[0].held() if parts and parts[0].table is None else None
    of_single = [gradient for pending in parts if pending.table is not None for gradient in pending.checked()]
    if not of_single:
        return of_all
    joined = Gradient.side_by_side(of_single)
    return joined.plus(of_all) if of_all else joined
