"""The inputs that the dense modules hand to torch, so that a model which took them goes on working."""

import torch


def needs_torch(x: torch.Tensor) -> bool:
    """For sparse, nested, float64 and complex tensors, other devices, and the proxies of `torch.fx`."""
    if not isinstance(x, torch.Tensor):
        return isinstance(x, torch.fx.Proxy)
    if (dtype := x.dtype) is not torch.float32 and (dtype is torch.float64 or dtype.is_complex):
        return True
    return x.layout is not torch.strided or x.is_nested or not (x.is_cpu or x.is_cuda)
