"""The tables' gradient between `backward` and the step, for one anchor.

Backward *records* a gradient, and it becomes *pending* when autograd accumulates into the anchor, so `autograd.grad`
leaves none behind. With sharded tables backward communicates nothing: the true gradient is the mean of the ranks'.
"""

import math
import threading
import weakref
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from hotrow.arrays import Array
from hotrow.backend import tensor_device
from hotrow.devices import as_tensor, copy_of, on_device
from hotrow.nn.embeddings.ddp import DRIFT, check_lookup, has_other_ranks, shared_this_backward
from hotrow.spec import Query
from hotrow.tables.embeddings import Embeddings
from hotrow.tables.gradient import Gradient, TableGradient
from hotrow.tables.max_pooling import has_max, to_winners
from hotrow.torch_compat import after_backward, current_backward, share_memory_with_others, version_of

TABLES_KEY = "hotrow_tables"  # marks the parameter group of some tables in another optimizer
# That of the zero which an anchor really holds. A custom autograd function gets the anchor itself, and returns the
# gradient of a whole table. Autograd would silently sum that to a shape with fewer axes, but refuses this one.
ZERO_SHAPE = 1, 1, 1

# By id. Unlike a WeakSet, it can be listed while another thread adds to it.
all_pending: "weakref.WeakValueDictionary[int, PendingGradient]" = weakref.WeakValueDictionary()


@cache
def zero_on(device: torch.device) -> torch.Tensor:
    """Nobody may change it."""
    with torch.inference_mode(False):
        # A copy, which is complete for any stream.
        return torch.zeros(ZERO_SHAPE, dtype=torch.float32, device="cpu").to(device)


def _tensors(gradients: list[Gradient]) -> list[torch.Tensor]:
    return [array for gradient in gradients for array in gradient.arrays() if isinstance(array, torch.Tensor)]


def _cloned(gradient: Gradient) -> Gradient:
    values = gradient.values
    return gradient._replace(values=list(map(copy_of, values)) if isinstance(values, list) else copy_of(values))


def _combined_norm(norms: Array, order: float) -> float:
    norms = np.sort(norms)  # the order of the rows varies with the number of threads
    largest = float(norms[-1])
    if order == math.inf or not 0 < largest < math.inf:
        return largest
    return largest * float(((norms.astype("float64") / largest) ** order).sum()) ** (1 / order)


class _Pass:
    """What one backward pass has recorded. Only that pass holds it, so a pass that fails leaves nothing behind."""

    __slots__ = ("__weakref__", "recorded")

    def __init__(self) -> None:
        self.recorded: dict[PendingGradient, list[Gradient]] = {}

    def end(self) -> None:
        reached, tensors = [], []
        for pending in self.recorded:
            if pending.gradients:
                reached.append(pending)
                tensors += pending.tensors
        self.recorded.clear()
        unsharded = [each for each in reached if not each.sharded] if has_other_ranks() else ()
        if unsharded and shared_this_backward():
            for pending in unsharded:
                pending.drop()
            raise RuntimeError(DRIFT)
        # Together first, since the gradients of several tables are often views of one tensor.
        if share_memory_with_others(tensors):
            for pending in reached:
                pending.stop_sharing_memory()


_passes: dict[int, "weakref.ref[_Pass]"] = {}  # by `current_backward`. A weak dictionary's methods are Python


