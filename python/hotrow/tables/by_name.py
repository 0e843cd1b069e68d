"""Results and gradients as users of `lookup_features` see them: in mappings, by feature."""

from collections.abc import Iterable, Mapping

import numpy as np

from hotrow.arrays import Array
from hotrow.devices import beside
from hotrow.spec import UNPOOLED, Query
from hotrow.tables.batch import Batch
from hotrow.tables.gradient import Gradient
from hotrow.tables.resolver import Resolver, check_shape, feature_offsets, feature_shape


def results_by_name(resolver: Resolver, batch: Batch, query: Query, outputs: Iterable[Array]) -> dict[str, Array]:
    named = {}
    for number, (feature, output) in enumerate(zip(resolver.features_of(batch), outputs, strict=True)):
        if feature.pooling == UNPOOLED:
            output = output, beside(feature_offsets(query, number), output)
        named[feature.name] = output
    return named


def given_gradient(resolver: Resolver, batch: Batch, query: Query, grad: Array | Mapping[str, Array]) -> Gradient:
    """From that of what `lookup` returned, or those of some of `lookup_features`' values."""
    if type(grad) is not np.ndarray and isinstance(grad, Mapping):
        return _gradient_by_name(resolver, batch, query, grad)
    check_shape("grad", resolver.reachable("grad", grad), resolver.joined_shape(batch, query))
    return Gradient(query, grad)


def _gradient_by_name(resolver: Resolver, batch: Batch, query: Query, grads: Mapping[str, Array]) -> Gradient:
    names = [feature.name for feature in resolver.features_of(batch)]
    if unknown := grads.keys() - names:
        raise ValueError(f"grad has the features {sorted(unknown, key=str)}, which the batch lacks")
    values = [grad[0] if isinstance(grad, tuple) and grad else grad for grad in map(grads.get, names)]
    for number, value in enumerate(values):
        if value is not None:
            name = f"grad[{names[number]!r}]"
            check_shape(name, resolver.reachable(name, value), feature_shape(query, number))
    return Gradient.of_features(query, values)
