"""The gradient of max pooling: that of an unpooled feature, with zeros except where an id won its column.

So updates, sums by row and messages between ranks never see a max. All of this goes by the query's features alone.
"""

from collections.abc import Sequence

import numpy as np

from hotrow.arrays import Array, is_tensor, loaded_torch
from hotrow.backend.embeddings import TablesBackend
from hotrow.devices import beside
from hotrow.spec import MAX_POOLED, UNPOOLED, WINNERS, Query, Rows
from hotrow.tables.gradient import Gradient, by_feature
from hotrow.tables.resolver import feature_shape


def has_max(query: Query) -> bool:
    """Only a query of a single feature may pool in another way than its layout does."""
    if len(features := query.features) == 1:
        return features.item(1) == MAX_POOLED
    return query.layout.has_max and MAX_POOLED in features[:, 1].tolist()


def _with_features(query: Query, features: Array) -> Query:
    return Query(query.layout, features, query.indices, query.offsets, query.weights)


def find_winners(backend: TablesBackend, query: Query, like: Array, rows: Rows) -> list[Array]:
    """For each max feature, int32 [bags, dim]: the winner's position among its ids, from 1, or 0 if there is none."""
    features = query.features[query.features[:, 1] == MAX_POOLED]
    features[:, 1] = WINNERS
    found = backend.lookup_rows(_with_features(query, features), like, False, rows)
    return [bits.view(loaded_torch().int32 if is_tensor(bits) else np.int32) for bits in found]


def _scatter(grad: Array, winners: Array, shape: tuple[int, int]) -> Array:
    padded = shape[0] + 1, shape[1]  # the first row takes what nobody won
    if is_tensor(grad):
        return grad.new_zeros(padded).scatter_(0, beside(winners, grad).long(), grad.detach())[1:]
    spread = np.zeros(padded, grad.dtype)
    np.put_along_axis(spread, beside(winners, grad), grad, 0)
    return spread[1:]


def to_winners(query: Query, grads: Sequence[Array], joined: bool, winners: Sequence[Array]) -> Gradient:
    """As `Gradient.of_results`, with each max feature made an unpooled one."""
    values = by_feature(query, grads[0]) if joined else list(grads)
    unpooled = _with_features(query, features := query.features.copy())
    numbers = np.flatnonzero(features[:, 1] == MAX_POOLED).tolist()
    features[numbers, 1], unpooled.groups = UNPOOLED, query.groups
    for number, its_winners in zip(numbers, winners, strict=True):
        if values[number] is not None:
            values[number] = _scatter(values[number], its_winners, feature_shape(unpooled, number))
    return Gradient.of_features(unpooled, values)


def without_max(query: Query, grads: Sequence[Array], joined: bool) -> tuple[Sequence[Array], bool]:
    """`grads` and `joined` for the gradient of the per-sample weights, on which a max does not depend."""
    if not has_max(query):
        return grads, joined
    pairs = zip(by_feature(query, grads[0]) if joined else grads, query.features[:, 1].tolist(), strict=True)
    return [None if pooling == MAX_POOLED else grad for grad, pooling in pairs], False
