"""The ids of a batch, copied and with their offsets checked, but not yet matched to any tables."""

import sys
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotrow.arrays import (
    Array,
    is_compiling,
    is_tensor,
)
from hotrow.backend import CPU, cuda_backend
from hotrow.cpu.embeddings.batches import are_host_indices, join_features, snapshot_few
from hotrow.devices import concatenate, copy_of, detached
from hotrow.ops.ids import snapshot_ids
from hotrow.tables.features import (
    copy_weights,
    features_of_frame,
    in_feature,
    join_weights,
    read_features,
    with_offsets,
)

_NO_VALUES = np.empty(0, np.int64)

# Those that went into a compiled graph, by the address of their offsets. Their queries hold the locks of a prefetch.
given_to_graphs: "weakref.WeakValueDictionary[int, Batch]" = weakref.WeakValueDictionary()


def _join_any(features: Mapping[str, Any]) -> tuple[Array, Array, dict[str, tuple[int, int]]]:
    """As `join_features`, on any device or in a graph, and with an error that names what is wrong."""
    values, offsets, bags = [_NO_VALUES], [np.zeros(1, np.int64)], {}
    first_bag = first_position = 0
    for name, feature in features.items():
        try:
            if isinstance(feature, tuple):
                its_values, its_offsets = _snapshot(feature[0], feature[1], is_compiling())
            else:
                its_values, its_offsets = with_offsets(feature)
        except (TypeError, ValueError) as error:
            raise in_feature(name, error) from None
        bags[name] = first_bag, len(its_offsets) - 1
        values.append(detached(its_values))
        offsets.append(its_offsets[1:] + first_position)
        first_bag += len(its_offsets) - 1
        first_position += len(its_values)
    return concatenate(values), concatenate(offsets), bags


def _is_of_tensors(feature: Any) -> bool:
    first = feature[0] if isinstance(feature, (tuple, list)) and feature else feature
    return type(first) is not np.ndarray and is_tensor(first)


def _snapshot(indices: Any, offsets: Any, in_graph: bool) -> tuple[Array, Array]:
    if in_graph:
        from hotrow.ops.ids_in_graph import snapshot_in_graph

        return snapshot_in_graph(indices, offsets)
    return CPU.snapshot_ids(indices, offsets) if are_host_indices(indices, offsets) else snapshot_ids(indices, offsets)


def _join_on_device(features: Mapping[str, Any]) -> Any:
    first: Any = next(iter(features.values()), None)
    first = first[0] if type(first) is tuple and first else first
    return cuda_backend().join_features(features, first.device) if getattr(first, "is_cuda", False) else None


class _GraphInputs(dict["Batch", Any]):
    """A batch's ids, offsets and weights as tensors, made when a graph first asks, so that eager calls pay nothing.

    `torch.compile` runs a property whose getter is built in, as a dict's is, and takes the result as inputs.
    """

    def __missing__(self, batch: Any) -> Any:
        if not hasattr(batch, "_tensors"):
            torch = sys.modules["torch"]
            with torch.inference_mode(False):  # or the graph would depend on the mode of the first lookup
                arrays = batch._indices, batch._offsets, batch._weights
                batch._tensors = tuple(torch.from_numpy(a) if isinstance(a, np.ndarray) else a for a in arrays)
            given_to_graphs[batch._tensors[1].data_ptr()] = batch
        return batch._tensors


