"""`hotrow.PackedDLRM`: tables and packed layers together, so that a request is one native call."""

from functools import partial
from typing import Any

from hotrow.arrays import Array
from hotrow.cpu.serving.dlrm import Dlrm
from hotrow.ops.dense import PackedLayers
from hotrow.tables.batch import Batch
from hotrow.tables.embeddings import Embeddings


class PackedDLRM:
    """A whole DLRM for inference, which scores a request in one call.

    It reads the tables' current rows, so it sees their later updates and refreshes. Threads may share it.

    Args:
        tables: The embedding tables.
        bottom: The layers that turn the dense features into one vector, as wide as the tables' rows.
        top: The layers that turn that vector and the features' interactions into the scores.
    """

    def __init__(self, tables: Embeddings, bottom: PackedLayers, top: PackedLayers) -> None:
        if not isinstance(tables, Embeddings):
            raise TypeError(f"tables must be a hotrow.Embeddings, not {type(tables).__name__}")
        for name, layers in ("bottom", bottom), ("top", top):
            if not isinstance(layers, PackedLayers):
                raise TypeError(f"{name} must be a hotrow.PackedLayers, not {type(layers).__name__}")
        self._tables, self._bottom, self._top = tables, bottom, top
        self._score = Dlrm(bottom._described(), top._described()).score

    def __call__(self, dense: Array, batch: Batch) -> Array:
        """Scores the samples that have the dense features `dense` and the ids in `batch`.

        It gives the same bits, and raises the same errors, as
        `top.after_interaction(bottom(dense), tables.lookup(batch))`. For float32 NumPy arrays and tables on the CPU, it
        does all that without returning to Python in between.
        """
        storage = self._tables._storage
        if ids := self._tables._resolver.unchecked(batch, storage.layout):
            scores = storage.read_natively(partial(self._score, dense, ids))
            if scores is not None:
                return scores
        return self._top.after_interaction(self._bottom(dense), self._tables.lookup(batch))

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedDLRM, (self._tables, self._bottom, self._top)

    def __repr__(self) -> str:
        return f"PackedDLRM({self._tables}, {self._bottom}, {self._top})"
