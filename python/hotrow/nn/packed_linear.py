"""A linear layer that serves from a packed copy of its weight, and packs again whenever the weight has changed.

Version counters miss writes through `.data` and NumPy. So the weight's storage is marked copy-on-write: torch clears
that mark whenever it hands the memory out for writing, through whichever of the tensors that share it.
"""

import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from hotrow.nn.inputs import needs_torch
from hotrow.nn.linear import Linear
from hotrow.ops.dense.linear import linear
from hotrow.ops.dense.packing import PackedWeight, pack_weight
from hotrow.ops.operator import autocast
from hotrow.torch_compat import is_memory_marked, mark_memory


@dataclass(eq=False)
class _Snapshot:
    """One state of a weight, packed. Layers with a tied weight share it."""

    memory: torch.Tensor
    packed: PackedWeight
    current: bool = True  # false once another layer has found the mark cleared, and set it again

    def describes(self, weight: torch.Tensor, dtype: str) -> bool:
        return (
            is_memory_marked(weight) and self.current and self.packed.dtype == dtype and weight.is_set_to(self.memory)
        )


_snapshots: WeakKeyDictionary[torch.UntypedStorage, WeakSet[_Snapshot]] = WeakKeyDictionary()
_lock = threading.Lock()


def _snapshot_of(weight: torch.Tensor, dtype: str) -> _Snapshot | None:
    # The GPU's foreach and fused optimizers write without clearing the mark, and so does another process.
    if not weight.is_cpu or weight.is_shared():
        return None
    with _lock, torch.inference_mode(weight.is_inference()):
        if not weight.untyped_storage().resizable():  # and so does NumPy, or whoever else lent or borrowed the memory
            weight.data = weight.detach().clone()
        snapshots = _snapshots.setdefault(weight.untyped_storage(), WeakSet())
        if not is_memory_marked(weight):
            while snapshots:
                snapshots.pop().current = False
            mark_memory(weight.detach())
        for snapshot in snapshots:
            if snapshot.describes(weight, dtype):
                return snapshot
        packed = pack_weight(weight.detach().clone(), dtype)  # our own reading would clear the mark
        snapshots.add(snapshot := _Snapshot(weight.detach(), packed))
        return snapshot


class PackedLinear(Linear):
    """What `hotrow.optimize(model, inference=True)` turns linear layers into."""

    packed_dtype: str | None = None  # None follows the weight
    _snapshot: _Snapshot | None = None

    def packed_weight(self) -> PackedWeight | None:
        """None for a weight that is being trained, or whose changes could not be noticed."""
        # Pruning and parametrizations compute the weight anew for each call, as a plain tensor.
        weight, snapshot = self.weight, self._snapshot
        if type(weight) is not torch.nn.Parameter or (weight.requires_grad and torch.is_grad_enabled()):
            return None
        dtype = self.packed_dtype or ("bfloat16" if weight.dtype is torch.bfloat16 else "float32")
        if snapshot is None or not snapshot.describes(weight, dtype):
            snapshot = self._snapshot = _snapshot_of(weight, dtype)
        return None if snapshot is None else snapshot.packed

    def with_activation(self, input: torch.Tensor, activation: str | None) -> torch.Tensor:
        # A graph cannot notice that the weight changed.
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        if traced or needs_torch(input) or (packed := self.packed_weight()) is None:
            return super().with_activation(input, activation)
        return linear(autocast(input)[0], packed, self.bias, activation)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_snapshot": None}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, packed_dtype={self.packed_dtype!r}"