class Batch:
    """The ids that some samples look up: a list of ids, called a bag, for each feature and sample.

    `Batch.from_dict` is the easiest way to make one. The constructor takes all features joined in flat arrays, as
    FBGEMM does. A batch is an immutable copy, so you may reuse your buffers as soon as it is made. Lookups give tensors
    if the batch was made of tensors, and NumPy arrays otherwise.

    Args:
        indices: The ids of all bags: first every sample's bag of the first feature, then those of the second, and so
            on. The features are in the order of the tables. The id -1 means "no item".
        offsets: Where each bag starts, and where the last one ends. With B samples, the bag of feature f and sample b
            is `indices[offsets[f * B + b] : offsets[f * B + b + 1]]`.
        weights: A number for each id, by which a lookup multiplies its row.
    """

    __slots__ = (
        "__weakref__",
        "_bags",
        "_from_tensors",
        "_indices",
        "_made_in_graph",
        "_offsets",
        "_queries",
        "_tensors",
        "_weights",
    )
    _graph_inputs: Any = property(_GraphInputs().__getitem__)

    def __init__(self, indices: Any, offsets: Any, weights: Any = None) -> None:
        self._made_in_graph = is_compiling()
        few = None if self._made_in_graph else snapshot_few(indices, offsets)
        self._indices, self._offsets = few or _snapshot(indices, offsets, self._made_in_graph)
        self._weights = None if weights is None else copy_weights(weights, self._indices, self._offsets)
        self._from_tensors = few is None and is_tensor(indices)
        self._bags: dict[str, tuple[int, int]] | None = None  # by name: a feature's first bag and number of bags
        self._queries: dict[Any, Any] = {}  # by layout

    @classmethod
    def from_dict(cls, features: Any) -> "Batch":
        """Makes a batch from features that are given by name, in any order.

        `features` is a mapping, a data frame or an Arrow table. Each feature has one of these forms:

        - One id for each sample.
        - A list of ids for each sample, or a two-dimensional array of them.
        - A tuple `(values, offsets)`, with the ids of all samples in `values`.
        - A tuple `(values, offsets, weights)`, with a weight for each id. If `values` has one of the first two forms,
          `offsets` is None.

        Any part may be a column of a data frame. There a missing id counts as -1, and a missing list as empty.

        Examples:
            >>> hr.Batch.from_dict({"user": [7, 9], "basket": [[1, 2, 3], []]})
            <Batch: 5 ids in 4 bags of ['user', 'basket']>
        """
        if type(features) is not dict and not isinstance(features, Mapping):
            features = features_of_frame(features)
        if is_compiling() or (joined := join_features(features) or _join_on_device(features)) is None:
            return cls._from_any_dict(features)
        return cls._from_joined(*joined)

    @classmethod
    def _from_joined(cls, indices: Array, offsets: Array, bags: Any, from_tensors: bool) -> "Batch":
        batch = cls.__new__(cls)
        batch._indices, batch._offsets, batch._bags, batch._from_tensors = indices, offsets, bags, from_tensors
        batch._weights, batch._queries, batch._made_in_graph = None, {}, False
        return batch

    @classmethod
    def _from_any_dict(cls, features: Mapping[str, Any]) -> "Batch":
        read = read_features(features)
        ids = {name: feature[:2] if isinstance(feature, tuple) else feature for name, feature in read.items()}
        if not is_compiling() and (joined := join_features(ids)):
            batch = cls._from_joined(*joined)
        else:
            indices, offsets, bags = _join_any(ids)
            batch = cls(indices, offsets)
            batch._bags = bags
        batch._weights, batch._from_tensors = join_weights(read), any(map(_is_of_tensors, features.values()))
        return batch

    @property
    def indices(self) -> Array:
        """A copy of the ids of all bags, in one flat array."""
        return self._in_kind(copy_of(self._indices))

    @property
    def offsets(self) -> Array:
        """A copy of the offsets, which say where each bag starts in `indices` and where the last one ends."""
        return self._in_kind(copy_of(self._offsets))

    @property
    def weights(self) -> Array:
        """A copy of the weight of each id, or None if the batch has no weights."""
        return None if self._weights is None else copy_of(self._weights)

    def _trains_weights(self) -> bool:
        return self._weights is not None and getattr(self._weights, "requires_grad", False)

    def _in_kind(self, array: Array) -> Array:
        return sys.modules["torch"].as_tensor(array) if self._from_tensors else array

    def __getstate__(self) -> tuple[Any, ...]:
        return self._indices, self._offsets, self._weights, self._from_tensors, self._bags

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Batch.__init__(self, *state[:3])
        self._from_tensors, self._bags = state[3:]

    def __repr__(self) -> str:
        features = f" of {list(self._bags)}" if self._bags else ""
        return f"<Batch: {len(self._indices):,} ids in {len(self._offsets) - 1:,} bags{features}>"
