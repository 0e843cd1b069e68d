"""A linear layer that serves from a packed copy of its weight, and packs again whenever the weight has changed.

Version counters miss writes through `.data` and NumPy. So the weight's memory is marked copy-on-write: torch clears
that mark whenever it hands the memory out for writing, by whatever way.
"""

import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hotrow.functional.dense.linear import linear
from hotrow.functional.dense.packing import PackedWeight, pack_weight
from hotrow.nn.linear import Linear


@dataclass
class _Snapshot:
    """The packings of one state of a weight. Layers with a tied weight share it, as they share the mark."""

    memory: torch.Tensor  # the marked tensor
    packings: dict[str, PackedWeight] = field(default_factory=dict)
    current: bool = True

    def describes(self, weight: torch.Tensor) -> bool:
        return self.current and torch._C._is_cow_tensor(weight) and weight.is_set_to(self.memory)  # type: ignore[attr-defined]


_snapshots = WeakIdKeyDictionary()
_lock = threading.Lock()


def _snapshot_of(weight: torch.Tensor, dtype: str) -> _Snapshot:
    with _lock, torch.inference_mode(weight.is_inference()):
        snapshot = _snapshots.get(weight)
        if snapshot is None or not snapshot.describes(weight):
            if snapshot is not None:
                snapshot.current = False
            # A private copy, which no earlier view can write to.
            weight.data = torch._lazy_clone(weight.detach().clone())
            snapshot = _snapshots[weight] = _Snapshot(weight.detach())
        if dtype not in snapshot.packings:
            snapshot.packings[dtype] = pack_weight(weight.clone(), dtype)  # our own reading would clear the mark
        return snapshot


class PackedLinear(Linear):
    """What `hotrow.optimize(model, inference=True)` turns linear layers into."""

    packed_dtype: str | None = None  # None follows the weight
    _snapshot: _Snapshot | None = None

    def packed_weight(self) -> PackedWeight:
        weight, snapshot = self.weight, self._snapshot
        dtype = self.packed_dtype or ("bfloat16" if weight.dtype is torch.bfloat16 else "float32")
        if snapshot is None or not snapshot.describes(weight) or dtype not in snapshot.packings:
            snapshot = self._snapshot = _snapshot_of(weight, dtype)
        return snapshot.packings[dtype]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():  # a graph cannot notice that the weight changed
            return super().forward(input)
        return linear(input, self.packed_weight(), self.bias, self.activation)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_snapshot": None}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, packed_dtype={self.packed_dtype!r}"
