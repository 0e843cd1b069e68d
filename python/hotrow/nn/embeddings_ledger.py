"""The tables' gradient between `backward` and `step`, kept in line with what happens to the anchor's.

Backward *stages* a gradient, and it becomes *pending* when autograd accumulates into the anchor, so `autograd.grad`
leaves none behind. The anchor's gradient is then -0.0. That changes no optimizer and no norm, and survives scaling and
averaging, yet differs from both the None and the +0.0 that any `zero_grad` leaves: so we can tell that one was called.
"""

import dataclasses
import math
import threading
import weakref
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hotrow.backend import cuda_library
from hotrow.embeddings.collection import Embeddings, example_array
from hotrow.embeddings.gradient import Gradient
from hotrow.embeddings.kinds import on_device
from hotrow.embeddings.optimizers import Adam
from hotrow.embeddings.placement import Access
from hotrow.embeddings.query import Query
from hotrow.nn.embeddings_ddp import DRIFT, shared_this_backward

# By id. Unlike a WeakSet, it can be listed while another thread adds to it.
_ledgers: "weakref.WeakValueDictionary[int, Ledger]" = weakref.WeakValueDictionary()


def tensor_device(embeddings: Embeddings) -> torch.device:
    """Where the tensors that go with these tables belong."""
    name = embeddings.device
    return torch.device(name) if name == "cpu" else cuda_library.backend().tensor_device(name)


def _tensors(gradient: Gradient) -> list[torch.Tensor]:
    values = gradient.values if isinstance(gradient.values, list) else [gradient.values]
    return [value for value in values if isinstance(value, torch.Tensor)]


def as_tensor(values: Any) -> torch.Tensor:
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(values)


def _versions(gradient: Gradient) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in _tensors(gradient)]


def _shares_memory(gradient: Gradient) -> bool:
    """Whether its memory is also another tensor's, as when autograd gave a view of it to a parameter."""
    holders: dict[int, set[int]] = {}
    for tensor in _tensors(gradient):
        base = tensor if tensor._base is None else tensor._base
        holders.setdefault(tensor.untyped_storage()._cdata, set()).update((tensor._cdata, base._cdata))
    # The storage's own Python object is one more holder.
    return any(torch._C._storage_Use_Count(storage) > len(own) + 1 for storage, own in holders.items())


def _is_negative_zero(tensor: torch.Tensor) -> bool:
    return (value := tensor.item()) == 0 and math.copysign(1, value) < 0


class _Staged(list[Gradient]):
    """What one backward pass has staged. Only that pass holds it, so a pass that fails leaves nothing behind."""


def _call_if_alive(ledger: "weakref.ref[Ledger]", method: str, _: torch.Tensor) -> None:
    if alive := ledger():
        getattr(alive, method)()


