from typing import Protocol


class JaggedBackend(Protocol):
    """The jagged operators."""
