"""The CPU back end: `hotrow.backend.Backend` over the Cython drivers in pyx/. It takes ndarrays and CPU tensors."""

__all__: list[str] = []
