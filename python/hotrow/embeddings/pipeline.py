"""Prefetching ahead of a training loop."""


class Pipelining:
    """A base of `Embeddings`."""
