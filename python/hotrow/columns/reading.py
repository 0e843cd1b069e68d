"""Finds the values, the missing entries and the bags of a column, and the columns of a data frame."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain, filterfalse
from typing import Any

import numpy as np

from hotrow.columns.conversions import Column, Conversion, Vector, is_missing, offsets_of
from hotrow.cpu.runtime.pool import require_room

_NOT_IN_ARROW = ("Int128", "UInt128", "Object")  # of Polars's types. It would export an object's address as its bytes


def _find_library(kind: type) -> str | None:
    """Whose column or data frame this is. Any other that has Arrow's PyCapsule protocol counts as Arrow's."""
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    if "pandas" in packages and hasattr(kind, "to_numpy") and hasattr(kind, "shape"):
        return "pandas"
    if hasattr(kind, "__arrow_c_array__") or hasattr(kind, "__arrow_c_stream__"):
        return "polars" if "polars" in packages else "arrow"
    return None


_library: Callable[[type], str | None] = cache(_find_library)


@cache
def _arrow() -> Any:
    """Our reader of Arrow's arrays, or None if pyarrow is not installed."""
    return importlib.import_module("hotrow.columns.arrow") if importlib.util.find_spec("pyarrow") else None


def _require_arrow(column: Any) -> Any:
    if _arrow() is None:
        raise ImportError(f"a {type(column).__name__} is read with pyarrow; install it with `pip install pyarrow`")
    return _arrow()


