from typing import Protocol


class NormalizationBackend(Protocol):
    """The normalization operators."""
