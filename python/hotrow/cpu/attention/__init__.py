"""The CPU drivers of the attention operators."""

__all__: list[str] = []
