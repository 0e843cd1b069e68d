"""For tensors that stand for something else, and so see each of torch's functions through `__torch_function__`."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

Function = Callable[..., Any]

VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_SHAPE = {
    "shape",
    "size",
    "numel",
    "nelement",
    "ndim",
    "dim",
    "ndimension",
    "__len__",
    "dtype",
    "stride",
    "element_size",
    "itemsize",
    "nbytes",
}
_NEEDS_NO_VALUES = re.compile(
    r"_?(is|has)_(?!nonzero|same_size).*|register_.*|.*_like|new_.*|requires_grad_|detach_|retain_grad|backward|grad"
    r"|get_device|storage_offset|data_ptr|.*storage|result_type|__(hash|dir|format)__"
)
_IN_PLACE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|div|pow)__")


@cache
def name_of(function: Any) -> str:
    """That of a property too, with "=" after it for its setter."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(function.__self__, "fget", function.__self__).__name__ + "=" * (name == "__set__")
    return name


@cache
def needs_no_values(function: Any) -> bool:
    if getattr(function, "__name__", "") in ("__get__", "__set__"):
        return name_of(function).rstrip("=") not in VALUE_PROPERTIES
    return bool(_NEEDS_NO_VALUES.fullmatch(name_of(function)))


def asks_for_shape(function: Function) -> bool:
    return name_of(function) in _SHAPE


def takes_an_example(function: Function) -> bool:
    return (name := name_of(function)).endswith("_like") or name.startswith("new_")


def input_first(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call, with `input` passed by position."""
    named = dict(kwargs or {})
    return (named.pop("input"),) if not args and "input" in named else args, named


def written(function: Function, args: Any, kwargs: dict[str, Any], kind: Any) -> list[Any]:
    """The arguments of this kind that the call writes to."""
    if (out := kwargs.get("out")) is not None:
        return instances(out, kind)
    if _IN_PLACE.fullmatch(name_of(function)) or kwargs.get("inplace") or is_collective(function):
        return instances(args[0] if args else kwargs.get("tensor"), kind)
    return []


def is_collective(function: Function) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch.distributed")


def call_plainly(function: Function, *args: Any, **kwargs: Any) -> Any:
    """On the one zero that such a tensor really holds."""
    plainly: Any = torch.nn.Parameter.__torch_function__
    return plainly(function, (), args, kwargs)


def replaced(value: Any, kind: Any, replace: Function) -> Any:
    """The arguments of a call, with each tensor of this kind replaced."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(replaced(each, kind, replace) for each in value)
    return {name: replaced(each, kind, replace) for name, each in value.items()} if type(value) is dict else value


def instances(value: Any, kind: Any) -> list[Any]:
    """The tensors of this kind among the arguments of a call."""
    found: list[Any] = []
    replaced(value, kind, found.append)
    return found
