"""The CUDA back end: `hotrow.backend.Backend` over the kernels in csrc/ and torch's own. It takes CUDA tensors."""
