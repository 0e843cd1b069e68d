"""Softmax attention on 16-bit sequences, through torch's variable-length FlashAttention.

Its log-sum-exp stands in the statistics as the shift, beside a sum of 1, which gives the same weights.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hotrow.gpu.device import plain

_WIDEST_HEAD = 192  # wider ones have no backward pass on some GPUs
_MOST_BLOCKS = 65535  # sequences and heads are the y and z of its grid


def available(q: Tensor) -> bool:
    return (
        q.is_cuda
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


def takes(q: Tensor, v: Tensor, starts: Any, activation: str, scale: float) -> bool:
    return (
        activation == "softmax"
        and q.dtype is not torch.float32
        and scale > 0
        and q.numel() > 0
        and v.numel() > 0
        and max(q.shape[2], v.shape[2]) <= _WIDEST_HEAD
        and max(len(starts) - 1, q.shape[1]) <= _MOST_BLOCKS
        and len(q) < 2**31
        and available(q)
    )


def _widened(*arrays: Tensor) -> list[Tensor]:
    """With one head size, a multiple of 8, and aligned. The added zeros change no product."""
    width = max(array.shape[2] + -array.shape[2] % 8 for array in arrays)
    fit = [array.shape[2] == width and array.data_ptr() % 16 == 0 for array in arrays]
    return [
        plain(array if fits else F.pad(array, (0, width - array.shape[2])))
        for array, fits in zip(arrays, fit, strict=True)
    ]


def _layout(starts: Any, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    offsets, longest = torch.from_numpy(starts.astype(np.int32)).to(device), int(np.diff(starts).max())
    return offsets, offsets, longest, longest


def forward(q: Tensor, k: Tensor, v: Tensor, starts: Any, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        *_widened(q, k, v), *_layout(starts, q.device), 0.0, causal, False, scale=scale
    )
    return out[..., : v.shape[2]].contiguous(), torch.stack([log_sums, torch.ones_like(log_sums)])


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    statistics: Tensor,
    starts: Any,
    causal: bool,
    scale: float,
) -> list[Tensor]:
    log_sums = statistics[0] + statistics[1].log()
    no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
    grads = torch.ops.aten._flash_attention_backward(
        *_widened(grad, q, k, v, out), log_sums, *_layout(starts, q.device), 0.0, causal, *no_dropout, scale=scale
    )
    return [wide[..., : like.shape[2]].contiguous() for wide, like in zip(grads, (q, k, v), strict=True)]
