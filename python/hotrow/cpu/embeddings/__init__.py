"""The CPU drivers of the embedding tables."""

__all__: list[str] = []
