"""What the values of a column become. These rules are the same for every library, and for plain lists."""

import operator
import sys
from decimal import Decimal
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hotrow.cpu.runtime.pool import require_room

Vector: TypeAlias = np.ndarray[Any, Any]
Column: TypeAlias = tuple[Vector, Vector | None]  # the values, and the offsets of their bags if it holds lists


class Text(NamedTuple):
    """An Arrow array of strings or bytes: `size` entries of its buffers, from the entry `first`."""

    size: int
    first: int
    entry_bytes: int  # 4 or 8 for an offset, and 16 for a view
    buffers: list[Any]  # the validity bits or None, the entries, and then the characters


def is_missing(value: Any) -> bool:
    if isinstance(value, (float, np.floating)):
        return bool(value != value)
    if value is None or value is getattr(sys.modules.get("numpy.ma"), "masked", None):
        return True
    pandas = sys.modules.get("pandas")
    return value is getattr(pandas, "NA", None) or value is getattr(pandas, "NaT", None)


def offsets_of(lengths: Vector) -> Vector:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


class Conversion:
    """By default it takes integers, and floats that stand for them. `name` is the argument's, for messages."""

    def __init__(self, name: str, missing: Any = -1) -> None:
        self.name, self.missing = name, missing

    def of_integers(self, values: Vector) -> Vector:
        raise NotImplementedError

    def of_objects(self, values: list[Any]) -> Vector:
        raise NotImplementedError

    def of_text(self, text: Text, codes: Vector | None = None) -> Vector:
        """With `codes`, the text is a dictionary from which they choose, and -1 is missing."""
        raise self.refusal("text")

    def of_other_dtype(self, values: Vector) -> Vector:
        raise self.refusal("text" if values.dtype.kind in "SUT" else values.dtype.name)

    def of_floats(self, values: Vector) -> Vector:
        """pandas keeps integers as floats where some are missing."""
        with np.errstate(invalid="ignore"):
            integers, absent = values.astype(np.int64), np.isnan(values)
        if not (good := (integers == values) & (abs(values) < _first_inexact(values.dtype)) | absent).all():
            self.whole_number(values[good.argmin()])  # which says what is wrong with it
        return self.with_missing(self.of_integers(integers), absent)

    def of_array(self, values: Vector, absent: Vector | None = None) -> Vector:
        """One axis of any dtype. What stands where `absent` is true may be anything."""
        require_room(8 * len(values), self.name)  # a broadcast array can be of any size
        kind = values.dtype.kind
        if kind not in "iuf":
            convert = self.of_other_dtype if kind != "O" else lambda objects: self.of_objects(objects.tolist())
            return convert(values) if absent is None else self.spread(convert(values[~absent]), absent)
        if absent is not None and kind != "i":  # these may be refused for their values
            values = np.where(absent, 0, values)
        converted = self.of_floats(values) if kind == "f" else self.of_integers(values)
        return converted if absent is None else self.with_missing(converted, absent)

    def with_missing(self, values: Vector, absent: Vector) -> Vector:
        if not np.count_nonzero(absent):
            return values
        if self.missing is None:
            raise ValueError(f"{self.name} must have no missing values")
        if self.missing == -1:  # several times faster, as it has no branch
            return values | -absent.view(np.int8)
        wide = np.float32 if values.dtype.kind == "f" else np.int64
        return np.where(absent, wide(self.missing), values)

    def spread(self, present: Vector, absent: Vector) -> Vector:
        """`present` holds the entries that are not `absent`."""
        values = np.zeros(len(absent), present.dtype)
        values[~absent] = present
        return self.with_missing(values, absent)

    def whole_number(self, value: Any) -> int | None:
        """The integer that one object stands for, or None if it is missing."""
        if is_missing(value):
            return None
        if isinstance(value, Decimal) and value.is_finite() and value == value.to_integral_value():
            return int(value)
        if not isinstance(value, (float, np.floating)):
            try:
                return operator.index(value)
            except TypeError:
                raise self.refusal("text" if isinstance(value, (str, bytes)) else type(value).__name__) from None
        if not float(value).is_integer():
            raise TypeError(f"{self.name} has the float {value}, which is not whole; round it to int32 or int64")
        if abs(float(value)) >= _first_inexact(type(value)):
            raise ValueError(
                f"{self.name} has {value} as a {np.dtype(type(value))}, which may have rounded it; keep such "
                "numbers as integers, which pandas does with dtype='Int64' or dtype_backend='pyarrow'"
            )
        return int(value)

    def refusal(self, kind: str) -> TypeError:
        return TypeError(f"{self.name} must be integers, such as int32 or int64, not {kind}")


