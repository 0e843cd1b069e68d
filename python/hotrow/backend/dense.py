from typing import Protocol


class DenseBackend(Protocol):
    """The dense operators."""
