"""The CPU drivers of the dense operators."""

__all__: list[str] = []
