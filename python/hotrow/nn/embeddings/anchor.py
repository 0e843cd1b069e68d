"""The parameter that stands for some tables. It really holds one zero, which ties their lookups into autograd.

Its `grad` is their pending gradient. Any function of its values gets their weights, and any change to those is stored.
"""

import copy
import sys
from functools import partial
from typing import Any

import torch

from hotrow import torch_compat
from hotrow.arrays import Array
from hotrow.devices import as_tensor, note_writable
from hotrow.nn.embeddings import dense_form, overriding
from hotrow.nn.embeddings.anchor_gradient import AnchorGradient
from hotrow.nn.embeddings.lookup import look_up
from hotrow.nn.embeddings.other_optimizers import watch_optimizers
from hotrow.nn.embeddings.overriding import Function, call_plainly
from hotrow.nn.embeddings.pending import ZERO_SHAPE, PendingGradient, zero_on
from hotrow.nn.embeddings.read_only_copy import ReadOnlyCopy, read_only
from hotrow.nn.embeddings.stepping import in_optimizer_code
from hotrow.nn.embeddings.whole_table import whole_table
from hotrow.tables.records import row_ranges

_SET_GRAD = torch.Tensor.grad.__set__  # type: ignore[union-attr]


@torch_compat.never_compiled
def _on_weights(_: type, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    args, kwargs = overriding.input_first(args, kwargs)
    name, first = overriding.name_of(function), args[0] if args else None
    given = overriding.instances((args, kwargs), kinds := (Anchor, Detached))
    if any(in_optimizer_code(each.pending) for each in given):  # whatever it does is not meant for the tables
        return call_plainly(function, *args, **kwargs)
    if isinstance(first, kinds):
        if overriding.asks_for_shape(function):
            return function(dense_form.shaped_like(first.pending, first.pending.dtype), *args[1:], **kwargs)
        if overriding.takes_an_example(function):
            return dense_form.make_like(first.pending, first.pending.dtype, function, *args[1:], **kwargs)
        if name in ("data", "detach"):
            return Detached.of(first.pending) if (live := _live_weights(first.pending)) is None else live
        if name == "data=":
            return _store(first.pending, args[1])
        if name == "__getitem__" and first.pending.table is not None and _are_ids(args[1]):
            return _some_rows(first, args[1])
    elif name in ("to", "type_as", "view_as", "reshape_as", "expand_as") and len(args) > 1:
        pending = args[1].pending
        like = torch.empty((), dtype=pending.dtype, device=pending.device)
        return function(first, like.expand(args[1].shape), *args[2:], **kwargs)
    if overriding.needs_no_values(function):
        return call_plainly(function, *args, **kwargs)
    return _call_on_values(function, args, kwargs)


def _call_on_values(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """With the tables' weights in place of each anchor. A copy of them that the call changes is stored."""
    kinds, collective, copies = (Anchor, Detached), overriding.is_collective(function), []
    targets = overriding.written(function, args, kwargs, kinds)

    def weights(tensor: Anchor | Detached) -> torch.Tensor:
        writes = collective or any(tensor is target for target in targets)
        tracked = not writes and isinstance(tensor, Anchor) and tensor.pending.is_recording()
        if not tracked and (live := _live_weights(tensor.pending)) is not None:
            return live
        with torch.inference_mode(False), torch.set_grad_enabled(tracked):
            values = _read(tensor.pending, tensor)
            if kwargs.get("max_norm") is not None:  # F.embedding then writes to them, though they have a gradient
                values = values.clone()
        copies.append((tensor, values, torch_compat.version_of(values)))
        return values if writes or tracked else read_only(values)

    result = function(*overriding.replaced(args, kinds, weights), **overriding.replaced(kwargs, kinds, weights))
    if collective and hasattr(result, "wait"):
        result.wait()
    for tensor, values, version in copies:
        if collective or version != torch_compat.version_of(values):
            _store(tensor.pending, values)
    return targets[0] if targets and isinstance(result, torch.Tensor) else result


@torch_compat.never_compiled
def _on_zero(_: type, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Torch's constructors, such as `torch.tensor(weight)`, pass `__torch_function__` by, and copy with these."""
    copies = operator.overloadpacket.__name__ in ("detach", "alias", "clone", "_to_copy")
    if copies and not in_optimizer_code(args[0].pending):
        with torch.no_grad():
            return operator(_read(args[0].pending, None), *args[1:], **kwargs or {})
    return call_plainly(torch.Tensor.__torch_dispatch__, operator, types, args, kwargs or {})


def _new_zero(pending: PendingGradient) -> torch.Tensor:
    return torch.zeros(ZERO_SHAPE, dtype=torch.float32, device=pending.device)


class Detached(torch.Tensor):
    """What `detach()` and `data` give where no view of the weights exists."""

    pending: PendingGradient
    __torch_function__: Any = classmethod(_on_weights)
    __torch_dispatch__: Any = classmethod(_on_zero)

    @classmethod
    def of(cls, pending: PendingGradient) -> "Detached":
        detached = _new_zero(pending).as_subclass(cls)
        detached.pending = pending
        return detached

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


class Anchor(torch.nn.Parameter):
    pending: PendingGradient
    __torch_function__: Any = classmethod(_on_weights)
    __torch_dispatch__: Any = classmethod(_on_zero)

    def __new__(cls, pending: PendingGradient, requires_grad: bool) -> "Anchor":
        with torch.inference_mode(False):
            anchor = super().__new__(cls, _new_zero(pending))
        anchor.pending, pending.wanted = pending, True
        watch_optimizers()
        if pending.trains or pending.table is not None:
            torch_compat.hide_from_compiler(Anchor, Detached, AnchorGradient, ReadOnlyCopy)
        withhold = torch.utils.hooks.unserializable_hook(partial(_withhold, made={}))
        call_plainly(torch.Tensor.register_hook, anchor, withhold)
        call_plainly(torch.Tensor.register_post_accumulate_grad_hook, anchor, pending.accumulate)
        return anchor.requires_grad_(requires_grad)

    def __init__(self, pending: PendingGradient, requires_grad: bool) -> None:
        super().__init__()

    @property
    def grad(self) -> AnchorGradient | None:
        pending = self.pending
        caller = sys._getframe(1) if in_optimizer_code(pending) else None
        if caller is None or caller.f_code.co_name == "zero_grad":
            return AnchorGradient.of(pending, pending.device) if pending.gradients else None
        if pending.attached and caller.f_globals.get("__name__") == torch.nn.utils.clip_grad.__name__:
            raise RuntimeError(
                "this optimizer clips inside its step, after the tables' update; clip before it, or in a step_pre_hook"
            )
        return None

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if isinstance(value, AnchorGradient) and value.source() is self.pending:  # as after `p.grad *= 2`
            return
        if value is not None and (value if any(value.stride()) else value.as_strided((1,), (1,))).any():
            raise RuntimeError(
                "the tables' gradient cannot be assigned; use its mul_, div_ or clamp_, or set it to None"
            )
        self.pending.drop()
        self.pending.generation += 1

    @property
    def requires_grad(self) -> bool:
        return self.pending.wanted

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> "Anchor":
        call_plainly(torch.Tensor.requires_grad_, self, requires_grad)
        self.pending.want(requires_grad)
        return self

    def link(self) -> torch.Tensor:
        """A plain tensor whose gradient comes here, for a compiled graph to take."""
        with torch.inference_mode(False), torch.enable_grad():
            link = call_plainly(torch.add, call_plainly(torch.Tensor.requires_grad_, self), 0)
        call_plainly(torch.Tensor.requires_grad_, self, self.requires_grad)
        return link

    def forget_autograds_zero(self) -> None:
        """The gradient that it really has, which a compiled optimizer would find."""
        call_plainly(_SET_GRAD, self, None)

    def follow_tables(self) -> None:
        """To the device that they have moved to."""
        plain: Any = torch.Tensor
        self.forget_autograds_zero()
        self.pending.zero = zero_on(self.pending.device)
        call_plainly(plain.data.__set__, self, _new_zero(self.pending))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Anchor, (self.pending, self.requires_grad)

    def __deepcopy__(self, memo: Any) -> "Anchor":
        pending = copy.deepcopy(self.pending, memo)
        return memo.setdefault(id(self), Anchor(pending, self.requires_grad))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the parameter of {self.pending.embeddings}, requires_grad={self.requires_grad}>"


def _eager_property(name: str) -> property:
    """torch.compile reads torch's own properties without asking `__torch_function__`."""
    plain = getattr(torch.Tensor, name)
    getter = torch_compat.never_compiled(lambda self: _on_weights(type(self), plain.__get__, (), (self,)))
    return property(getter, lambda self, value: _on_weights(type(self), plain.__set__, (), (self, value)))


for _name in "shape", "ndim", "dtype", *overriding.VALUE_PROPERTIES:
    setattr(Anchor, _name, _eager_property(_name))
    setattr(Detached, _name, _eager_property(_name))


def _withhold(grad: torch.Tensor | None, made: dict[torch.device, AnchorGradient]) -> AnchorGradient | None:
    """The zero that autograd brings must not pass for the gradient."""
    if grad is not None and grad.device not in made:
        made[grad.device] = AnchorGradient.of(None, grad.device)
    return None if grad is None else made[grad.device]


def _live_weights(pending: PendingGradient) -> torch.Tensor | None:
    if pending.table is None or pending.sharded or (arrays := pending.embeddings._storage.row_arrays()) is None:
        return None
    table = pending.embeddings.tables[pending.table]
    if getattr(torch, table.dtype) is not pending.dtype:
        return None
    with torch.inference_mode(False), arrays.access():  # which takes back any memory that is lent
        return note_writable(as_tensor(arrays.weights[pending.table]).view(pending.dtype)[:, : table.dim])


def _are_ids(index: Any) -> bool:
    """Without an axis it gives a view, not a copy."""
    if type(index) is not torch.Tensor or index.dtype not in (torch.int32, torch.int64):
        return False
    return index.ndim > 0 and not (index < 0).any()


def _rows(pending: PendingGradient, anchor: Any, table: int, ids: Array) -> torch.Tensor:
    return look_up(pending, anchor, pending.embeddings._resolve_rows(table, ids), None, True).to(pending.dtype)


def _some_rows(tensor: "Anchor | Detached", ids: torch.Tensor) -> torch.Tensor:
    assert tensor.pending.table is not None
    with torch.set_grad_enabled(torch.is_grad_enabled() and isinstance(tensor, Anchor)):
        rows = _rows(tensor.pending, tensor, tensor.pending.table, ids.reshape(-1))
    return rows.view(*ids.shape, rows.shape[1])


def _read(pending: PendingGradient, anchor: Any) -> torch.Tensor:
    numbers = dense_form.table_numbers(pending, "a function of their parameter")
    return dense_form.joined(pending, [whole_table(pending, anchor, number).to(pending.dtype) for number in numbers])


def _store(pending: PendingGradient, values: torch.Tensor) -> None:
    store_weights(pending.embeddings, dense_form.split(pending, values.detach().to(pending.device)))


def store_weights(embeddings: Any, weights: dict[int, torch.Tensor]) -> None:
    """Whole tables, by number. Their optimizer's state stays."""
    for table, rows in weights.items():
        for start, end in row_ranges(embeddings._layout, table):
            embeddings.write_rows(table, torch.arange(start, end, device=rows.device), rows[start:end])
