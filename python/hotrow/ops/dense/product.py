"""The product of two batches of matrices, which `matmul` and the gradients of `linear` are made of."""

from collections.abc import Sequence
from typing import Any

from hotrow.arrays import Array
from hotrow.ops.operator import Operator


def _save(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    a, b, ctx.transpose_a, ctx.transpose_b = inputs
    ctx.save_for_backward(a, b)


def _backward(ctx: Any, grad: Array) -> tuple[Any, ...]:
    a, b = ctx.saved_tensors
    flip_a, flip_b = ctx.transpose_a, ctx.transpose_b
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = MATMUL(b, grad, flip_b, True) if flip_a else MATMUL(grad, b, False, not flip_b)
    if ctx.needs_input_grad[1]:
        grad_b = MATMUL(grad, a, True, flip_a) if flip_b else MATMUL(a, grad, not flip_a, False)
    return grad_a, grad_b, None, None


MATMUL = Operator("matmul", _save, _backward)
