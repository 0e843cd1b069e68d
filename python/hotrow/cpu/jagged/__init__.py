"""The CPU drivers of the jagged operators."""

__all__: list[str] = []