class PendingGradient:
    """Of one `table`, or by default of all."""

    def __init__(self, embeddings: Embeddings, table: int | None = None, sharded: bool = False) -> None:
        self.embeddings, self.table, self.sharded = embeddings, table, sharded
        self.wanted = False  # the anchor's `requires_grad`
        self.overruled = False  # whether the anchor of all the tables was frozen after that was set
        self.dtype = torch.float32  # the anchor's, as the caller sees it
        self.gradients: list[Gradient] = []  # several only for one table's lookups in one pass, which the step sums
        self.tensors: list[torch.Tensor] = []  # theirs, which are held and not copied
        self.applied = False  # by a step, which left it in place as torch does
        self.backwards = 0
        self.generation = 0  # how often it was set to None
        self.lock = threading.RLock()
        # For each other optimizer that has stepped since: `backwards` at its first step, and its number of steps.
        self.passed_by: dict[int, tuple[int, int]] = {}
        self.optimizer: Any = None  # a weak reference to the tables' own
        self.trains = any(embeddings._layout.trains) and not embeddings.read_only
        self.zero = zero_on(self.device)  # what autograd is given for the anchor
        self._versions: list[int | None] = []
        self._unscaled = False
        all_pending[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return PendingGradient, (self.embeddings, self.table, self.sharded), {"dtype": self.dtype}

    @property
    def device(self) -> torch.device:
        return tensor_device(self.embeddings.device)

    @property
    def attached(self) -> bool:
        """Whether another optimizer steps it."""
        return bool(own := self.optimizer and self.optimizer()) and TABLES_KEY in own.param_groups[0]

    def want(self, wanted: bool) -> None:
        """The stand-ins cannot follow the anchor of all the tables: a tool that saves and restores each parameter's
        `requires_grad` in turn would then leave them frozen."""
        if self.table is None and (own := self.optimizer and self.optimizer()):
            for part in own._parts:
                part.overruled = not wanted
        self.wanted, self.overruled = wanted, False

    def is_recording(self) -> bool:
        """Whether a lookup now would give the tables a gradient."""
        return self.wanted and self.trains and torch.is_grad_enabled()

    def expect(self) -> None:
        """Called before each lookup that will."""
        if not self.sharded:
            check_lookup()

    def backward(
        self, query: Query, joined: bool, grads: Sequence[Any], for_tables: bool, for_weights: bool
    ) -> tuple[Any, Any]:
        """Records a lookup's gradient, and returns those of the anchor and of the batch's weights."""
        weights_grad = None
        if grads[0] is None and all(grad is None for grad in grads):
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
        if not for_tables:
            return None, weights_grad
        if (number := current_backward()) not in _passes:
            # Each device has a thread in the pass, and another may have come first.
            _passes.setdefault(number, weakref.ref(first := _Pass(), partial(_passes.pop, number)))
            after_backward(first.end)
        running: Any = _passes[number]()
        running.recorded.setdefault(self, []).append(gradient)
        return self.zero, weights_grad

    def accumulate(self, _: object) -> None:
        """Autograd calls it once it has accumulated into the anchor."""
        running = _passes[number]() if (number := current_backward()) in _passes else None
        if not (running and self.wanted and (recorded := running.recorded.get(self))):  # or frozen after the lookup
            return
        if self.overruled:
            raise RuntimeError("these tables were frozen, but not their stand-ins; freeze the model or its stand-ins")
        running.recorded[self] = []
        with self.lock:
            if len(recorded) > 1:
                recorded.sort(key=Gradient.is_dense)  # last, where it is not copied
            for gradients in [recorded] if self.table is not None else [[each] for each in recorded]:
                if self.gradients:
                    earlier, later = self.held(), Gradient.side_by_side(gradients)
                    assert earlier is not None
                    gradients = [earlier.plus(later)]
                    self._unlock(earlier.query, later.query)
                self._hold(gradients)
            self.backwards += len(recorded)
            self.applied = self._unscaled = False

    def stop_sharing_memory(self) -> None:
        """With a parameter's gradient, whose clipping or accumulation would change ours."""
        with self.lock:
            if share_memory_with_others(self.tensors) and list(map(version_of, self.tensors)) == self._versions:
                self._hold(list(map(_cloned, self.gradients)))

    def _hold(self, gradients: list[Gradient]) -> None:
        self.gradients, self.tensors = gradients, _tensors(gradients)
        self._versions = list(map(version_of, self.tensors))

    def _unlock(self, *queries: Query) -> None:
        for query in queries:
            self.embeddings._storage.unlock(query)
            query.groups = None

    def checked(self) -> list[Gradient]:
        if list(map(version_of, self.tensors)) != self._versions:
            self.drop()
            raise RuntimeError("a tensor given to backward() changed in place before the tables used it; pass a clone")
        return self.gradients

    def held(self) -> Gradient | None:
        if not self.checked():
            return None
        if len(self.gradients) > 1:
            self.gradients = [Gradient.side_by_side(self.gradients)]
        return self.gradients[0]

    def drop(self) -> None:
        with self.lock:
            for gradient in self.gradients:
                self._unlock(gradient.query)
            self.gradients, self.tensors, self._versions = [], [], []

    def clear(self) -> None:
        """Drops it on purpose, so that no later step complains of it."""
        self.drop()
        self.generation += 1
        self.passed_by.clear()

    def scale(self, factor: float) -> None:
        with self.lock:
            self.gradients = [each._replace(scale=each.scale * factor) for each in self.gradients]

    def unscale(self, factor: float) -> None:
        """Once, though a GradScaler may come by way of two optimizers."""
        with self.lock:
            if factor != 1 and not self._unscaled:
                self._unscaled = True
                self.scale(factor)
            self.passed_by.clear()  # the scaler may rightly skip the step

    def by_row(self, call: str) -> list[TableGradient]:
        """Collective. The sum over the ranks, for the rows that this rank holds."""
        storage = self.embeddings._storage
        with self.lock:
            try:
                held = self.held()
            except Exception as error:
                storage.ranks.fail(error)
                raise
            if (delivered := storage.deliver(call, held)) is not held:
                self._hold([delivered] if delivered else [])
            return [part for part in delivered.by_row() if len(part.ids)] if delivered else []

    def norm(self, order: float) -> float:
        ranks, call = self.embeddings._storage.ranks, "clipping or unscaling"
        norms = [torch.linalg.vector_norm(as_tensor(part.values), order, dim=1) for part in self.by_row(call)]
        own = _combined_norm(torch.cat(norms).numpy(force=True), order) if norms else 0.0
        return _combined_norm(np.array(ranks.gather(call, lambda: own)), order) / ranks.count

    def clamp(self, low: float | None, high: float | None) -> None:
        if (low is not None and low > 0) or (high is not None and high < 0):
            raise ValueError("the tables' gradient is zero in most rows, and can be clamped only to a range that has 0")
        bounds = [None if bound is None else bound * self.embeddings._storage.ranks.count for bound in (low, high)]
        with self.lock:
            parts = self.by_row("clipping by value")
            for part in parts:
                as_tensor(part.values).clamp_(*bounds)
            if self.gradients:
                self.drop()
                self._hold([Gradient.of_tables(self.embeddings._layout, parts)])

    def size_in_bytes(self) -> int:
        return sum(array.nbytes for each in self.gradients for array in (each.query.indices, *each.arrays()))
