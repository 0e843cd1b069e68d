"""Second derivatives, for gradient penalties and the like. They are rare, so torch's own operators compute them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from hotrow.arrays import Array, is_tensor
from hotrow.ops.operator import Operator


def gradient_operator(name: str, formula: Callable[..., Sequence[Array]]) -> Operator:
    """An operator whose own derivative is that of `formula`, which gives its results from float32 tensors."""

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*[each if is_tensor(each) else None for each in inputs])
        ctx.options = [None if is_tensor(each) else each for each in inputs]

    def backward(ctx: Any, *grads: Array | None) -> tuple[Any, ...]:
        torch = sys.modules["torch"]
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # As views, so that the derivative by one input does not take in that by another that was made from it.
            inputs = [
                option if tensor is None else tensor.view_as(tensor).float()
                for tensor, option in zip(ctx.saved_tensors, ctx.options, strict=True)
            ]
            results = zip(formula(*inputs), grads, strict=True)
        used = [(result, grad) for result, grad in results if grad is not None and result.requires_grad]
        wanted = [each for each, needed in zip(inputs, ctx.needs_input_grad, strict=True) if needed]
        if not used:
            return (None,) * len(inputs)
        outputs, weights = zip(*used, strict=True)
        found = iter(torch.autograd.grad(outputs, wanted, weights, create_graph=keeps_graph, allow_unused=True))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)

    return Operator(name, save, backward)
