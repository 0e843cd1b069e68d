"""The attention operators."""

__all__: list[str] = []
