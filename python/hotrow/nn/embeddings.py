"""Torch modules: embeddings."""

__all__: list[str] = []