class Ledger:
    mark = -0.0  # the anchor's gradient while the tables' is pending
    averages_ranks = False

    def __init__(self, embeddings: Embeddings) -> None:
        self.embeddings = embeddings
        self.anchor: torch.Tensor | None = None
        self._lock = threading.RLock()
        self._staged: weakref.WeakValueDictionary[int, _Staged] = weakref.WeakValueDictionary()  # by backward pass
        self._pending: Gradient | None = None
        self._pending_versions: list[int] = []  # it is held, not copied
        self._probe: torch.Tensor | None = None
        self._backwards = 0
        self._passed_by: dict[int, list[int]] = {}  # for each other optimizer, `_backwards` at each of its steps
        _ledgers[id(self)] = self
        _watch_optimizers()

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self.embeddings,)

    def follow(self, anchor: torch.Tensor) -> None:
        """Called before each recorded lookup, because copying or loading a module may give it a new anchor."""
        with self._lock:  # or another thread's backward pass could come before the hooks
            if anchor is not self.anchor:
                self.anchor = anchor
                anchor.register_hook(partial(_call_if_alive, weakref.ref(self), "notice_zero_grad"))
                anchor.register_post_accumulate_grad_hook(partial(_call_if_alive, weakref.ref(self), "_commit"))
            self.notice_zero_grad()

    def backward(
        self, query: Query, joined: bool, grads: Sequence[Any], for_tables: bool, for_weights: bool
    ) -> tuple[Any, Any]:
        """Stages a lookup's gradient, and returns those of the anchor and of the batch's weights."""
        anchor_grad = weights_grad = None
        if all(grad is None for grad in grads):
            return None, None
        if query.layout is not self.embeddings._layout:
            raise RuntimeError("the tables moved to another device between this lookup and its backward")
        gradient = Gradient(query, grads[0]) if joined else Gradient.of_features(query, grads)
        if for_weights:
            if torch.is_grad_enabled():
                raise RuntimeError("a batch's weights have no second derivative, so create_graph cannot be used")
            work = partial(query.layout.backend.weight_gradients, gradient.query, example_array(True), gradient.values)
            access = Access.READ_AND_KEEP if for_tables else Access.READ
            weights_grad = self.embeddings._placement.visit(gradient.query, access, work)
            weights_grad = weights_grad if on_device(query.weights) else weights_grad.cpu()
        if gradient.query is not query:
            self._release(query)
        if for_tables:
            assert self.anchor is not None
            self.stage(gradient)
            anchor_grad = torch.full_like(self.anchor, -0.0)
        return anchor_grad, weights_grad

    def stage(self, gradient: Gradient) -> None:
        backward = torch._C._current_graph_task_id()
        if (staged := self._staged.get(backward)) is None:
            staged = self._staged[backward] = _Staged()
            torch.autograd.Variable._execution_engine.queue_callback(partial(self._end_backward, staged))
        staged.append(gradient)

    def _end_backward(self, staged: _Staged) -> None:
        staged.clear()
        with self._lock:
            if self._pending is not None and not self.averages_ranks and shared_this_backward():
                self._drop()
                raise RuntimeError(DRIFT)
            pending = self._pending
            # Clipping or accumulating that parameter's gradient would change ours.
            if pending is not None and _shares_memory(pending) and _versions(pending) == self._pending_versions:
                values = pending.values
                copy = [value.clone() for value in values] if isinstance(values, list) else values.clone()
                self._pending = pending._replace(values=copy)
                self._pending_versions = _versions(self._pending)

    def _commit(self) -> None:
        with self._lock:
            assert self.anchor is not None
            if (grad := self.anchor.grad) is None or not self.anchor.requires_grad:
                return  # no gradient reached the tables, or they were frozen after the lookup
            if not (grad.is_cpu and _is_negative_zero(grad) and self.mark == 0):  # looking is quicker than filling
                grad.detach().fill_(self.mark)
            staged = self._staged.get(torch._C._current_graph_task_id())
            while staged:
                gradient, earlier = staged.pop(0), self._settled()
                if earlier is not None:
                    summed = earlier.plus(gradient)
                    self._release(earlier.query, gradient.query)
                    gradient = summed
                self._pending, self._pending_versions = gradient, _versions(gradient)
                self._backwards += 1

    def _release(self, *queries: Query) -> None:
        for query in queries:
            self.embeddings._placement.release(query)
            query.forget_groups()

    def notice_zero_grad(self) -> None:
        with self._lock:
            if self._pending is not None and self.anchor is not None:
                grad = self.anchor.grad
                if grad is None or ((mark := grad.item()) == 0 and math.copysign(1, mark) > 0):
                    self._drop()

    def _drop(self) -> None:
        if self._pending is not None:
            self._release(self._pending.query)
        self._pending = self._probe = None

    def clear(self) -> None:
        with self._lock:
            self._drop()
            self._passed_by.clear()

    def _settled(self) -> Gradient | None:
        """The pending gradient, with whatever a GradScaler did to the probe taken into its scale."""
        probe, self._probe = self._probe, None
        if self._pending is not None:
            if _versions(self._pending) != self._pending_versions:
                self._drop()
                raise RuntimeError(
                    "a tensor given to backward() changed in place before the tables used it; pass a clone"
                )
            if probe is not None and math.isfinite(factor := probe.item()):
                self._pending = self._pending._replace(scale=self._pending.scale * factor)
        return self._pending

    def scale(self, factor: float) -> None:
        with self._lock:
            if pending := self._settled():
                self._pending = pending._replace(scale=pending.scale * factor)

    def norm(self, order: float) -> float:
        """Of the pending gradient, summed by row."""
        with self._lock:
            self.notice_zero_grad()
            pending = self._settled()
            parts = [as_tensor(part.values) for part in pending.by_row() if len(part.ids)] if pending else []
        if not parts:
            return 0.0
        norms = torch.cat([torch.linalg.vector_norm(part, order, dim=1) for part in parts]).numpy(force=True)
        # Sorted, because the order of the rows varies with the number of threads.
        norms.sort()
        largest = float(norms[-1])
        if order == math.inf or not 0 < largest < math.inf:
            return largest
        return largest * float(((norms.astype("float64") / largest) ** order).sum()) ** (1 / order)

    def probe(self) -> torch.Tensor:
        """Stands for the whole gradient before a GradScaler: 1, or infinity if any of the gradient is not finite."""
        with self._lock:
            self.notice_zero_grad()
            if self._probe is None:
                value = 1.0 if math.isfinite(self.norm(math.inf)) else math.inf
                self._probe = torch.full((1,), value, dtype=torch.float32, device=tensor_device(self.embeddings))
            self._passed_by.clear()  # a scaler may rightly skip the step
            return self._probe

    def step(self) -> None:
        with self._lock:
            self.notice_zero_grad()
            if pending := self._settled():
                self.embeddings._apply(pending)
            elif self._passed_by:
                self._passed_by.clear()
                raise RuntimeError(
                    "zero_grad() on the model or another optimizer cleared the tables' gradient before this step; "
                    "step every optimizer first, and zero the gradients afterwards"
                )
            self._pending = None
            self._passed_by.clear()

    def pending_bytes(self) -> int:
        self.notice_zero_grad()
        if (pending := self._pending) is None:
            return 0
        values = pending.values if isinstance(pending.values, list) else [pending.values]
        return pending.query.indices.nbytes + sum(value.nbytes for value in values)

    def other_optimizer_steps(self, optimizer: torch.optim.Optimizer) -> None:
        self.notice_zero_grad()
        if self._pending is None:
            return
        with self._lock:
            steps = self._passed_by.setdefault(id(optimizer), [])
            steps[2:] = [self._backwards]
            # Without a new backward, only an optimizer of this very model says anything about these tables.
            if steps[0] == self._backwards and not (len(steps) > 2 and self._is_in(optimizer)):
                return
            self._passed_by.clear()
        raise RuntimeError(
            f"{type(optimizer).__name__} keeps stepping while the gradient of {self.embeddings} stays pending: call "
            "emb.optimizer.step() too, or emb.optimizer.zero_grad() to drop it, or "
            "emb.requires_grad_(False) to freeze the tables"
        )

    def _is_in(self, optimizer: torch.optim.Optimizer) -> bool:
        return any(parameter is self.anchor for group in optimizer.param_groups for parameter in group["params"])


