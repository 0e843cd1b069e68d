from typing import Protocol


class EmbeddingsBackend(Protocol):
    """The embedding tables."""
