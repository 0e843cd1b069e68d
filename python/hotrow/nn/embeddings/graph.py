"""Lookups inside a `torch.compile` graph, as operators that do at run time what an eager call does.

A graph carries only tensors and numbers. So a module appears in it as a *key*, a batch as its arrays, and the query
that backward needs as a *receipt*: a tensor whose memory keeps that query alive. Eager calls never come this way.
"""

import itertools
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotrow.backend import tensor_device
from hotrow.devices import beside
from hotrow.nn.embeddings.anchor import Anchor
from hotrow.nn.embeddings.lookup import one_table_queries, rows_for
from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.ops.library import host_operator, shapes_of
from hotrow.spec import UNPOOLED, Query
from hotrow.tables.batch import Batch, given_to_graphs
from hotrow.tables.resolver import feature_offsets

BY_CONTENTS = -1  # a number of rows that only the offsets tell

_by_key: "weakref.WeakValueDictionary[int, PendingGradient]" = weakref.WeakValueDictionary()
_recorded: dict[int, tuple[PendingGradient, Query]] = {}
_numbers = itertools.count()


class Handle:
    """What a graph knows of one module."""

    def __init__(self, anchor: Anchor) -> None:
        pending, self.link = anchor.pending, anchor.link()
        layout = pending.embeddings._layout
        number = int.from_bytes(os.urandom(7), "little")  # so that no other process's graph finds these tables
        _by_key[number] = pending
        self.key = torch.tensor(number, device="cpu")
        self.device = tensor_device(layout.device)
        if pending.table is not None:
            self.dim = layout.tables[pending.table].dim
            return
        self.tables = tuple((table.name, table.rows, table.dim) for table in layout.tables)
        self.features = {
            name: (layout.tables[table].dim, pooling == UNPOOLED) for name, table, pooling in layout.features
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a copy of the module makes its own

    def lookup(self, pending: PendingGradient, batch: Batch, joined: bool) -> Any:
        anchor = self.link if pending.is_recording() else None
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

    def one_table(
        self, pending: PendingGradient, pooling: int, ids: Tensor, offsets: Any, weights: Any, padding: int
    ) -> Tensor:
        anchor = self.link if pending.is_recording() else None
        return _one_table(self.key, anchor, weights, ids, offsets, pooling, padding, self.dim, self.device, True)[1]

    def rows(self, pending: PendingGradient, table: Any, ids: Any) -> Tensor:
        anchor = self.link if pending.is_recording() else None
        if not isinstance(table, int):
            table = [name for name, _, _ in self.tables].index(table if isinstance(table, str) else table.name)
        _, rows, dim = self.tables[table]
        ids = torch.arange(rows) if ids is None else torch.as_tensor(ids)
        return _rows(self.key, anchor, None, ids.reshape(-1), table, dim, self.device, True)[1].view(*ids.shape, dim)


def _tables_for(key: Tensor) -> PendingGradient:
    if (pending := _by_key.get(int(key))) is None:
        raise RuntimeError("this graph looks up an hr.nn.Embeddings that does not exist in this process")
    return pending


def _read(
    pending: PendingGradient, anchor: Tensor | None, query: Query, joined: bool, trained: Any = None
) -> list[Tensor]:
    """A receipt, and then the outputs."""
    if anchor is not None:
        pending.expect()
    outputs = rows_for(pending, query, joined, anchor is not None)
    receipt = np.array([number := next(_numbers)])
    _recorded[number] = pending, trained or query
    weakref.finalize(receipt, _recorded.pop, number)
    return [torch.from_numpy(receipt), *([outputs] if joined else outputs)]


@host_operator(
    "lookup(Tensor key, Tensor? anchor, Tensor? weights, Tensor indices, Tensor offsets, str[]? names, SymInt[] runs, "
    "SymInt[] shapes, SymInt[] bags, Device device, bool joined) -> Tensor[]"
)
def _lookup(key: Tensor, anchor: Any, weights: Any, indices: Tensor, offsets: Tensor, *described: Any) -> list[Tensor]:
    """`runs` holds each name's first bag and number of bags. `shapes` has the outputs' rows and columns, and `bags` the
    unpooled features' numbers of bags: their offsets follow the outputs."""
    names, runs, *_, joined = described
    pending = _tables_for(key)
    resolver = pending.embeddings._resolver
    if (batch := given_to_graphs.get(offsets.data_ptr())) is None:
        batch = Batch(indices, offsets, weights)
        if names is not None:
            batch._bags = dict(zip(names, zip(runs[::2], runs[1::2], strict=True), strict=True))
            if any(not 0 <= first <= first + count < len(offsets) for first, count in batch._bags.values()):
                raise ValueError("a feature's bags lie outside the offsets")
    _, query = pending.embeddings._resolve(batch, joined)
    results = _read(pending, anchor, query, joined)
    if not joined:
        unpooled = [n for n, feature in enumerate(resolver.features_of(batch)) if feature.pooling == UNPOOLED]
        results += [beside(feature_offsets(query, number), results[-1]) for number in unpooled]
    return results


@shapes_of(_lookup)
def _(key: Tensor, anchor: Any, weights: Any, indices: Tensor, offsets: Tensor, *described: Any) -> list[Tensor]:
    *_, shapes, bags, device, _ = described
    results = [key.new_empty(1)]
    for rows, dim in zip(shapes[::2], shapes[1::2], strict=True):
        if isinstance(rows, int) and rows == BY_CONTENTS:
            rows = torch.library.get_ctx().new_dynamic_size()
        results.append(indices.new_empty((rows, dim), dtype=torch.float32, device=device))
    return results + [offsets.new_empty(count + 1, device=device) for count in bags]


@host_operator(
    "rows(Tensor key, Tensor? anchor, Tensor? weights, Tensor ids, SymInt table, SymInt dim, Device device, "
    "bool joined) -> Tensor[]"
)
def _rows(key: Tensor, anchor: Any, weights: None, ids: Tensor, table: int, *_: Any) -> list[Tensor]:
    pending = _tables_for(key)
    return _read(pending, anchor, pending.embeddings._resolver.rows_query(table, ids), True)


@shapes_of(_rows)
def _(key: Tensor, anchor: Any, weights: None, ids: Tensor, *described: Any) -> list[Tensor]:
    _, dim, device, _ = described
    return [key.new_empty(1), ids.new_empty((ids.shape[0], dim), dtype=torch.float32, device=device)]


@host_operator(
    "one_table(Tensor key, Tensor? anchor, Tensor? weights, Tensor ids, Tensor? offsets, SymInt pooling, "
    "SymInt padding, SymInt dim, Device device, bool joined) -> Tensor[]"
)
def _one_table(key: Tensor, anchor: Any, weights: Any, ids: Tensor, offsets: Any, *described: Any) -> list[Tensor]:
    pending, (pooling, padding, *_) = _tables_for(key), described
    query, trained = one_table_queries(pending, pooling, ids, offsets, weights, padding)
    return _read(pending, anchor, query, True, trained)


@shapes_of(_one_table)
def _(key: Tensor, anchor: Any, weights: Any, ids: Tensor, offsets: Any, *described: Any) -> list[Tensor]:
    rows, (*_, dim, device, _) = ids.shape[0] if offsets is None else offsets.shape[0] - 1, described
    return [key.new_empty(1), ids.new_empty((rows, dim), dtype=torch.float32, device=device)]


@host_operator(
    "lookup_backward(Tensor receipt, Tensor? anchor, Tensor? weights, Tensor?[] grads, bool joined, SymInt site) "
    "-> Tensor[]"
)
def _lookup_backward(
    receipt: Tensor,
    anchor: Tensor | None,
    weights: Tensor | None,
    grads: Sequence[Tensor | None],
    joined: bool,
    site: int,
) -> list[Tensor]:
    """The gradients of those of `anchor` and `weights` that are given. No two calls have the same `site`, or the
    compiler would merge equal ones and the tables would get their gradient once."""
    if (call := _recorded.get(int(receipt))) is None:
        raise RuntimeError("a compiled lookup's saved tensors must stay in memory; do not offload them")
    pending, query = call
    if anchor is not None:  # they are kept until the step, and a compiled graph reuses its buffers
        grads = [None if grad is None else grad.clone() for grad in grads]
    if not joined:  # a graph gives zeros for a result that the loss ignores, where eager mode gives none
        grads = [grad if grad is not None and grad.any() else None for grad in grads]
    results = pending.backward(query, joined, grads, anchor is not None, weights is not None)
    given = [(tensor, result) for tensor, result in zip((anchor, weights), results, strict=True) if tensor is not None]
    return [torch.zeros_like(tensor) if result is None or tensor is anchor else result for tensor, result in given]


@shapes_of(_lookup_backward)
def _(receipt: Tensor, anchor: Tensor | None, weights: Tensor | None, *_: Any) -> list[Tensor]:
    return [torch.empty_like(each) for each in (anchor, weights) if each is not None]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    """The three lookups share a gradient, so each begins with a key, an anchor and weights, and ends with `joined`."""
    ctx.set_materialize_grads(False)
    _, anchor, weights, *_, ctx.joined = inputs
    ctx.outputs = sum(each.is_floating_point() for each in output)
    ctx.others = [[] if each == [] else None for each in inputs[3:]]  # torch takes an empty list for one of tensors
    ctx.save_for_backward(output[0], anchor, weights if weights is not None and weights.requires_grad else None)


def _backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    receipt, anchor, weights = ctx.saved_tensors
    grads, results = grads[1 : 1 + ctx.outputs], [None, None]
    if any(grad is not None for grad in grads):
        results = _lookup_backward(receipt, anchor, weights, grads, ctx.joined, next(_numbers))
    return None, None if anchor is None else results[0], None if weights is None else results[-1], *ctx.others


torch.library.register_autograd(_lookup, _backward, setup_context=_save)
torch.library.register_autograd(_rows, _backward, setup_context=_save)
torch.library.register_autograd(_one_table, _backward, setup_context=_save)
