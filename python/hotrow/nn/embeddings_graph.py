"""Lookups inside a `torch.compile` graph, as operators that do at run time what an eager call does.

A graph carries only tensors and numbers. So a module appears in it as a *key*, a batch as its arrays, and the query
that backward needs as a *ticket*: a tensor whose memory keeps that query alive. Eager calls never come this way.
"""

import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hotrow.embeddings.batch import Batch, given_to_graphs
from hotrow.embeddings.kinds import beside
from hotrow.embeddings.layout import UNPOOLED, Layout
from hotrow.embeddings.query import Query
from hotrow.embeddings.resolver import feature_offsets
from hotrow.nn.embeddings_ledger import as_tensor, tensor_device

if TYPE_CHECKING:
    from hotrow.nn.embeddings import Embeddings

BY_CONTENTS = -1  # a number of rows that only the offsets tell

_modules: "weakref.WeakValueDictionary[int, Embeddings]" = weakref.WeakValueDictionary()
_recorded: dict[int, tuple["Embeddings", Query]] = {}
_numbers = itertools.count()
_shapes_of: Callable[[Any], Callable[[Callable[..., Any]], Any]] = torch.library.register_fake


class Handle:
    """What a graph knows of one module."""

    def __init__(self, module: "Embeddings") -> None:
        layout: Layout = module._embeddings._layout
        number = int.from_bytes(os.urandom(7), "little")  # so that no other process's graph finds these tables
        _modules[number] = module
        self.key = torch.tensor(number, device="cpu")
        self.device = tensor_device(module._embeddings)
        self.tables = tuple((table.name, table.rows, table.dim) for table in layout.tables)
        self.features = {
            name: (layout.tables[table].dim, pooling == UNPOOLED) for name, table, pooling in layout.features
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a copy of the module makes its own

    def lookup(self, anchor: Tensor | None, batch: Batch, joined: bool) -> Any:
        if batch._made_in_graph:
            indices, offsets = torch.as_tensor(batch._indices), torch.as_tensor(batch._offsets)
            weights = None if batch._weights is None else torch.as_tensor(batch._weights)
        else:
            indices, offsets, weights = batch._graph_inputs
        if batch._bags is None:
            names, runs = None, []
            samples = dict.fromkeys(self.features, (len(offsets) - 1) // len(self.features))
        else:
            names, runs = list(batch._bags), [number for run in batch._bags.values() for number in run]
            samples = {name: batch._bags[name][1] for name in self.features if name in batch._bags}
        features = [(name, count, *self.features[name]) for name, count in samples.items()]
        if joined:
            # A batch that does not make one array is refused when the graph runs.
            dims, unpooled = zip(*self.features.values(), strict=True)
            count = features[0][1] if features else 0
            shapes = [len(indices) if names is None else BY_CONTENTS, dims[0]] if unpooled[0] else [count, sum(dims)]
            return _lookup(self.key, anchor, weights, indices, offsets, names, runs, shapes, [], self.device, True)[1]
        shapes = [size for _, count, dim, unpooled in features for size in (BY_CONTENTS if unpooled else count, dim)]
        bags = [count for _, count, _, unpooled in features if unpooled]
        results = _lookup(self.key, anchor, weights, indices, offsets, names, runs, shapes, bags, self.device, False)
        their_offsets = iter(results[1 + len(features) :])
        return {
            name: (output, next(their_offsets)) if unpooled else output
            for (name, _, _, unpooled), output in zip(features, results[1:], strict=False)
        }

    def rows(self, anchor: Tensor | None, table: Any, ids: Any) -> Tensor:
        if not isinstance(table, int):
            table = [name for name, _, _ in self.tables].index(table if isinstance(table, str) else table.name)
        _, rows, dim = self.tables[table]
        ids = torch.arange(rows) if ids is None else torch.as_tensor(ids)
        return _rows(self.key, anchor, ids.reshape(-1), table, dim, self.device)[1].view(*ids.shape, dim)


def _module(key: Tensor) -> "Embeddings":
    if (module := _modules.get(int(key))) is None:
        raise RuntimeError("this graph looks up an hr.nn.Embeddings that does not exist in this process")
    return module


def _read(module: "Embeddings", anchor: Tensor | None, query: Query, joined: bool) -> list[Tensor]:
    """A ticket, and then the outputs."""
    if anchor is not None:
        module._expect_gradient()
    outputs = module._embeddings._read(query, True, joined, anchor is not None)
    ticket = np.array([number := next(_numbers)])
    _recorded[number] = module, query
    weakref.finalize(ticket, _recorded.pop, number)
    return [torch.from_numpy(ticket), *([outputs] if joined else outputs)]


def _operator(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Like `torch.library.custom_op`, whose checks around each call take longer than a small lookup."""
    name, bracket, rest = schema.partition("(")

    def register(function: Callable[..., Any]) -> Any:
        # Replaying a CUDA graph would skip the work on the host.
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
        torch.library.define(f"hotrow::{name}", bracket + rest, tags=tags)
        torch.library.impl(f"hotrow::{name}", "default", function)
        return getattr(torch.ops.hotrow, name).default

    return register


@_operator("snapshot_ids(Tensor indices, Tensor offsets) -> (Tensor, Tensor)")
def _snapshot_ids(indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    batch = Batch(indices, offsets)
    return as_tensor(batch._indices), as_tensor(batch._offsets)


@_shapes_of(_snapshot_ids)
def _(indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    leader = offsets if indices.is_cpu else indices  # both go to the GPU if either is there
    return leader.new_empty(indices.shape, dtype=torch.int64), leader.new_empty(offsets.shape, dtype=torch.int64)


def snapshot_in_graph(indices: Any, offsets: Any) -> tuple[Any, Any]:
    """A batch made in a graph may leave it, so it is checked and holds ndarrays like any other."""
    indices, offsets = _snapshot_ids(torch.as_tensor(indices), torch.as_tensor(offsets))
    return (indices.numpy(), offsets.numpy()) if indices.is_cpu else (indices, offsets)


@_operator(
    "lookup(Tensor key, Tensor? anchor, Tensor? weights, Tensor indices, Tensor offsets, str[]? names, SymInt[] runs, "
    "SymInt[] shapes, SymInt[] bags, Device device, bool joined) -> Tensor[]"
)
def _lookup(key: Tensor, anchor: Any, weights: Any, indices: Tensor, offsets: Tensor, *described: Any) -> list[Tensor]:
    """`runs` holds each name's first bag and number of bags. `shapes` has the outputs' rows and columns, and `bags` the
    unpooled features' numbers of bags: their offsets follow the outputs."""
    names, runs, *_, joined = described
    module = _module(key)
    resolver = module._embeddings._resolver
    if (batch := given_to_graphs.get(offsets.data_ptr())) is None:
        batch = Batch(indices, offsets, weights)
        if names is not None:
            batch._bags = dict(zip(names, zip(runs[::2], runs[1::2], strict=True), strict=True))
            if any(not 0 <= first <= first + count < len(offsets) for first, count in batch._bags.values()):
                raise ValueError("a feature's bags lie outside the offsets")
    query = resolver.query(batch)
    if joined:
        resolver.joined_shape(batch, query)
    results = _read(module, anchor, query, joined)
    if not joined:
        unpooled = [n for n, feature in enumerate(resolver.features_of(batch)) if feature.pooling == UNPOOLED]
        results += [beside(feature_offsets(query, number), results[-1]) for number in unpooled]
    return results


@_shapes_of(_lookup)
def _(key: Tensor, anchor: Any, weights: Any, indices: Tensor, offsets: Tensor, *described: Any) -> list[Tensor]:
    *_, shapes, bags, device, _ = described
    results = [key.new_empty(1)]
    for rows, dim in zip(shapes[::2], shapes[1::2], strict=True):
        if isinstance(rows, int) and rows == BY_CONTENTS:
            rows = torch.library.get_ctx().new_dynamic_size()
        results.append(indices.new_empty((rows, dim), dtype=torch.float32, device=device))
    return results + [offsets.new_empty(count + 1, device=device) for count in bags]


@_operator("rows(Tensor key, Tensor? anchor, Tensor ids, SymInt table, SymInt dim, Device device) -> Tensor[]")
def _rows(key: Tensor, anchor: Tensor | None, ids: Tensor, table: int, dim: int, device: torch.device) -> list[Tensor]:
    module = _module(key)
    return _read(module, anchor, module._embeddings._resolver.rows_query(table, ids), True)


@_shapes_of(_rows)
def _(key: Tensor, anchor: Tensor | None, ids: Tensor, table: int, dim: int, device: torch.device) -> list[Tensor]:
    return [key.new_empty(1), ids.new_empty((ids.shape[0], dim), dtype=torch.float32, device=device)]


@_operator(
    "lookup_backward(Tensor ticket, Tensor? anchor, Tensor? weights, Tensor?[] grads, bool joined, SymInt site) "
    "-> Tensor[]"
)
def _lookup_backward(
    ticket: Tensor,
    anchor: Tensor | None,
    weights: Tensor | None,
    grads: Sequence[Tensor | None],
    joined: bool,
    site: int,
) -> list[Tensor]:
    """The gradients of those of `anchor` and `weights` that are given. No two calls have the same `site`, or the
    compiler would merge equal ones and the tables would get their gradient once."""
    if (call := _recorded.get(int(ticket))) is None:
        raise RuntimeError("a compiled lookup's saved tensors must stay in memory; do not offload them")
    module, query = call
    if anchor is not None:  # the ledger keeps them, and a compiled graph reuses its buffers
        grads = [None if grad is None else grad.clone() for grad in grads]
    results = module._ledger.backward(query, joined, grads, anchor is not None, weights is not None)
    return [result for result in results if result is not None]


@_shapes_of(_lookup_backward)
def _(ticket: Tensor, anchor: Tensor | None, weights: Tensor | None, *_: Any) -> list[Tensor]:
    return [torch.empty_like(each) for each in (anchor, weights) if each is not None]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    weights, ctx.joined = (None, True) if len(inputs) == 6 else (inputs[2], inputs[-1])
    ctx.outputs = sum(each.is_floating_point() for each in output)
    ctx.others = [[None] * len(each) if each == [] else None for each in inputs[3:]]
    ctx.save_for_backward(output[0], inputs[1], weights if weights is not None and weights.requires_grad else None)


def _backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    ticket, anchor, weights = ctx.saved_tensors
    grads, results = grads[1 : 1 + ctx.outputs], [None, None]
    if any(grad is not None for grad in grads):
        results = _lookup_backward(ticket, anchor, weights, grads, ctx.joined, next(_numbers))
    return None, None if anchor is None else results[0], None if weights is None else results[-1], *ctx.others


torch.library.register_autograd(_lookup, _backward, setup_context=_save)
torch.library.register_autograd(_rows, _backward, setup_context=_save)
