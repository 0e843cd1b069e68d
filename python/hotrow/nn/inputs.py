"""Which inputs the dense modules compute themselves. The others go to torch, so a model keeps working with them."""

import torch


def is_supported(x: torch.Tensor) -> bool:
    """Not for sparse, nested, float64 or complex tensors, other devices, or the proxies of `torch.fx`."""
    return (
        isinstance(x, torch.Tensor)
        and ((dtype := x.dtype) is torch.float32 or dtype is torch.bfloat16 or dtype is torch.float16)
        and x.layout is torch.strided
        and not x.is_nested
        and (x.is_cpu or x.is_cuda)
    )
