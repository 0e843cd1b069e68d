"""Registers every `Operator` with `torch.library`, as `torch.ops.hotrow.<name>`.

Only calls that something traces come this way: under `torch.compile`, `torch.export`, a dispatch mode or with a tensor
subclass. Eager calls skip the dispatcher. The implementation and the gradient formula are the same on both ways.
"""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from hotrow.backend import CPU, backend_for
from hotrow.ops import shapes
from hotrow.ops.registry import OPERATORS, Registered
from hotrow.ops.routing import ON_CPU, route
from hotrow.torch_compat import require_private_names

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    Sequence[int]: "SymInt[]",
    Number: "Scalar",
    str | None: "str?",
    str: "str",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    bool: "bool",
}

shapes_of: Callable[[Any], Callable[[Callable[..., Any]], Any]] = torch.library.register_fake
_LIBRARY = torch.library.Library("hotrow", "IMPL")
# For the operators that end in a list of offsets, how many arguments come before it.
_BEFORE_OFFSETS: dict[str, int] = {}
# Where some operators take their result's size, if it is known. Their overload "sized" may then join a CUDA graph.
_TOTAL_AT: dict[str, int] = {}


def _schema(shape: Callable[..., Any]) -> str:
    signature = inspect.signature(shape)
    arguments = [f"{_SCHEMA_TYPES[argument.annotation]} {name}" for name, argument in signature.parameters.items()]
    results = typing.get_args(signature.return_annotation) or [signature.return_annotation]
    return f"({', '.join(arguments)}) -> ({', '.join(_SCHEMA_TYPES[result] for result in results)})"


def _register(operator: Registered, shape: Callable[..., Any], overload: str = "") -> None:
    name, schema = f"hotrow::{operator.name}{overload}", _schema(shape)
    parameters = list(inspect.signature(shape).parameters)
    if "SymInt? total" in schema:
        _TOTAL_AT[operator.name] = parameters.index("total")
    if nested := "Tensor[]" in schema:
        _BEFORE_OFFSETS[operator.name] = len(parameters) - 1

    def flat(arguments: Sequence[Any]) -> Sequence[Any]:
        return (*arguments[:-1], *arguments[-1]) if nested else arguments

    def compute_on_cpu(*arguments: Any) -> Any:
        return getattr(CPU, operator.name)(*flat(arguments))

    def compute(*arguments: Any) -> Any:
        arguments = tuple(flat(arguments))
        return getattr(backend_for(arguments), operator.name)(*arguments)

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        operator.save(ctx, flat(inputs), output)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        results = operator.backward(ctx, *grads)
        if nested:
            return *results[: _BEFORE_OFFSETS[operator.name]], [None] * len(ctx.needs_input_grad[-1])
        return results

    # On a GPU, the host waits for the size of a result that depends on the data.
    waits = not overload and (operator.name in _TOTAL_AT or operator.name == "jagged_index_select")
    torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * waits])
    torch.library.impl(name, "cpu", compute_on_cpu)
    torch.library.register_kernel(name, "cuda", compute)
    torch.library.register_fake(name, shape)
    torch.library.register_autograd(name, backward, setup_context=save)
    with_autograd = torch.library.get_kernel(name, "AutogradCPU")

    def enter(keys: Any, *arguments: Any) -> Any:
        """A compiled graph has nothing to record, and the way through autograd's layer takes microseconds."""
        if route(tuple(flat(arguments))) == ON_CPU:
            return compute_on_cpu(*arguments)
        return with_autograd.call_boxed(keys, *arguments)

    _LIBRARY.impl(operator.name + overload, enter, "AutogradCPU", with_keyset=True)


def host_operator(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """For work on the host. Like `torch.library.custom_op`, whose checks outlast a small lookup."""
    name, bracket, rest = schema.partition("(")

    def register(function: Callable[..., Any]) -> Any:
        # Replaying a CUDA graph would skip the work on the host.
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
        torch.library.define(f"hotrow::{name}", bracket + rest, tags=tags)
        # Unlike `impl`, this keeps torch.compile out of the function where a graph breaks at the operator.
        torch.library.register_kernel(f"hotrow::{name}", None, function)
        return getattr(torch.ops.hotrow, name).default

    return register


def call(name: str, arguments: Sequence[Any]) -> Any:
    if name in _BEFORE_OFFSETS:
        arguments = *arguments[: _BEFORE_OFFSETS[name]], list(arguments[_BEFORE_OFFSETS[name] :])
    overloads = getattr(torch.ops.hotrow, name)
    is_sized = name in _TOTAL_AT and arguments[_TOTAL_AT[name]] is not None
    return (overloads.sized if is_sized else overloads.default)(*arguments)


require_private_names()
for _operator in OPERATORS:
    _register(_operator, getattr(shapes, _operator.name))
    if _operator.name in _TOTAL_AT:
        _register(_operator, getattr(shapes, _operator.name), ".sized")
