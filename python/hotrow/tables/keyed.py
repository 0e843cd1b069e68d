"""TorchRec's `KeyedJaggedTensor` as a batch. It is known by its methods, so TorchRec is never imported."""

import weakref
from collections.abc import Container
from typing import Any

import numpy as np

from hotrow.arrays import is_compiling
from hotrow.devices import to_host
from hotrow.ops.jagged import lengths_to_offsets
from hotrow.tables.batch import Batch

# What each one held when it was last seen, so that a lookup finds the query that `prefetch` made.
_last_seen: "weakref.WeakKeyDictionary[Any, tuple[dict[str, tuple[int, int]], Batch]]" = weakref.WeakKeyDictionary()


def _same_arrays(batch: Batch, other: Batch) -> bool:
    pairs = (batch._indices, other._indices), (batch._offsets, other._offsets), (batch._weights, other._weights)
    equal = all(np.array_equal(to_host(one), to_host(two)) for one, two in pairs)
    return equal and batch._trains_weights() == other._trains_weights()


def as_batch(given: Any, names: Container[str]) -> Batch:
    """A `Batch` as it is, or a copy of a KeyedJaggedTensor, whose keys outside `names` are ignored as in TorchRec."""
    if isinstance(given, Batch):
        return given
    if not hasattr(given, "stride_per_key"):
        raise TypeError(
            f"expected a hotrow.Batch or a KeyedJaggedTensor, not {type(given).__name__}; see Batch and Batch.from_dict"
        )
    if given.inverse_indices_or_none() is not None:
        raise ValueError("a KeyedJaggedTensor with inverse_indices is not supported; leave them out, and index results")
    offsets = given.offsets_or_none()
    offsets = lengths_to_offsets(given.lengths()) if offsets is None else offsets
    batch = Batch(given.values(), offsets, given.weights_or_none())
    bags, first = {}, 0
    for key, count in zip(given.keys(), given.stride_per_key(), strict=True):
        if key in bags or count < 0:
            raise ValueError(f"the KeyedJaggedTensor has the key {key!r} twice, or with a negative stride")
        bags[key] = first, count
        first += count
    if first != len(offsets) - 1:
        raise ValueError(f"the KeyedJaggedTensor has {len(offsets) - 1} bags, but its strides add up to {first}")
    batch._bags = {key: run for key, run in bags.items() if key in names}
    if not is_compiling():
        # Unlike a batch it can change, so only equal contents may share queries.
        earlier_bags, earlier = _last_seen.get(given, (None, batch))
        if earlier_bags == bags and _same_arrays(batch, earlier):
            batch._queries = earlier._queries
        _last_seen[given] = bags, batch
    return batch