@cache
def _watch_optimizers() -> None:
    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not isinstance(optimizer, TableOptimizer):
            for reference in _ledgers.valuerefs():
                if ledger := reference():
                    ledger.other_optimizer_steps(optimizer)

    register_optimizer_step_pre_hook(before_step)


class _StandIn(torch.Tensor):
    """The one parameter of a `TableOptimizer`. Its gradient is computed only if somebody looks."""

    ledger: Ledger

    @property
    def grad(self) -> torch.Tensor:  # type: ignore[override]
        return self.ledger.probe()


def _momentum(embeddings: Embeddings) -> dict[str, Any]:
    """Cyclic schedulers insist on one of the two. A rule without momentum has nothing that the second could change."""
    optimizer = embeddings._layout.optimizer
    return {"betas": optimizer.betas} if isinstance(optimizer, Adam) else {"momentum": 0.0}


class TableOptimizer(torch.optim.Optimizer):
    """Steps the tables at the `lr`, and for Adam the `betas`, of its one parameter group.

    The rows' state is in the module's `state_dict`.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        super().__init__([self._stand_in()], {"lr": ledger.embeddings.lr} | _momentum(ledger.embeddings))

    def _stand_in(self) -> torch.Tensor:
        stand_in = torch.zeros(1, device="cpu").as_subclass(_StandIn)
        stand_in.ledger = self._ledger
        return stand_in

    def step(self, closure: Any = None) -> Any:
        """Applies the pending gradient, which is then gone."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        embeddings, group = self._ledger.embeddings, self.param_groups[0]
        embeddings.lr = float(group["lr"])
        if isinstance(rule := embeddings._layout.optimizer, Adam) and tuple(group["betas"]) != rule.betas:
            embeddings._set_optimizer(dataclasses.replace(rule, betas=group["betas"]))
        self._ledger.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._ledger.clear()

    def __getstate__(self) -> dict[str, Any]:
        groups: list[dict[str, Any]] = [group | {"params": []} for group in self.param_groups]
        return super().__getstate__() | {"param_groups": groups, "_ledger": self._ledger}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.param_groups[0]["params"] = [self._stand_in()]
