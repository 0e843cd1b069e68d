"""Weights laid out ahead of time for inference."""

import sys
from typing import Any

import numpy as np

from hotrow.arrays import Array, check_float, check_ndim, is_tensor
from hotrow.backend import backend_for
from hotrow.cpu.dense.packed import packed_panel_cols

PACKED_DTYPES = ("float32", "bfloat16", "int8")


class PackedWeight:
    """An immutable snapshot of a weight of `shape` [N, K], made by `pack_weight`. Threads may share it."""

    def __init__(self, words: Array, shape: tuple[int, int], dtype: str, panel_cols: int = packed_panel_cols) -> None:
        if panel_cols != packed_panel_cols:
            raise ValueError(
                "this weight was packed for another instruction set; save the plain weight and pack it here"
            )
        self.shape = shape
        self.dtype = dtype
        self.words = words
        self._words = {isinstance(words, np.ndarray): words}

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

    def words_like(self, x: Array) -> Array:
        """The packed words, as the kind of array that x is. Both kinds share their memory."""
        as_numpy = isinstance(x, np.ndarray)
        if as_numpy not in self._words:
            other = self._words[not as_numpy]
            self._words[as_numpy] = other.numpy() if as_numpy else sys.modules["torch"].from_numpy(other)
        return self._words[as_numpy]

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedWeight, (self.words, self.shape, self.dtype, packed_panel_cols)

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, dtype={self.dtype!r})"


def packed_dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in PACKED_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(repr, PACKED_DTYPES))}, not {dtype!r}")
    return name


def pack_weight(weight: Array, dtype: str = "float32") -> PackedWeight:
    """Copies weight [N, K] into the order that `linear` reads fastest. Later changes to `weight` do not reach it.

    "bfloat16" halves its size. "int8" quarters it: each output channel gets a scale, and `linear` quantizes each row
    of its input as it comes.
    """
    check_float("weight", weight)
    check_ndim("weight", weight, "[N, K]")
    name = packed_dtype_name(dtype)
    n, k = weight.shape
    words = backend_for([weight]).pack_weight(weight.detach() if is_tensor(weight) else weight, name)
    return PackedWeight(words, (n, k), name)
