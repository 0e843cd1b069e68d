"""The CPU drivers of the normalization operators."""

__all__: list[str] = []
