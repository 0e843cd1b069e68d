"""The ids of a batch, copied and with their offsets checked, but not yet matched to any tables."""

import math
import sys
import weakref
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from hotrow.arrays import (
    Array,
    as_floats,
    as_indices,
    check_float,
    check_mapping,
    check_strided,
    is_compiling,
    is_tensor,
    require_room_for_ids,
)
from hotrow.backend import CPU, cuda_backend
from hotrow.cpu.embeddings.batches import are_host_indices, join_features, snapshot_few
from hotrow.devices import concatenate, copy_of, detached
from hotrow.ops.ids import snapshot_ids

_NO_VALUES = np.empty(0, np.int64)

# Those that went into a compiled graph, by the address of their offsets. Their queries hold the locks of a prefetch.
given_to_graphs: "weakref.WeakValueDictionary[int, Batch]" = weakref.WeakValueDictionary()


def _copy_weights(weights: Any, count: int) -> Array:
    """A float32 copy of the same kind, which autograd follows."""
    check_float("weights", weights := as_floats("weights", weights))
    check_strided("weights", weights)
    if weights.shape != (count,):
        raise ValueError(
            f"weights must have one entry for each of the {count} ids, not the shape {list(weights.shape)}"
        )
    return weights.float().clone() if is_tensor(weights) else weights.astype(np.float32)


def _flatten(given: Any) -> tuple[Array, Array, Array]:
    """One feature's ids, offsets and weights, from any of the forms that `Batch.from_dict` takes."""
    if isinstance(given, tuple):
        if len(given) not in (2, 3):
            raise ValueError("a tuple must be (values, offsets) or (values, offsets, weights); pass ids in a list")
        values, offsets = _snapshot(given[0], given[1], is_compiling())
        return values, offsets, _copy_weights(given[2], len(values)) if len(given) == 3 else None
    if isinstance(given, list) and given and (isinstance(given[0], Sequence) or np.ndim(given[0]) > 0):
        if isinstance(given[0], str | bytes):
            raise TypeError("ids must be integers; hotrow.hash_ids makes them of text")
        values = list(chain.from_iterable(bag.tolist() if hasattr(bag, "tolist") else bag for bag in given))
        return as_indices("ids", values), np.cumsum([0, *map(len, given)]), None
    width = given.shape[1] if (isinstance(given, np.ndarray) or is_tensor(given)) and given.ndim == 2 else None
    check_strided("ids", given)
    require_room_for_ids("the ids", math.prod(getattr(given, "shape", ())))
    values = detached(as_indices("ids", given if width is None else given.reshape(-1)))
    return values, np.arange(len(given) + 1) * (1 if width is None else width), None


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
    """Bags of ids. It copies what it is given, so the caller's buffers are free as soon as it is made.

    With B samples, the bag of feature f and sample b is `indices[offsets[f * B + b] : offsets[f * B + b + 1]]`, and the
    features are in table order. `weights` scales each id's row. The id -1 means "no item".
    Lookups give tensors if the batch was made of tensors, and ndarrays otherwise.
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
        self._weights = None if weights is None else _copy_weights(weights, len(self._indices))
        self._from_tensors = few is None and is_tensor(indices)
        self._bags: dict[str, tuple[int, int]] | None = None  # by name: a feature's first bag and number of bags
        self._queries: dict[Any, Any] = {}  # by layout

    @classmethod
    def from_dict(cls, features: Mapping[str, Any]) -> "Batch":
        """Features by name, in any order. Each is one id for each sample, a list of ids for each sample (or a
        two-dimensional array of them), or a tuple `(values, offsets)` or `(values, offsets, weights)`.
        """
        check_mapping("features", features, "names to ids")
        if is_compiling() or (joined := join_features(features) or _join_on_device(features)) is None:
            return cls._from_any_dict(features)
        batch = cls.__new__(cls)
        batch._indices, batch._offsets, batch._bags, batch._from_tensors = joined
        batch._weights, batch._queries, batch._made_in_graph = None, {}, False
        return batch

    @classmethod
    def _from_any_dict(cls, features: Mapping[str, Any]) -> "Batch":
        values, offsets, weights, bags = [], [np.zeros(1, np.int64)], [], {}
        first_bag = first_position = 0
        for name, given in features.items():
            if not isinstance(name, str):
                raise TypeError(f"a feature's name must be a string, not {name!r}")
            try:
                its_values, its_offsets, its_weights = _flatten(given)
            except (TypeError, ValueError) as error:
                raise type(error)(f"feature {name!r}: {error}") from None
            bags[name] = first_bag, len(its_offsets) - 1
            values.append(its_values)
            offsets.append(its_offsets[1:] + first_position)
            weights.append(its_weights)
            first_bag += len(its_offsets) - 1
            first_position += len(its_values)
        batch = cls(concatenate([_NO_VALUES, *values]), concatenate(offsets))
        if any(part is not None for part in weights):
            pairs = zip(values, weights, strict=True)
            batch._weights = concatenate([np.ones(len(v), np.float32) if w is None else w for v, w in pairs])
        batch._from_tensors = any(
            is_tensor(given[0] if isinstance(given, tuple | list) and given else given) for given in features.values()
        )
        batch._bags = bags
        return batch

    @property
    def indices(self) -> Array:
        """A copy of the ids."""
        return self._in_kind(copy_of(self._indices))

    @property
    def offsets(self) -> Array:
        """A copy of the offsets."""
        return self._in_kind(copy_of(self._offsets))

    @property
    def weights(self) -> Array:
        """A copy of the weights, or None."""
        return None if self._weights is None else _copy_weights(self._weights, len(self._indices))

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
