"""A back-end function together with its gradient formula, which so exists once for all back ends."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from hotrow.backend import CPU, backend_for
from hotrow.functional.routing import ON_CPU, RECORDED, route


def tracks_gradient(*arguments: Any) -> bool:
    """Whether autograd would record a call with these arguments."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, torch.Tensor) and argument.requires_grad:
                return True
    return False


class Operator:
    """Calls the function `name` of the back end where the arguments live, under autograd when that is needed.

    Arguments are positional, and the first is an array. `save(ctx, inputs, output)` and `backward(ctx, *grads)` are
    those of `torch.autograd.Function`; `backward` computes with other operators, and returns one entry per input.
    """

    def __init__(
        self,
        name: str,
        save: Callable[[Any, Sequence[Any], Any], None] | None = None,
        backward: Callable[..., tuple[Any, ...]] | None = None,
    ) -> None:
        self.name = name
        self.save = save
        self.backward = backward
        self._on_cpu = getattr(CPU, name)

    def __call__(self, *arguments: Any) -> Any:
        way = route(arguments)
        if way == ON_CPU:
            return self._on_cpu(*arguments)
        if way == RECORDED:
            return self._recorded(*arguments)
        return getattr(backend_for(arguments), self.name)(*arguments)

    @cached_property
    def _recorded(self) -> Callable[..., Any]:
        import torch

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self(*inputs)  # autograd is off in here
            if self.save:
                self.save(ctx, inputs, output)
            return output

        def refuse(ctx: Any, *grads: Any) -> None:
            raise RuntimeError(f"hotrow's {self.name} has no derivative, so second derivatives cannot pass through it")

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self.backward or refuse)}
        function: Any = type(self.name, (torch.autograd.Function,), methods)
        return function.apply
