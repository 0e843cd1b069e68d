"""`hotrow.Embeddings` as a torch module. Backward only records the gradient; rows change when the optimizer steps."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from hotrow.arrays import Array, as_number
from hotrow.embeddings import collection
from hotrow.embeddings.batch import Batch
from hotrow.embeddings.optimizers import Optimizer, check_setting
from hotrow.embeddings.placement import Stats
from hotrow.embeddings.query import Query
from hotrow.embeddings.table import Table
from hotrow.functional.operator import native_apply
from hotrow.nn.embeddings_ddp import check_lookup
from hotrow.nn.embeddings_from_torch import copy_weights, describe
from hotrow.nn.embeddings_graph import Handle
from hotrow.nn.embeddings_ledger import Ledger, TableOptimizer, tensor_device
from hotrow.nn.embeddings_state import load_tensors, saved_tensors, spare_keys
from hotrow.store.homes import local_path

__all__ = ["Embeddings", "clip_grad_norm_"]

# After these, a gradient from before belongs to rows that are gone.
_ENDS_GRADIENTS = frozenset({"restore", "restore_from", "load", "close"})


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, weights: Any, ledger: Ledger, query: Query, joined: bool) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call = ledger, query, joined
        output = ledger.embeddings._read(query, True, joined, anchor is not None)
        return output if joined else tuple(output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        ledger, query, joined = ctx.call
        return *ledger.backward(query, joined, grads, *ctx.needs_input_grad[:2]), None, None, None


class Embeddings(torch.nn.Module):
    """Takes the arguments of `hotrow.Embeddings` and has its methods. Lookups give tensors and are differentiable.

    `optimizer` is a `torch.optim.Optimizer` that must be stepped beside the model's other ones; it is None for tables
    made without one. The only parameter, `anchor`, does nothing but tie the tables into autograd.
    """

    _record = staticmethod(native_apply(_Lookup))

    def __init__(self, tables: Iterable[Table], optimizer: Optimizer | None = None, **options: Any) -> None:
        self._adopt(collection.Embeddings(tables, optimizer, **options))

    def _adopt(self, embeddings: collection.Embeddings) -> None:
        super().__init__()
        self._embeddings = embeddings
        self._ledger = Ledger(embeddings)
        self._trains = any(embeddings._layout.trains) and not embeddings.read_only
        anchor = torch.zeros(1, dtype=torch.float32, device=tensor_device(embeddings))
        self.anchor = torch.nn.Parameter(anchor, self._trains)
        self.optimizer: Any = TableOptimizer(self._ledger) if embeddings._layout.optimizer else None
        self._handle = Handle(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = Handle(self)

    @classmethod
    def _around(cls, embeddings: collection.Embeddings) -> "Embeddings":
        module = cls.__new__(cls)
        module._adopt(embeddings)
        return module

    @classmethod
    def open(cls, path: Any, **options: Any) -> "Embeddings":
        """See `hotrow.Embeddings.open`."""
        return cls._around(collection.Embeddings.open(path, **options))

    @classmethod
    def from_torch(
        cls,
        modules: Any,
        optimizer: Optimizer | None = None,
        *,
        features: Mapping[str, Sequence[str]] | None = None,
        **options: Any,
    ) -> "Embeddings":
        """Tables with a copy of the weights of `nn.Embedding` and `nn.EmbeddingBag` modules.

        `modules` is a mapping or ModuleDict; in a list, or alone, they are named "0", "1" and so on. Each reads the
        feature of its own name, unless `features` lists others for it. Modules with a tied weight share one table.
        """
        weights = describe(modules, {} if features is None else features)
        if (path := options.get("path")) is not None and os.path.isdir(path := local_path(path)) and os.listdir(path):
            raise FileExistsError(f"{path} is not empty, and from_torch would overwrite its rows; use open(path)")
        if options.get("read_only"):
            raise ValueError("from_torch writes the rows, so the tables cannot be read_only; leave out the optimizer")
        devices = {weight.device for weight in weights.values()}
        module = cls(weights, optimizer, **({"device": devices.pop()} if len(devices) == 1 else {}) | options)
        copy_weights(weights, module._embeddings)
        return module

    @property
    def lr(self) -> float:
        return self.optimizer.param_groups[0]["lr"] if self.optimizer else self._embeddings.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._embeddings.lr = check_setting("lr", value)
        if self.optimizer:
            self.optimizer.param_groups[0]["lr"] = value

    def forward(self, batch: Batch) -> torch.Tensor:
        """float32 [B, sum of dims], the features side by side; or [ids, dim] when every pooling is None."""
        resolver = self._embeddings._resolver
        if is_dynamo_compiling():
            return self._handle.lookup(self._recording_anchor(), resolver.batch(batch), True)
        query = resolver.query(batch := resolver.batch(batch))
        resolver.joined_shape(batch, query)
        return self._read(query, batch._weights, True)

    lookup = forward

    def lookup_features(self, batch: Batch) -> dict[str, Any]:
        """For each feature of the batch, [B, dim], or (values, offsets) if it is unpooled. Each has its own B."""
        if is_dynamo_compiling():
            return self._handle.lookup(self._recording_anchor(), self._embeddings._resolver.batch(batch), False)
        query = self._embeddings._query(batch := self._embeddings._resolver.batch(batch))
        return self._embeddings._by_name(batch, query, self._read(query, batch._weights, False))

    def rows(self, table: str | int | Table, ids: Any = None) -> torch.Tensor:
        """A differentiable copy of some rows, or of all. Their gradient joins that of the lookups in the same step."""
        if is_dynamo_compiling():
            return self._handle.rows(self._recording_anchor(), table, ids)
        if ids is None:
            ids = range(self._embeddings.tables[self._embeddings._layout.table_number(table)].rows)
        if getattr(ids, "ndim", 1) == 1:
            return self._read(self._embeddings._resolver.rows_query(table, ids), None, True)
        flat = self.rows(table, ids.reshape(-1))
        return flat.view(*ids.shape, flat.shape[1])

    def read_rows(self, table: str | int | Table, ids: Any) -> torch.Tensor:
        """float32 [len(ids), dim], outside autograd."""
        return torch.as_tensor(self._embeddings.read_rows(table, ids), device=tensor_device(self._embeddings))

    def _recording_anchor(self) -> torch.Tensor | None:
        """The anchor, if a lookup now would give the tables a gradient."""
        anchor = self._parameters["anchor"]
        return (
            anchor if torch.is_grad_enabled() and self._trains and anchor is not None and anchor.requires_grad else None
        )

    def _expect_gradient(self) -> None:
        check_lookup()
        self._ledger.follow(self.anchor)

    def _read(self, query: Query, weights: Array, joined: bool) -> Any:
        if torch._C._is_tracing():
            raise RuntimeError("torch.jit.trace would record this lookup's result as a constant; use torch.compile")
        if torch.is_grad_enabled():
            if (anchor := self._recording_anchor()) is not None:
                self._expect_gradient()
            if anchor is not None or getattr(weights, "requires_grad", False):
                if torch._C._are_functorch_transforms_active():
                    raise RuntimeError(
                        "torch.func cannot transform a lookup that records a gradient; look up outside it"
                    )
                return self._record(anchor, weights, self._ledger, query, joined)
        return self._embeddings._read(query, True, joined, False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Embeddings":
        """`to`, `cuda` and `cpu` take the tables along. A dtype leaves them as they are."""
        here = tensor_device(self._embeddings)
        if (there := fn(torch.empty(0, device=here)).device) != here:
            if self._ledger.pending_bytes():
                raise RuntimeError("the tables have a pending gradient; step or zero it before moving them")
            self._embeddings._move(there)
            self._handle.device = there
        return super()._apply(fn, recurse)

    def stats(self) -> Stats:
        pending_bytes = self._ledger.pending_bytes()
        return dataclasses.replace(self._embeddings.stats(), pending_bytes=pending_bytes)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._ledger.clear()

    def __getattr__(self, name: str) -> Any:
        """Whatever else `hotrow.Embeddings` has."""
        if name.startswith("_") or not hasattr(self.__dict__.get("_embeddings"), name):
            return super().__getattr__(name)
        found = getattr(self._embeddings, name)
        return wraps(found)(partial(self._forward_call, name)) if callable(found) else found

    def _forward_call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        lr = self._embeddings.lr = float(self.lr)
        result = getattr(self._embeddings, name)(*arguments, **options)
        if name in _ENDS_GRADIENTS:
            self._ledger.clear()
        if self._embeddings.lr != lr:
            self.lr = self._embeddings.lr
        return self._around(result) if isinstance(result, collection.Embeddings) else result

    def __enter__(self) -> "Embeddings":
        self._embeddings.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._ledger.clear()
        self._forward_call("__exit__", *exception)

    def extra_repr(self) -> str:
        return "\n".join(f"{table.name}: {table.rows} x {table.dim}" for table in self._embeddings.tables)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._embeddings.lr = float(self.lr)
        destination.update((prefix + key, tensor) for key, tensor in saved_tensors(self._embeddings).items())

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        keys, refusals = load_tensors(self._embeddings, state_dict, prefix)
        missing += sorted(keys - state_dict.keys())
        errors += refusals
        if not refusals:
            self._ledger.clear()
        keys |= spare_keys(self._embeddings, prefix)
        others = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)


@torch.no_grad()
def clip_grad_norm_(
    model: torch.nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_` over a model's dense parameters and tables together. Returns the norm before."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"clip_grad_norm_ takes the model, to find its tables, not a {type(model).__name__}")
    max_norm = as_number("max_norm", max_norm)
    norm_type = math.inf if isinstance(norm_type, str) and norm_type == "inf" else as_number("norm_type", norm_type)
    if not norm_type > 0 or not max_norm >= 0:
        raise ValueError(f"norm_type must be positive and max_norm not negative; they are {norm_type} and {max_norm}")
    ledgers = [module._ledger for module in model.modules() if isinstance(module, Embeddings)]
    grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    norms = [0.0, *(ledger.norm(norm_type) for ledger in ledgers)]
    grads.append(torch.tensor(norms, device=grads[0].device if grads else "cpu"))
    norm = torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite)
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    factor = float((max_norm / (norm + 1e-6)).clamp(max=1.0))
    for ledger in ledgers:
        ledger.scale(factor)
    return norm
