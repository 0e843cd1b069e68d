"""An eager lookup, as autograd records it."""

from typing import Any

import torch

from hotrow import torch_compat
from hotrow.arrays import Array
from hotrow.devices import copy_of, example_array
from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.spec import MAX_POOLED, UNPOOLED, Query


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Any, weights: Any, call: tuple[PendingGradient, Query, bool], query: Query, rows: Array
    ) -> Any:
        ctx.set_materialize_grads(False)
        pending, _, joined = ctx.call = call
        if rows is not None:
            return rows  # autograd refuses changes in place to an input that is returned
        output = rows_for(pending, query, joined, anchor is not None)
        return output if joined else tuple(output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        pending, query, joined = ctx.call
        return *pending.backward(query, joined, grads, *ctx.needs_input_grad[:2]), None, None, None


_recorded_lookup = torch_compat.native_apply(_Lookup)


def rows_for(pending: PendingGradient, query: Query, joined: bool, recording: bool) -> Any:
    """A single table's gradient joins the others' in a new query, so only max pooling has anything to keep."""
    keep = recording and (pending.table is None or query.features.item(1) == MAX_POOLED)
    return pending.embeddings._storage.lookup(query, example_array(True), joined, keep)


def look_up(
    pending: PendingGradient,
    anchor: Any,
    query: Query,
    weights: Array,
    joined: bool,
    trained: Query | None = None,
    rows: Array = None,
) -> Any:
    """The gradient goes to the rows of `trained`, by default those of the query.

    While that is recorded, `rows` may be the result, which is then not read.
    """
    if torch_compat.is_jit_tracing():
        raise RuntimeError("torch.jit.trace would record this lookup's result as a constant; use torch.compile")
    if recording := pending.is_recording():
        pending.expect()
    elif not (query.trains_weights and torch.is_grad_enabled()):
        return rows_for(pending, query, joined, False)
    if torch_compat.is_transforming():
        raise RuntimeError("torch.func cannot transform a lookup with a gradient; look up outside it")
    return _recorded_lookup(anchor if recording else None, weights, (pending, trained or query, joined), query, rows)


def one_table_queries(
    pending: PendingGradient, pooling: int, ids: Array, offsets: Array, weights: Array, padding: int
) -> tuple[Query, Query]:
    """What one of torch's embedding modules reads, and what it trains.

    A bag leaves out the id `padding`. Unpooled, that row is read but not trained.
    """
    embeddings = pending.embeddings
    try:
        query = embeddings._resolver.torch_query(pending.table or 0, pooling, ids, offsets, weights)
    except Exception as error:
        embeddings._storage.ranks.fail(error)
        raise
    if padding < 0:
        return query, query
    trained = Query(query.layout, query.features, copy_of(query.indices), query.offsets, query.weights)
    trained.indices[trained.indices == padding] = -1
    trained.trains_weights = query.trains_weights
    return query if pooling == UNPOOLED else trained, trained
