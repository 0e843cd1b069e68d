"""Where tables are placed, and how they outlive the process."""

import os

from hotrow.embeddings.layout import Layout
from hotrow.embeddings.memory import MemoryPlacement
from hotrow.embeddings.placement import Placement


class Persistence:
    _layout: Layout

    def _place(self, path: str | os.PathLike[str] | None, cache_bytes: int | None) -> Placement:
        if path is not None or cache_bytes is not None:
            raise ValueError("path and cache_bytes need the row cache, which this build lacks")
        return MemoryPlacement(self._layout)
