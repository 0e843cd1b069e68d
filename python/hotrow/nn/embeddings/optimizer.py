"""The tables' own `torch.optim.Optimizer`."""

import dataclasses
import inspect
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from hotrow import torch_compat
from hotrow.nn.embeddings.anchor_gradient import AnchorGradient
from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.old_pickles import upgraded
from hotrow.spec import Adam, Layout
from hotrow.tables.gradient import Gradient

hooks_for_others: set[int] = set()  # the ids of hotrow's own hooks on every optimizer, which pass this one by


class _GradientHolder(torch.Tensor):
    """A parameter of a `TableOptimizer`. It always has a gradient, since a GradScaler insists on one."""

    pending: PendingGradient

    @property
    def grad(self) -> AnchorGradient:  # type: ignore[override]
        gradient = AnchorGradient.of(self.pending, self.pending.device)
        gradient.of_own_optimizer = True
        return gradient


class GroupKey(torch.nn.Parameter):
    """An empty parameter that names a group. It stays frozen, or DistributedDataParallel would await its gradient."""

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        pass

    def requires_grad_(self, requires_grad: bool = True) -> "GroupKey":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return GroupKey, (self.data, False)


def group_tables(layout: Layout) -> list[int | None]:
    """For each parameter group, the table whose own optimizer it stands for, or None for the one that others share.

    Torch loads groups by position, so theirs follows the tables' names, which a reordering leaves as they are.
    """
    shared: list[int | None] = [None] if layout.optimizer else []
    if not layout.own_optimizers:
        return shared
    return [*shared, *sorted(layout.own_optimizers, key=lambda table: layout.tables[table].name)]


def scheduled_settings(layout: Layout, table: int | None) -> dict[str, Any]:
    """What a group decides."""
    optimizer = layout.optimizer if table is None else layout.own_optimizers[table]
    lr = layout.lr if table is None else layout.own_lrs[table]
    return {"lr": lr} | ({"betas": optimizer.betas} if isinstance(optimizer, Adam) else {})


class TableOptimizer(torch.optim.Optimizer):
    """Steps the tables at the `lr`, and for Adam the `betas`, of their parameter groups.

    The optimizer that tables share has the first group. Each table with its own has another, in the order of their
    names, which are under "table". All parameters are in the first. The rows' state is in the module's `state_dict`.
    """

    attached_to: Any = None  # a weak reference to another optimizer

    def __init__(self, pending: PendingGradient) -> None:
        self._pending, self._parts = pending, [pending]
        self.awaited: dict[PendingGradient, int] = {}  # the generations that a wrapper of that one has seen unapplied
        layout, groups = pending.embeddings._layout, list[dict[str, Any]]()
        for table in group_tables(layout):
            named = {} if table is None else {"table": layout.tables[table].name}
            groups.append({"params": []} | named | scheduled_settings(layout, table))
        groups[0]["params"] = [self._adopt(pending)]
        # For each group, the settings from before the tables were attached to another optimizer.
        self.unscheduled: list[dict[str, Any]] = [{} for _ in groups]
        # Cyclic schedulers insist on one of the two. A rule without momentum has nothing that the second could change.
        momentum = next(({"betas": group["betas"]} for group in groups if "betas" in group), {"momentum": 0.0})
        super().__init__(groups, {"lr": groups[0]["lr"]} | momentum)

    def group_of(self, table: int | None) -> int:
        """The position of a table's group, or of the shared one."""
        layout = self._pending.embeddings._layout
        return group_tables(layout).index(table if table in layout.own_optimizers else None)

    def check_groups(self, groups: Sequence[dict[str, Any]]) -> None:
        """Before they take the place of its own."""
        theirs, ours = ([group.get("table") for group in each] for each in (groups, self.param_groups))
        if theirs != ours:
            raise ValueError(f"the loaded parameter groups are those of the tables {theirs}, not {ours}")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.check_groups(state_dict["param_groups"])
        super().load_state_dict(state_dict)

    def pass_on_settings(self) -> None:
        """A scheduler sets them in the groups."""
        layout = self._pending.embeddings._layout
        for table, group in zip(group_tables(layout), self.param_groups, strict=True):
            if table is None:
                layout.lr, rule = float(group["lr"]), layout.optimizer
            else:
                layout.own_lrs[table], rule = float(group["lr"]), layout.own_optimizers[table]
            if isinstance(rule, Adam) and (betas := tuple(group["betas"])) != rule.betas:
                if table is None:
                    layout.optimizer = dataclasses.replace(rule, betas=betas)
                else:
                    layout.own_optimizers[table] = dataclasses.replace(rule, betas=betas)

    def also_step(self, pending: PendingGradient) -> None:
        """The gradient of another anchor of the same tables."""
        self._parts.append(pending)
        self.param_groups[0]["params"].append(self._adopt(pending))

    def _step(self, closure: Any = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.apply([pending for pending in self._parts if not pending.applied], keep=False)
        return loss

    _watched_step = torch.optim.Optimizer.profile_hook_step(_step)

    @torch_compat.wraps_itself
    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Applies the pending gradient, which is then gone."""
        watched = torch_compat.is_step_watched(self, hooks_for_others)
        return (self._watched_step if watched else self._step)(*args, **kwargs)  # hooks see them as they were given

    step.__signature__ = inspect.signature(_step)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for pending in self._parts:
            pending.clear()

    def pending_bytes(self) -> int:
        return sum(pending.size_in_bytes() for pending in self._parts)

    def apply(self, parts: Sequence[PendingGradient], keep: bool) -> None:
        """One update. With `keep` the gradient stays until it is zeroed, as torch's do."""
        storage = self._pending.embeddings._storage
        self.pass_on_settings()
        with self._pending.lock:
            try:
                gradient = _joined(parts)
            except Exception as error:
                storage.ranks.fail(error)
                raise
            passed_by = not gradient and any(pending.passed_by for pending in parts)
            try:
                if gradient := storage.deliver("optimizer.step()", gradient):
                    storage.update(gradient)
            except FloatingPointError:  # no later gradient could mend it
                self.zero_grad()
                raise
            for pending in parts:
                pending.applied = keep
                if keep:
                    pending.passed_by.clear()
                else:
                    pending.clear()
        if passed_by and not gradient:
            raise RuntimeError(
                "zero_grad() on the model or another optimizer cleared the tables' gradient before this step; "
                "step every optimizer first, and zero the gradients afterwards"
            )

    def _adopt(self, pending: PendingGradient) -> torch.Tensor:
        holder = torch.zeros(1, device="cpu").as_subclass(_GradientHolder)
        holder.pending, pending.optimizer, pending.lock = pending, weakref.ref(self), self._pending.lock
        return holder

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
        self._parts, self.unscheduled = vars(self).get("_parts", [self._pending]), vars(self).get("unscheduled", [{}])
        self.awaited = {}
        self.param_groups[0]["params"] = list(map(self._adopt, self._parts))


def _joined(parts: Sequence[PendingGradient]) -> Gradient | None:
    if len(parts) == 1 and parts[0].table is None:
        return parts[0].held()
    parts = sorted(parts, key=lambda pending: -1 if pending.table is None else pending.table)
    of_all = parts[0].held() if parts and parts[0].table is None else None
    of_single = [gradient for pending in parts if pending.table is not None for gradient in pending.checked()]
    if not of_single:
        return of_all
    joined = Gradient.side_by_side(of_single)
    return joined.plus(of_all) if of_all else joined
