"""Torch modules: normalization."""

__all__: list[str] = []
