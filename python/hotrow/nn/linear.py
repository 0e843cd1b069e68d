"""Torch modules: linear."""

__all__: list[str] = []
