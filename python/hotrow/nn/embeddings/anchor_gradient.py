"""`anchor.grad`: a tensor that stands for the tables' pending gradient, summed by row.

Norms, scaling, clamping and zeroing go to that gradient as it is, and cost nothing until somebody asks for them. Any
other function that reads it gets the dense gradient that torch's own table would have. Any other that writes it raises.
"""

import math
from typing import Any

import torch

from hotrow import torch_compat
from hotrow.cpu.runtime.pool import require_room
from hotrow.devices import as_tensor
from hotrow.nn.embeddings import dense_form, overriding
from hotrow.nn.embeddings.overriding import Function, call_plainly
from hotrow.nn.embeddings.pending import PendingGradient, zero_on
from hotrow.nn.embeddings.read_only_copy import read_only

_WITHHELD = (
    "the tables' gradient is only in their parameter's .grad, after backward(); autograd.grad and tensor hooks cannot "
    "give it. Leave hr.nn.table_parameters(model) out of those"
)


def _number(value: Any) -> Any:
    return None if value is None else float(value)


def _norm(pending: PendingGradient, ord: Any = 2, dim: Any = None, keepdim: bool = False, **named: Any) -> Any:
    order = named.get("p", ord)
    order = 2 if order in ("fro", None) else order
    if dim is not None or keepdim or named.get("out") is not None or order == "nuc" or not float(order) > 0:
        return NotImplemented
    return torch.tensor(pending.norm(float(order)), dtype=named.get("dtype") or torch.float32, device=pending.device)


def _linalg_norm(pending: PendingGradient, ord: Any = None, *others: Any, **named: Any) -> Any:
    """One table's gradient is a matrix, for which an order names an operator norm."""
    if pending.table is not None and ord not in (None, "fro"):
        return NotImplemented
    return _norm(pending, ord, *others, **named)


def _clamp(pending: PendingGradient, min: Any = None, max: Any = None) -> None:
    pending.clamp(_number(min), _number(max))


_SPARSE: dict[str, Function] = {
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": _norm,
    "mul_": lambda pending, other: pending.scale(float(other)),
    "div_": lambda pending, other: pending.scale(1 / float(other)),
    "zero_": PendingGradient.drop,
    "clamp_": _clamp,
    "clamp_min_": _clamp,
    "clamp_max_": lambda pending, max: _clamp(pending, None, max),
}
_SPARSE |= {"__imul__": _SPARSE["mul_"], "__itruediv__": _SPARSE["div_"], "__idiv__": _SPARSE["div_"], "clip_": _clamp}


class AnchorGradient(torch.Tensor):
    pending: PendingGradient | None  # None for what autograd passes on its way to the anchor
    of_own_optimizer = False
    generation = 0

    @classmethod
    def of(cls, pending: PendingGradient | None, device: torch.device) -> "AnchorGradient":
        gradient = zero_on(device).as_subclass(cls)
        gradient.pending, gradient.generation = pending, pending.generation if pending else 0
        return gradient

    def source(self) -> PendingGradient:
        if self.pending is None:
            raise RuntimeError(_WITHHELD)
        if self.generation != self.pending.generation:
            raise RuntimeError("the tables' gradient has been cleared since this .grad was taken; keep a clone() of it")
        return self.pending

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.pending.embeddings if self.pending else 'tables'}>"

    @classmethod
    @torch_compat.never_compiled
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = overriding.input_first(args, kwargs)
        name, first = overriding.name_of(function), args[0] if args else None
        if hasattr(function, "overloadpacket") and torch_compat.current_backward() >= 0:
            return call_plainly(function, *args, **kwargs)  # autograd's own accumulating, seen under a dispatch mode
        if isinstance(first, cls):
            if overriding.asks_for_shape(function) and first.pending:
                return function(dense_form.shaped_like(first.pending, torch.float32), *args[1:], **kwargs)
            if overriding.takes_an_example(function) and first.pending:
                return dense_form.make_like(first.pending, torch.float32, function, *args[1:], **kwargs)
            if name in ("data", "detach"):
                return first
            if name in _SPARSE and not any(isinstance(each, torch.Tensor) and each.numel() > 1 for each in args[1:]):
                result = _SPARSE[name](first.source(), *args[1:], **kwargs)
                if result is not NotImplemented:
                    return first if result is None else result
        if overriding.needs_no_values(function):
            return call_plainly(function, *args, **kwargs)
        if name.startswith(("_foreach_", "_amp_foreach_")) and (results := _each(function, args, kwargs)):
            return results
        if overriding.written(function, args, kwargs, cls) or (name == "data=" and isinstance(first, cls)):
            raise RuntimeError(
                f"the tables' gradient can be scaled, clamped and zeroed in place, but not changed by {name}; leave "
                "hr.nn.table_parameters(model) out of that"
            )
        return function(*overriding.replaced(args, cls, _dense), **overriding.replaced(kwargs, cls, _dense))


torch_compat.allow_in_foreach(AnchorGradient)


def _each(function: Function, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """A function of a list of gradients and some numbers: on torch's own together, and on ours one by one.

    None if it needs their dense values.
    """
    name, (tensors, *others) = overriding.name_of(function), args
    method = name.removeprefix("_foreach_")
    is_known = method in _SPARSE or name.startswith("_amp")
    if not is_known or any(isinstance(each, list | tuple) for each in others):
        return None
    plain = [each for each in tensors if not isinstance(each, AnchorGradient)]
    results = iter(function(plain, *others, **kwargs) or plain if plain else ())
    apply = (lambda each, *rest: _SPARSE[method](each.source(), *rest, **kwargs)) if method in _SPARSE else _unscale
    found = [apply(each, *others) if isinstance(each, AnchorGradient) else next(results) for each in tensors]
    return None if any(each is NotImplemented for each in found) else found


def _unscale(gradient: AnchorGradient, found_inf: torch.Tensor, inv_scale: torch.Tensor) -> None:
    """A GradScaler's check. It concerns the tables only by way of an optimizer that steps them."""
    if not ((pending := gradient.source()).attached or gradient.of_own_optimizer):
        return
    if not math.isfinite(pending.norm(math.inf)):
        found_inf.fill_(1)
    pending.unscale(float(inv_scale))


def _dense(gradient: AnchorGradient) -> torch.Tensor:
    pending = gradient.source()
    if pending.sharded:
        raise RuntimeError("no rank has all of the sharded tables' gradient; take its norm, or leave it out")
    tables = {n: pending.embeddings.tables[n] for n in dense_form.table_numbers(pending, "reading the gradient")}
    require_room(sum(4 * table.rows * table.dim for table in tables.values()), "a dense gradient", "take its norm")
    dense = {n: torch.zeros(table.rows, table.dim, device=pending.device) for n, table in tables.items()}
    for table, ids, values, _ in pending.by_row("reading the gradient"):
        dense[table][as_tensor(ids)] = as_tensor(values)
    return read_only(dense_form.joined(pending, list(dense.values())))
