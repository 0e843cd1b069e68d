"""The jagged operators."""

__all__: list[str] = []
