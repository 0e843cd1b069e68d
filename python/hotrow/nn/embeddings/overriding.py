"""For tensors that stand for something else, and so see each of torch's functions through `__torch_function__`."""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.torch_compat import never_compiled

Function = Callable[..., Any]

_LARGEST_DENSE_CONSTANT = 1 << 22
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
}
_NEEDS_NO_VALUES = re.compile(
    r"_?(is|has)_(?!nonzero).*|register_.*|.*_like|new_.*|requires_grad_|detach_|retain_grad|backward|grad|get_device"
    r"|storage_offset|data_ptr|.*storage|result_type|__(hash|dir|format)__"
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


def written(function: Function, args: Any, kwargs: dict[str, Any], kind: Any) -> list[Any]:
    """The arguments of this kind that the call writes to."""
    if (out := kwargs.get("out")) is not None:
        return instances(out, kind)
    if _IN_PLACE.fullmatch(name_of(function)) or kwargs.get("inplace") or is_collective(function):
        return instances(args[:1] or [kwargs.get("tensor"), kwargs.get("input")], kind)
    return []


def is_collective(function: Function) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch.distributed")


def call_plainly(function: Function, *args: Any, **kwargs: Any) -> Any:
    """On the one zero that such a tensor really holds."""
    plainly: Any = torch.nn.Parameter.__torch_function__
    return plainly(function, (), args, kwargs)


def shaped_like(pending: PendingGradient, dtype: torch.dtype) -> torch.Tensor:
    """Without values. The anchor of several tables has no shape to take but its own."""
    if pending.table is None:
        return torch.empty(1, dtype=dtype, device="meta")
    table = pending.embeddings.tables[pending.table]
    return torch.empty(table.rows, table.dim, dtype=dtype, device="meta")


def _in_memory(pending: PendingGradient) -> bool:
    return not pending.sharded and pending.embeddings._storage.local()[0].scans_in_place


def make_like(pending: PendingGradient, kind: torch.dtype, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    one, shape = torch.empty((), dtype=kind, device=pending.device), shaped_like(pending, kind).shape
    constant = name_of(function) in ("zeros_like", "ones_like", "full_like")
    if constant and not _in_memory(pending) and shape.numel() > _LARGEST_DENSE_CONSTANT:
        return read_only(function(one, *args, **kwargs).expand(shape))  # optimizers ask for one for each parameter
    if not constant and pending.table is None and _in_memory(pending):  # one random number must not go to every row
        shape = torch.Size([sum(table.rows * table.dim for table in pending.embeddings.tables)])
    return function(one.expand(shape), *args, **kwargs)


def table_numbers(pending: PendingGradient, action: str) -> list[int]:
    """Those that stand behind an anchor, for work on every one of their rows."""
    if pending.table is not None:
        return [pending.table]
    if not _in_memory(pending):
        raise RuntimeError(
            f"{action} would take every row of {pending.embeddings}, which are not all in this process's memory. Leave "
            "hr.nn.table_parameters(model) out of it, and use read_rows, write_rows or the optimizer's weight_decay"
        )
    return list(range(len(pending.embeddings.tables)))


def joined(pending: PendingGradient, tables: list[torch.Tensor]) -> torch.Tensor:
    """One table as it is, and several end to end."""
    return tables[0] if pending.table is not None else torch.cat([table.reshape(-1) for table in tables])


def split(pending: PendingGradient, values: torch.Tensor) -> dict[int, torch.Tensor]:
    shapes = {
        n: ((table := pending.embeddings.tables[n]).rows, table.dim) for n in table_numbers(pending, "setting it")
    }
    if values.numel() != sum(sizes := list(map(math.prod, shapes.values()))):
        raise ValueError(
            f"the tables' parameter stands for {sum(sizes):,} numbers, not for {values.numel():,}; to resize a table, "
            "do so before hr.optimize"
        )
    return {n: part.view(shapes[n]) for n, part in zip(shapes, values.reshape(-1).split(sizes), strict=True)}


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


class ReadOnlyCopy(torch.Tensor):
    """A copy that its caller may take for a view, or one number in place of many."""

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):  # another of the arguments stands for something
            return NotImplemented
        kwargs = kwargs or {}
        if written(function, args, kwargs, cls) and not needs_no_values(function):
            raise RuntimeError("this tensor was made from stored tables, and is read-only; clone it, or use write_rows")
        memory = set(map(_address, instances(args, cls)))
        result = call_plainly(function, *args, **kwargs)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
        return replaced(result, torch.Tensor, lambda each: read_only(each) if _address(each) in memory else each)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return call_plainly(torch.Tensor.as_subclass, self, torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


def _is_strided(tensor: torch.Tensor) -> bool:
    return call_plainly(getattr, tensor, "layout") is torch.strided


def _address(tensor: torch.Tensor) -> int:
    return call_plainly(torch.Tensor.untyped_storage, tensor).data_ptr() if _is_strided(tensor) else 0


def read_only(copy: torch.Tensor) -> torch.Tensor:
    return call_plainly(torch.Tensor.as_subclass, copy, ReadOnlyCopy)
