from typing import Protocol


class AttentionBackend(Protocol):
    """The attention operators."""
