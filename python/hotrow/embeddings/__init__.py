"""The embedding tables."""

__all__: list[str] = []
