"""Dropout without a stored mask: backward makes it again from the seed."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotrow.arrays import Array, as_size, check_float, check_probability, is_tensor
from hotrow.ops.operator import Operator

_LARGEST_SEED = 2**63 - 1


def as_seed(seed: int | None, like: Array) -> Array:
    """An int64 array without axes beside `like`, which holds `seed`, or one drawn from the generator of its kind.

    As an array that torch drew, it is new in each call of a compiled graph, and repeats under activation checkpointing.
    """
    if seed is not None:
        seed = as_size("seed", seed)
    if not is_tensor(like):
        return np.array(np.random.randint(_LARGEST_SEED, dtype=np.int64) if seed is None else seed, np.int64)
    torch = sys.modules["torch"]
    if seed is None:
        return torch.randint(0, _LARGEST_SEED, (), device=like.device)
    return torch.full((), seed, dtype=torch.int64, device=like.device)


def _save(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    _, seed, ctx.p = inputs
    ctx.save_for_backward(seed)


def _backward(ctx: Any, grad: Array) -> tuple[Any, ...]:
    return _DROPOUT(grad, *ctx.saved_tensors, ctx.p), None, None


_DROPOUT = Operator("dropout", _save, _backward)


def dropout(x: Array, p: float, training: bool = True, *, seed: int | None = None) -> Array:
    """Zeroes each element of `x` with probability `p`, and divides the others by `1 - p`.

    Args:
        training: If False, the result is `x` itself.
        seed: A number from 0 to `2**63 - 1` that decides which elements are zeroed. By default it is drawn from torch's
            generator, or for a NumPy array from NumPy's global one.
    """
    check_float("x", x)
    p = check_probability("p", p)
    return _DROPOUT(x, as_seed(seed, x), p) if training and p > 0 else x
