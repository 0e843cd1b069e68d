"""Random operands in every memory layout."""

import torch
from hypothesis import strategies as st

LAYOUTS = ("contiguous", "transposed", "padded", "stepped", "broadcast")

# Around the edges of vectors, tiles, strips, cache blocks and K slices.
sizes = st.one_of(st.integers(0, 20), st.sampled_from([31, 32, 33, 48, 49, 63, 64, 65, 97, 130, 257]))
depths = st.one_of(sizes, st.sampled_from([1023, 1025, 2200, 4500]))
layouts = st.sampled_from(LAYOUTS)


def operand(shape, layout="contiguous", dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator).to(dtype)
    if layout == "transposed" and len(shape) > 1:
        return values.mT.contiguous().mT
    if layout == "broadcast" and values.numel():
        return values[..., :1].expand(shape)
    if layout in ("padded", "stepped"):
        step = 1 if layout == "padded" else 3
        # NaN around the values shows any read that strays.
        surround = torch.full((*shape[:-1], step * shape[-1] + 5), torch.nan, dtype=dtype)
        return surround[..., 2 : 2 + step * shape[-1] : step].copy_(values)
    return values


def leaves(*tensors):
    """Each tensor tracking its gradient, and the same in float64."""
    return [tensor.detach().requires_grad_() for tensor in tensors], [
        tensor.detach().double().requires_grad_() for tensor in tensors
    ]
