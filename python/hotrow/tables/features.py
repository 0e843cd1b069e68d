"""The forms in which `Batch.from_dict` takes features and their weights, brought to arrays."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotrow.arrays import Array, check_float, check_strided, dtype_name, is_compiling, is_tensor
from hotrow.coercion import Bags, as_indices, as_integers, read_ids, require_room_for_ids
from hotrow.columns import ToFloats, is_column, named_columns, read_column
from hotrow.cpu.embeddings.batches import are_host_indices
from hotrow.devices import concatenate, to_host


def features_of_frame(frame: Any) -> Mapping[str, Any]:
    if (columns := named_columns(frame)) is None:
        raise TypeError(f"features must be a mapping from names to ids, or a data frame, not {type(frame).__name__}")
    if len(features := dict(columns)) < len(columns):
        repeated, _ = Counter(name for name, _ in columns).most_common()[0]
        raise ValueError(f"the data frame has two columns named {repeated!r}")
    return features


def in_feature(name: Any, error: Exception) -> Exception:
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"feature {name!r}: {error}")


def read_features(features: Mapping[str, Any]) -> dict[str, Any]:
    """Each as an array of ids, or as a tuple of ids, offsets and perhaps weights. The last two are still unchecked."""
    read, doubtful = {}, {}
    for name, given in features.items():
        if not isinstance(name, str):
            raise TypeError(f"a feature's name must be a string, not {name!r}")
        try:
            if isinstance(given, list) and _fits_a_tuple(given):
                if len(given) == 2 or not _is_float_array(given[2]):
                    doubtful[name] = given
                given = tuple(given)
            read[name] = _read_feature(given)
        except (TypeError, ValueError) as error:
            raise in_feature(name, error) from None
    if doubtful:
        samples = {_count_samples(feature) for name, feature in read.items() if name not in doubtful}
        for name, given in doubtful.items():
            if not _is_tuple(name, len(given), _count_samples(read[name]), samples):
                read[name] = _read_feature(given)
    return read


def _count_samples(feature: Any) -> int:
    return len(feature[1]) - 1 if isinstance(feature, tuple) else len(feature)


def _read_feature(given: Any) -> Any:
    if not isinstance(given, tuple):
        ids, offsets = read_ids("ids", given)
        if ids.ndim not in (1, 2):
            raise ValueError(f"ids must have one axis or two, not the shape {list(ids.shape)}")
        return ids if offsets is None else (ids, offsets)
    if len(given) not in (2, 3):
        raise ValueError("a tuple must be (values, offsets) or (values, offsets, weights); pass ids in a list")
    if given[1] is None and len(given) == 3 and (isinstance(given[0], Bags) or not isinstance(given[0], tuple)):
        ids, weights = _read_feature(given[0]), given[2]
        return *(ids if isinstance(ids, tuple) else with_offsets(ids)), weights
    if is_compiling() or are_host_indices(given[0], given[1]):  # a graph's own operator checks them
        return given
    values, offsets = read_ids("indices", given[0])
    if offsets is not None:
        raise ValueError("lists of ids need no offsets; with weights, pass (ids, None, weights)")
    return as_indices("indices", values), as_integers("offsets", given[1]), *given[2:]


def with_offsets(ids: Array) -> tuple[Array, Array]:
    """For an id for each sample, or a row of them."""
    check_strided("ids", ids)
    require_room_for_ids("the ids", max(math.prod(ids.shape), len(ids)))
    return ids.reshape(-1), np.arange(len(ids) + 1) * (ids.shape[1] if ids.ndim == 2 else 1)


def _is_array(part: Any) -> bool:
    return isinstance(part, np.ndarray) or is_tensor(part)


def _is_float_array(part: Any) -> bool:
    return _is_array(part) and "float" in dtype_name("ids", part)


def _is_vector(part: Any) -> bool:
    """Of an array or a column. A stream has no length, and must not be read on trial."""
    if _is_array(part):
        return bool(part.ndim == 1)
    return not is_compiling() and is_column(part) and hasattr(part, "__len__") and getattr(part, "ndim", 1) == 1


def _fits_a_tuple(given: list[Any]) -> bool:
    """Whether it can be (values, offsets) or (values, offsets, weights), which a `DataLoader` turns into a list."""
    if len(given) not in (2, 3) or not _is_vector(given[0]):
        return False
    if len(given) == 3:
        if not _is_vector(given[2]) or (_is_array(given[2]) and not _is_float_array(given[2])):
            return False
        if not _is_array(given[2]) and len(given[2]) != len(given[0]):
            return False
        if given[1] is None:  # pandas gives all the bags of a column as floats if one has a gap
            return not _is_float_array(given[0])
    if not _is_vector(given[1]) or not len(given[1]):
        return False
    try:
        offsets = to_host(as_integers("offsets", given[1]))
    except (TypeError, ValueError):
        return False
    return bool(offsets[0] == 0 and offsets[-1] == len(given[0]) and (offsets[1:] >= offsets[:-1]).all())


def _is_tuple(name: str, parts: int, bags_of_tuple: int, samples_of_others: set[int]) -> bool:
    """The arrays of a list are also bags. Only the number of samples can tell which the caller means."""
    if bags_of_tuple == parts or samples_of_others not in ({parts}, {bags_of_tuple}):
        count, form = ("two", "(values, offsets)") if parts == 2 else ("three", "(values, offsets, weights)")
        raise ValueError(
            f"feature {name!r} is a list of {count} arrays, which could be {count} bags, or {form} that a "
            "DataLoader made into a list. For that, pass tuple(feature), or have the dataset yield a named tuple. "
            "For bags, pass lists of Python integers"
        )
    return samples_of_others == {bags_of_tuple}


def join_weights(features: Mapping[str, Any]) -> Array | None:
    """Those of `read_features`, whose offsets have been checked. A feature without any gets ones."""
    if not any(isinstance(feature, tuple) and len(feature) == 3 for feature in features.values()):
        return None
    parts = []
    for name, feature in features.items():
        if not isinstance(feature, tuple) or len(feature) == 2:
            count = len(feature[0]) if isinstance(feature, tuple) else math.prod(feature.shape)
            parts.append(np.ones(count, np.float32))
            continue
        try:
            parts.append(copy_weights(feature[2], *feature[:2]))
        except (TypeError, ValueError) as error:
            raise in_feature(name, error) from None
    return concatenate(parts)


def copy_weights(weights: Any, ids: Array, offsets: Array) -> Array:
    """A float32 copy of the same kind, which autograd follows."""
    if not isinstance(weights, np.ndarray) and is_tensor(weights):
        check_strided("weights", weights)
    elif isinstance(weights, (list, tuple)) or (not is_compiling() and is_column(weights)):
        return _read_weights(weights, ids, offsets)
    check_float("weights", weights)
    weights = _one_for_each_id(weights, ids, offsets)
    return weights.astype(np.float32) if isinstance(weights, np.ndarray) else weights.float().clone()


def _one_for_each_id(weights: Array, ids: Array, offsets: Array) -> Array:
    if weights.shape == (len(ids),):
        return weights
    if weights.shape[:-1] == (len(offsets) - 1,) and (offsets[1:] - offsets[:-1] == weights.shape[1]).all():
        return weights.reshape(-1)
    raise ValueError(f"weights must have one entry for each of the {len(ids)} ids, not the shape {list(weights.shape)}")


def _read_weights(given: Any, ids: Array, offsets: Array) -> Array:
    weights, its_offsets = read_column(given, ToFloats("weights", np.nan))
    if its_offsets is not None and not np.array_equal(its_offsets, to_host(offsets)):
        raise ValueError("the lists of weights must have the lengths of the bags of ids")
    weights = _one_for_each_id(weights, ids, offsets)
    if np.count_nonzero(absent := np.isnan(weights)):
        if (needed := absent & (to_host(ids) != -1)).any():
            raise ValueError(f"weights[{needed.argmax()}] is missing, but its id is not")
        weights[absent] = 1
    return weights