def _first_inexact(dtype: Any) -> float:
    """From here on, two integers become the same float."""
    return 2.0 ** min(np.finfo(dtype).nmant + 1, 63)


def _as_array(values: list[Any], kinds: str) -> Vector | None:
    """The quick way for a list of plain numbers."""
    try:
        array = np.asarray(values)
    except ValueError:  # some are lists
        return None
    return array if array.dtype.kind in kinds and array.ndim == 1 else None


class ToIds(Conversion):
    """int32 or int64, which may be the column's own memory."""

    def of_integers(self, values: Vector) -> Vector:
        dtype = values.dtype
        if dtype.kind == "i" and dtype.itemsize >= 4:
            return values
        if dtype.itemsize == 8 and len(values):  # or 2**64 - 1 would pass for "no item"
            self._check_fits(int(values.max()))
        return values.astype(np.int64)

    def of_objects(self, values: list[Any]) -> Vector:
        if (array := _as_array(values, "i")) is not None:
            return self.of_integers(array)
        numbers = [value if value is None or type(value) is int else self.whole_number(value) for value in values]
        present = [number for number in numbers if number is not None]
        for extreme in min(present, default=0), max(present, default=0):
            self._check_fits(extreme)
        return self.spread(np.array(present, np.int64), np.array([number is None for number in numbers], bool))

    def whole_number(self, value: Any) -> int | None:
        if isinstance(value, bool):
            raise self.refusal("bool")
        return super().whole_number(value)

    def refusal(self, kind: str) -> TypeError:
        if kind == "text":
            return TypeError(f"{self.name} must be integers; hotrow.hash_ids makes them of text")
        return super().refusal(kind)

    def _check_fits(self, value: int) -> None:
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{self.name} has {value}, which int64 cannot hold; hash such ids with hash_ids")


class ToIntegers(ToIds):
    """Offsets, lengths and times, of which none may be missing. So nothing can have turned them into floats."""

    refusal = Conversion.refusal

    def of_floats(self, values: Vector) -> Vector:
        self.with_missing(values, np.isnan(values))
        raise self.refusal(values.dtype.name)

    def whole_number(self, value: Any) -> int | None:
        if isinstance(value, (float, np.floating)) and not is_missing(value):
            raise self.refusal("float")
        return super().whole_number(value)


class ToFloats(Conversion):
    """A float32 copy of any real numbers, with `missing` for what is. Where that is None, nothing may be."""

    def of_floats(self, values: Vector) -> Vector:
        return values.astype(np.float32)

    of_integers = of_floats

    def of_other_dtype(self, values: Vector) -> Vector:
        return self.of_floats(values) if values.dtype.kind == "b" else super().of_other_dtype(values)

    def of_objects(self, values: list[Any]) -> Vector:
        if (array := _as_array(values, "iuf")) is not None:
            return self.of_floats(array)
        absent = np.array([is_missing(value) for value in values], bool)
        return self.spread(np.array([self._number(value) for value in compress(values, ~absent)], np.float32), absent)

    def _number(self, value: Any) -> float:
        if hasattr(value, "__len__") or np.iscomplexobj(value) or not hasattr(value, "__float__"):
            raise self.refusal(type(value).__name__)
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise ValueError(f"{self.name} has a number that is too large for a float")
        return float(value)

    def refusal(self, kind: str) -> TypeError:
        return TypeError(f"{self.name} must hold real numbers only, not {kind}")
