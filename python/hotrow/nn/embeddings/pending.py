"""The tables' gradient between `backward` and `step`, kept in line with what happens to the anchor's.

Backward *records* a gradient, and it becomes *pending* when autograd accumulates into the anchor, so `autograd.grad`
leaves none behind. The anchor's gradient is then -0.0. That changes no optimizer and no norm, and survives scaling and
averaging, yet differs from both the None and the +0.0 that any `zero_grad` leaves: so we can tell that one was called.
"""

import math
import threading
import weakref
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hotrow.arrays import Array
from hotrow.backend import tensor_device
from hotrow.devices import as_tensor, on_device
from hotrow.nn.embeddings.ddp import DRIFT, check_lookup, shared_this_backward
from hotrow.spec import Query
from hotrow.tables.embeddings import Embeddings
from hotrow.tables.gradient import Gradient
from hotrow.tables.max_pooling import has_max, to_winners
from hotrow.torch_compat import after_backward, current_backward, share_memory_with_others, version_of

# By id. Unlike a WeakSet, it can be listed while another thread adds to it.
_all_pending: "weakref.WeakValueDictionary[int, PendingGradient]" = weakref.WeakValueDictionary()


def _tensors(gradient: Gradient) -> list[torch.Tensor]:
    values = gradient.values if isinstance(gradient.values, list) else [gradient.values]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _versions(gradient: Gradient) -> list[int | None]:
    return list(map(version_of, _tensors(gradient)))


def _combined_norm(norms: Array, order: float) -> float:
    norms = np.sort(norms)  # the order of the rows varies with the number of threads
    largest = float(norms[-1])
    if order == math.inf or not 0 < largest < math.inf:
        return largest
    return largest * float(((norms.astype("float64") / largest) ** order).sum()) ** (1 / order)


def _is_negative_zero(tensor: torch.Tensor) -> bool:
    return (value := tensor.item()) == 0 and math.copysign(1, value) < 0


class _Recorded(list[Gradient]):
    """What one backward pass has recorded. Only that pass holds it, so a pass that fails leaves nothing behind."""


def _call_if_alive(pending: "weakref.ref[PendingGradient]", method: str, _: torch.Tensor) -> None:
    if alive := pending():
        getattr(alive, method)()


