"""The dense operators."""

__all__: list[str] = []
