"""A back-end function together with its gradient formula, which so exists once for all back ends."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from hotrow.arrays import Array, loaded_torch
from hotrow.backend import CPU, backend_for, cuda_backend
from hotrow.ops.registry import OPERATORS
from hotrow.ops.routing import ON_CPU, ON_GPU, RECORDED_ON_CPU, RECORDED_ON_GPU, TRACED, route
from hotrow.torch_compat import is_any_autocast_enabled, native_apply


def tracks_gradient(*arguments: Any) -> bool:
    """Whether autograd would record a call with these arguments."""
    torch = loaded_torch()
    if torch is not None and torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, torch.Tensor) and argument.requires_grad:
                return True
    return False


def autocast(*operands: Array) -> Sequence[Array]:
    """The operands of a product, in the dtype that `torch.autocast` asks for where it is on."""
    torch = loaded_torch()
    if torch is None or not is_any_autocast_enabled(torch):
        return operands
    return [
        operand.to(torch.get_autocast_dtype(operand.device.type))
        if isinstance(operand, torch.Tensor)
        and operand.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and torch.is_autocast_enabled(operand.device.type)
        else operand
        for operand in operands
    ]


def _save_nothing(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    pass


class Operator:
    """Calls the function `name` of the back end where the arguments live, under autograd when that is needed.

    Arguments are positional, and the first is an array. `save(ctx, inputs, output)` and `backward(ctx, *grads)` are
    those of `torch.autograd.Function`; `backward` computes with other operators, and returns one entry per input.
    For tracing, shapes.py has a function of the same name. A back end whose kernel is torch's may also have
    `<name>_by_torch`, which computes with torch's differentiable functions, or declines with None.
    """

    def __init__(
        self,
        name: str,
        save: Callable[[Any, Sequence[Any], Any], None] = _save_nothing,
        backward: Callable[..., tuple[Any, ...]] | None = None,
    ) -> None:
        self.name = name
        self.save = save
        self.backward = backward or self._refuse_backward
        self._on_cpu = getattr(CPU, name)
        OPERATORS.append(self)

    def __call__(self, *arguments: Any) -> Any:
        torch = loaded_torch()
        way = TRACED if torch is not None and torch.compiler.is_dynamo_compiling() else route(arguments)
        if way == ON_CPU:
            return self._on_cpu(*arguments)
        if way == RECORDED_ON_CPU:
            return self._recorded_on_cpu(*arguments)
        if way == ON_GPU:
            return self._on_gpu(*arguments)
        if way == RECORDED_ON_GPU:
            result = self._by_torch and self._by_torch(*arguments)
            return self._recorded_on_gpu(*arguments) if result is None else result
        if way == TRACED:
            from hotrow.ops.library import call

            return call(self.name, arguments)
        return getattr(backend_for(arguments), self.name)(*arguments)  # which says why there is none

    def attempt(self, *arguments: Any) -> Any:
        """The result of an eager call on the CPU, with arguments that the caller has yet to check; otherwise None.

        Checks in Python take longer than a small kernel. Where the CPU's driver refuses all that they would, they need
        run only afterwards, to word the refusal.
        """
        torch = loaded_torch()
        if torch is None or not torch.compiler.is_dynamo_compiling():
            way = route(arguments)
            try:
                if way == ON_CPU:
                    return self._on_cpu(*arguments)
                if way == RECORDED_ON_CPU:
                    return self._recorded_on_cpu(*arguments)
            except (TypeError, ValueError, AttributeError):
                pass
        return None

    def _refuse_backward(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        raise RuntimeError(f"hotrow's {self.name} has no derivative, so second derivatives cannot pass through it")

    @cached_property
    def _on_gpu(self) -> Callable[..., Any]:
        return getattr(cuda_backend(), self.name)

    @cached_property
    def _by_torch(self) -> Any:
        return getattr(cuda_backend(), f"{self.name}_by_torch", None)

    @cached_property
    def _recorded_on_cpu(self) -> Callable[..., Any]:
        return self._autograd_function(on_cpu=True)

    @cached_property
    def _recorded_on_gpu(self) -> Callable[..., Any]:
        return self._autograd_function(on_cpu=False)

    def _autograd_function(self, on_cpu: bool) -> Callable[..., Any]:
        def forward(ctx: Any, *inputs: Any) -> Any:
            # Autograd is off in here.
            output = self._on_cpu(*inputs) if on_cpu else self._on_gpu(*inputs)
            self.save(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self.backward)}
        return native_apply(type(self.name, (sys.modules["torch"].autograd.Function,), methods))