class PendingGradient:
    mark = -0.0  # the anchor's gradient while the tables' is pending
    averaged = False  # over the ranks

    def __init__(self, embeddings: Embeddings) -> None:
        self.embeddings = embeddings
        self.anchor: torch.Tensor | None = None
        self._lock = threading.RLock()
        self._recorded: weakref.WeakValueDictionary[int, _Recorded] = weakref.WeakValueDictionary()  # by backward pass
        self._gradient: Gradient | None = None
        self._versions: list[int | None] = []  # it is held, not copied
        self._probe: torch.Tensor | None = None
        self._backwards = 0
        self._passed_by: dict[int, list[int]] = {}  # for each other optimizer, `_backwards` at each of its steps
        _all_pending[id(self)] = self
        _watch_optimizers()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.embeddings,)

    def expect(self, anchor: torch.Tensor) -> None:
        """Called before each lookup that will give the tables a gradient."""
        if not self.averaged:
            check_lookup()
        self.follow(anchor)

    def follow(self, anchor: torch.Tensor) -> None:
        """Copying or loading a module may give it a new anchor."""
        with self._lock:  # or another thread's backward pass could come before the hooks
            if anchor is not self.anchor:
                self.anchor = anchor
                anchor.register_hook(partial(_call_if_alive, weakref.ref(self), "notice_zero_grad"))
                anchor.register_post_accumulate_grad_hook(partial(_call_if_alive, weakref.ref(self), "_commit"))
            self.notice_zero_grad()

    def backward(
        self, query: Query, joined: bool, grads: Sequence[Any], for_tables: bool, for_weights: bool
    ) -> tuple[Any, Any]:
        """Records a lookup's gradient, and returns those of the anchor and of the batch's weights."""
        anchor_grad = weights_grad = None
        if all(grad is None for grad in grads):
            return None, None
        if query.layout is not self.embeddings._layout:
            raise RuntimeError("the tables moved to another device between this lookup and its backward")
        gradient = Gradient.of_results(query, grads, joined)
        if for_weights:
            if torch.is_grad_enabled():
                raise RuntimeError("a batch's weights have no second derivative, so create_graph cannot be used")
            weights_grad = self.embeddings._storage.weight_gradients(query, grads, joined, for_tables)
            weights_grad = weights_grad.to(query.weights.device if on_device(query.weights) else "cpu")
        if for_tables and has_max(query):
            gradient = to_winners(query, grads, joined, self.embeddings._storage.winners(query, False))
        if gradient.query is not query:
            self._unlock(query)
        if for_tables:
            assert self.anchor is not None
            self._record(gradient)
            anchor_grad = torch.full_like(self.anchor, -0.0)
        return anchor_grad, weights_grad

    def _record(self, gradient: Gradient) -> None:
        backward = current_backward()
        if (recorded := self._recorded.get(backward)) is None:
            recorded = self._recorded[backward] = _Recorded()
            after_backward(partial(self._end_backward, recorded))
        recorded.append(gradient)

    def _end_backward(self, recorded: _Recorded) -> None:
        recorded.clear()
        with self._lock:
            if self._gradient is not None and not self.averaged and shared_this_backward():
                self._drop()
                raise RuntimeError(DRIFT)
            pending = self._gradient
            # Clipping or accumulating that parameter's gradient would change ours.
            if pending and share_memory_with_others(_tensors(pending)) and _versions(pending) == self._versions:
                values = pending.values
                copy = [value.clone() for value in values] if isinstance(values, list) else values.clone()
                self._gradient = pending._replace(values=copy)
                self._versions = _versions(self._gradient)

    def _commit(self) -> None:
        with self._lock:
            assert self.anchor is not None
            if (grad := self.anchor.grad) is None or not self.anchor.requires_grad:
                return  # no gradient reached the tables, or they were frozen after the lookup
            if not (grad.is_cpu and _is_negative_zero(grad) and self.mark == 0):  # looking is quicker than filling
                grad.detach().fill_(self.mark)
            recorded = self._recorded.get(current_backward())
            while recorded:
                gradient, earlier = recorded.pop(0), self._settled()
                if earlier is not None:
                    summed = earlier.plus(gradient)
                    self._unlock(earlier.query, gradient.query)
                    gradient = summed
                self._gradient, self._versions = gradient, _versions(gradient)
                self._backwards += 1

    def _unlock(self, *queries: Query) -> None:
        for query in queries:
            self.embeddings._storage.unlock(query)
            query.groups = None

    def notice_zero_grad(self) -> None:
        with self._lock:
            if self._gradient is not None and self.anchor is not None:
                grad = self.anchor.grad
                if grad is None or ((mark := grad.item()) == 0 and math.copysign(1, mark) > 0):
                    self._drop()

    def _drop(self) -> None:
        if self._gradient is not None:
            self._unlock(self._gradient.query)
        self._gradient = self._probe = None

    def clear(self) -> None:
        with self._lock:
            self._drop()
            self._passed_by.clear()

    def _settled(self) -> Gradient | None:
        """The pending gradient, with whatever a GradScaler did to the probe taken into its scale."""
        probe, self._probe = self._probe, None
        if self._gradient is not None:
            if _versions(self._gradient) != self._versions:
                self._drop()
                raise RuntimeError(
                    "a tensor given to backward() changed in place before the tables used it; pass a clone"
                )
            if probe is not None and math.isfinite(factor := probe.item()):
                self._gradient = self._gradient._replace(scale=self._gradient.scale * factor)
        return self._gradient

    def scale(self, factor: float) -> None:
        with self._lock:
            if pending := self._settled():
                self._gradient = pending._replace(scale=pending.scale * factor)

    def norm(self, order: float) -> float:
        """Of the pending gradient, summed by row, and averaged over the ranks."""
        ranks, call = self.embeddings._storage.ranks, "clipping or unscaling"
        with self._lock:
            pending = self._delivered(call)
            parts = [as_tensor(part.values) for part in pending.by_row() if len(part.ids)] if pending else []
        by_row = [torch.linalg.vector_norm(part, order, dim=1) for part in parts]
        own = _combined_norm(torch.cat(by_row).numpy(force=True), order) if parts else 0.0
        return _combined_norm(np.array(ranks.gather(call, lambda: own)), order) / ranks.count

    def _delivered(self, call: str) -> Gradient | None:
        """The pending gradient, once each row's is with the rank that holds the row."""
        storage = self.embeddings._storage
        try:
            self.notice_zero_grad()
            pending = self._settled()
        except Exception as error:
            storage.ranks.fail(error)
            raise
        if (delivered := storage.deliver(call, pending)) is not pending:
            self._gradient, self._versions = delivered, []
            if pending is None:
                self._mark()
        return delivered

    def _mark(self) -> None:
        """Gives the anchor the gradient that stands for a pending one."""
        if self.anchor is not None and self.anchor.grad is not None:
            self.anchor.grad.detach().fill_(self.mark)
        elif self.anchor is not None:
            self.anchor.grad = torch.full_like(self.anchor, self.mark)

    def probe(self) -> torch.Tensor:
        """Stands for the whole gradient before a GradScaler: 1, or infinity if any of the gradient is not finite."""
        with self._lock:
            self.notice_zero_grad()
            if self._probe is None:
                value = 1.0 if math.isfinite(self.norm(math.inf)) else math.inf
                self._probe = torch.full((1,), value, dtype=torch.float32, device=tensor_device(self.embeddings.device))
            self._passed_by.clear()  # a scaler may rightly skip the step
            return self._probe

    def step(self) -> None:
        with self._lock:
            if pending := self._delivered("optimizer.step()"):
                try:
                    self.embeddings._storage.update(pending)
                except FloatingPointError:  # no later gradient could mend it
                    self.clear()
                    raise
            elif self._passed_by:
                self._passed_by.clear()
                raise RuntimeError(
                    "zero_grad() on the model or another optimizer cleared the tables' gradient before this step; "
                    "step every optimizer first, and zero the gradients afterwards"
                )
            self._gradient = None
            self._passed_by.clear()

    def pending_bytes(self) -> int:
        self.notice_zero_grad()
        if (pending := self._gradient) is None:
            return 0
        values = pending.values if isinstance(pending.values, list) else [pending.values]
        return pending.query.indices.nbytes + sum(value.nbytes for value in values)

    def other_optimizer_steps(self, optimizer: torch.optim.Optimizer) -> None:
        self.notice_zero_grad()
        if self._gradient is None:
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
        if not getattr(optimizer, "steps_tables", False):
            for reference in _all_pending.valuerefs():
                if pending := reference():
                    pending.other_optimizer_steps(optimizer)

    register_optimizer_step_pre_hook(before_step)


class AveragedGradient(PendingGradient):
    """That of sharded tables. Backward communicates nothing: the true gradient is the mean of what the ranks hold."""

    # DistributedDataParallel may average it with the +0.0 of a rank that has no gradient, which -0.0 would not survive.
    mark = -(2.0**-100)
    averaged = True

    def _record(self, gradient: Gradient) -> None:
        # A callback's callback runs after DistributedDataParallel has written its averages, perhaps through float16.
        backwards = self._backwards
        after_backward(lambda: after_backward(lambda: self._mark() if self._backwards > backwards else None))
        super()._record(gradient)
