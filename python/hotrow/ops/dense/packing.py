"""Weights laid out ahead of time for inference."""

import sys
from typing import Any

import numpy as np

from hotrow.arrays import Array, check_float, check_ndim, is_tensor
from hotrow.backend import backend_for
from hotrow.cpu.dense.packed import packed_panel_cols

PACKED_DTYPES = ("float32", "bfloat16", "int8")


class PackedWeight:
    """A weight that `pack_weight` has laid out for inference with `linear` or `top_k`.

    It is an immutable snapshot, and threads may share it. A backward pass through it raises RuntimeError.

    Attributes:
        shape (tuple[int, int]): That of the plain weight, `[N, K]`.
        dtype (str): "float32", "bfloat16" or "int8".
    """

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
        """How many bytes of memory the packed weight takes."""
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
    """Copies a weight `[N, K]` into the order that `linear` reads fastest, for inference.

    Later changes to `weight` do not reach the copy.

    Args:
        dtype: "float32" keeps the values. "bfloat16" halves their size. "int8" quarters it: each of the N outputs gets
            a scale, and `linear` quantizes each row of its input as it comes.
    """
    check_float("weight", weight)
    check_ndim("weight", weight, "[N, K]")
    name = packed_dtype_name(dtype)
    n, k = weight.shape
    words = backend_for([weight]).pack_weight(weight.detach() if is_tensor(weight) else weight, name)
    return PackedWeight(words, (n, k), name)
