"""Torch modules. Importing this package imports torch."""

__all__: list[str] = []