def is_column(value: Any) -> bool:
    """Whether it is of pandas, Polars or Arrow, or an ndarray that can have missing entries or hold lists."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "O" or hasattr(value, "mask")
    return _library(type(value)) is not None


def named_columns(frame: Any) -> list[tuple[Any, Any]] | None:
    """The columns of a data frame, a table or a record batch; None for anything else. A stream is read to its end."""
    library = _library(type(frame))
    if library == "pandas":
        return list(frame.items()) if frame.ndim == 2 else None
    if library == "polars":
        is_frame = isinstance(frame, sys.modules["polars"].DataFrame)
        return [(column.name, column) for column in frame.get_columns()] if is_frame else None
    return None if library is None else _require_arrow(frame).named_columns(frame)


def read_column(column: Any, conversion: Conversion) -> Column:
    """For a list, an ndarray, or what passes `is_column`. The values have an ndarray's shape, or a data frame's."""
    if isinstance(column, (list, tuple, range)):
        return _read_list(column, conversion)
    if isinstance(column, np.ndarray):
        return _read_ndarray(column, conversion)
    library = _library(type(column))
    if library == "arrow":
        column = _require_arrow(column).imported(column)  # once, as a stream can be read only once
    if (columns := named_columns(column)) is not None:
        return _side_by_side([read_column(each, conversion) for _, each in columns], len(column), conversion), None
    if library == "pandas":
        return _read_pandas(column, conversion)
    return _read_polars(column, conversion) if library == "polars" else _arrow().read(column, conversion)


def _read_list(values: Sequence[Any], conversion: Conversion) -> Column:
    """Objects, or bags of them if the first that is not missing is a bag."""
    first = values[0] if values else 0
    if type(first) in (int, float) and first == first:  # the usual case, told quickly
        return conversion.of_objects(list(values)), None
    if not _is_bag(next(filterfalse(is_missing, values), None)):
        return conversion.of_objects(list(values)), None
    bags = [bag if type(bag) is list else _as_bag(bag, conversion) for bag in values]
    offsets = offsets_of(np.fromiter(map(len, bags), np.int64, len(bags)))
    require_room(8 * int(offsets[-1]), conversion.name)
    filled: list[Any] = [bag for bag in bags if len(bag)]
    # NumPy would join integers and floats as floats.
    if filled and all(type(bag) is np.ndarray and bag.dtype == filled[0].dtype for bag in filled):
        return conversion.of_array(np.concatenate(filled)), offsets
    flat = chain.from_iterable(bag.tolist() if hasattr(bag, "tolist") else bag for bag in filled)
    return conversion.of_objects(list(flat)), offsets


def _is_bag(value: Any) -> bool:
    if isinstance(value, (str, bytes, bytearray)):
        return False
    return getattr(value, "ndim", 0) > 0 or isinstance(value, Sequence) or _library(type(value)) is not None


def _as_bag(bag: Any, conversion: Conversion) -> Any:
    if type(bag) is np.ndarray and bag.ndim == 1:
        return bag
    if is_missing(bag):
        return ()
    if not _is_bag(bag):
        raise TypeError(f"{conversion.name} has both lists and single values, such as {bag!r:.40}")
    if getattr(bag, "ndim", 1) != 1:
        raise ValueError(f"each list of {conversion.name} must have one axis, not the shape {list(bag.shape)}")
    return bag.to_pylist() if hasattr(bag, "to_pylist") else bag


def _side_by_side(columns: list[Column], rows: int, conversion: Conversion) -> Vector:
    if any(offsets is not None or values.ndim != 1 for values, offsets in columns):
        raise TypeError(f"{conversion.name} is a data frame with lists in it; pass its columns one at a time")
    return np.stack([values for values, _ in columns], 1) if columns else np.empty((rows, 0), np.int64)


def _read_ndarray(array: Any, conversion: Conversion) -> Column:
    require_room(8 * array.size, conversion.name)  # a broadcast array can be of any size
    if array.dtype.kind == "O" and array.ndim == 1:
        return _read_list(array.tolist(), conversion)
    absent = np.ma.getmaskarray(array).reshape(-1) if hasattr(array, "mask") and not array.dtype.names else None
    return conversion.of_array(np.asarray(array).reshape(-1), absent).reshape(array.shape), None


def _read_pandas(column: Any, conversion: Conversion) -> Column:
    arrays = sys.modules["pandas"].arrays
    if isinstance(column.dtype, np.dtype) and column.dtype.kind not in "mM":
        return _read_ndarray(column.to_numpy(), conversion)
    array = getattr(column, "array", column)
    if isinstance(array, arrays.ArrowExtensionArray):
        return _arrow().read(array.__arrow_array__(), conversion)
    if isinstance(array, arrays.Categorical):
        return _read_categorical(array.codes, array.categories, conversion), None
    if isinstance(array, (arrays.IntegerArray, arrays.FloatingArray, arrays.BooleanArray)):
        return conversion.of_array(array.to_numpy(array.dtype.numpy_dtype, na_value=0), array.isna()), None
    return _read_ndarray(np.asarray(array, None if array.dtype.kind in "iuf" else object), conversion)


def _read_categorical(codes: Vector, categories: Any, conversion: Conversion) -> Vector:
    """Text is converted once for each category. Numbers are chosen first, so that an unused one is not refused."""
    absent = codes < 0
    all_at_once = 0 < len(categories) <= len(codes) and categories.dtype.kind not in "iuf"
    values, offsets = _read_pandas(categories if all_at_once else categories.take(codes[~absent]), conversion)
    if offsets is not None:
        raise conversion.refusal("categories that are lists")
    return conversion.with_missing(values.take(codes), absent) if all_at_once else conversion.spread(values, absent)


def _read_polars(series: Any, conversion: Conversion) -> Column:
    dtype = innermost = series.dtype
    polars = sys.modules["polars"]
    while type(innermost) is polars.List or type(innermost) is polars.Array:
        innermost = innermost.inner
    if type(innermost).__name__ in _NOT_IN_ARROW:
        narrow = series.cast(polars.Int64, strict=False) if dtype.is_integer() else None
        if narrow is None or narrow.null_count() > series.null_count():
            return _read_list(series.to_list(), conversion)
        series = narrow
    if _arrow() is None:  # Polars works without pyarrow, and so must its columns
        return _read_list(series.to_list(), conversion)
    # The protocol copies less than `to_arrow`, but in some releases of Polars 1 it fails on categories.
    has_categories = type(innermost) in (polars.Categorical, polars.Enum)
    return _arrow().read(series.to_arrow() if has_categories else _arrow().imported(series), conversion)
