"""What a careless caller passes in place of a good argument, and how each may be refused."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

NEVER = ()  # it must be accepted
BAD_TYPE = (TypeError,)
BAD_VALUE = (ValueError,)
BAD_ID = (IndexError,)
TOO_LARGE = (ValueError, MemoryError)
# No machine has this many bytes, and in 32 bits it is 0.
HUGE = 2**44


class Variant(NamedTuple):
    label: str
    value: Any
    refusals: tuple[type[Exception], ...]


def variants_of(name, good, random):
    """Chosen by the type of the good value."""
    if isinstance(good, bool):  # as everywhere in Python, any truth value does
        return [Variant(repr(value), value, NEVER) for value in (int(good), np.bool_(good))]
    if isinstance(good, np.ndarray | torch.Tensor):
        own = [*layouts(good), *_dtypes(good), *_shapes(good), *_contents(name, good, random), *_other_kinds(good)]
        return [*own, *_other_types(good, BAD_TYPE + BAD_VALUE)]
    if isinstance(good, Path):
        return [*_paths(good), *_other_types(good, (TypeError, OSError))]
    own = _integers(good) if isinstance(good, int) else _numbers(good) if isinstance(good, float) else []
    return [*own, *_other_types(good, BAD_TYPE if own else BAD_TYPE + BAD_VALUE)]


def _other_types(good, refusals):
    others = [None, "text", b"text", 10**6, 2.5, 1j, object(), [], ["text"], [None], [[0], [0, 1], 2], (2.5,), {}]
    others += [{"text": None}, {3: 4}, {"text"}, int, np.float32(2.5), np.array(["a", "b"]), torch.ones(2, 2)]
    for value in others[: -2 if isinstance(good, str) else None]:  # nobody takes an array for a name
        if type(value) is not type(good) or isinstance(good, str | list | tuple | dict):
            extra = BAD_VALUE if value is None or isinstance(value, int | float | np.floating | list) else ()
            extra += BAD_ID if isinstance(value, list) and value == [None] else ()  # it is the id -1
            yield Variant("object()" if type(value) is object else repr(value), value, refusals + extra)


def _integers(good):
    yield Variant("np.int32", np.int32(good), NEVER)
    yield Variant("a float", float(good), BAD_TYPE)
    for value in -1, 0, HUGE + good, -HUGE, 2**63 - 1, 2**63, 2**64 + good, -(2**63), 10**400:
        yield Variant(str(value)[:24], value, TOO_LARGE)
    for value in math.nan, math.inf:
        yield Variant(str(value), value, BAD_TYPE + BAD_VALUE)


def _numbers(good):
    yield Variant("np.float32", np.float32(good), NEVER)
    yield Variant("a tensor", torch.tensor(good), BAD_TYPE)
    for value in 0, -1.0, math.nan, math.inf, -math.inf, 1e300, 10**400:
        yield Variant(str(value)[:24], value, BAD_VALUE)


def _paths(good):
    yield Variant("a string", str(good), NEVER)
    yield Variant("a null byte", f"{good}\0", BAD_VALUE)
    for label, value in {"empty": "", "too long": "x" * 5000, "in a file": "weights.safetensors/x"}.items():
        yield Variant(label, value, (OSError, ValueError))


def layouts(good):
    """The same shape, laid out differently. All but the broadcast one have the same values too."""
    if isinstance(good, torch.Tensor):
        floating = good.is_floating_point()
        arrays = {
            "stepped": torch.stack([good, good], -1)[..., 1],
            "column-major": good.permute(*range(good.ndim)[::-1]).contiguous().permute(*range(good.ndim)[::-1]),
            "lazily negated": torch._neg_view(-good),
        }
        arrays |= {"a Parameter": torch.nn.Parameter(good.clone())} if floating else {"int32": good.int()}
    else:
        floating = good.dtype.kind == "f"
        unaligned = np.zeros(good.nbytes + 1, np.uint8)[1:].view(good.dtype).reshape(good.shape)
        field = np.zeros(good.shape, [("flag", "u1"), ("value", good.dtype)])["value"]
        unaligned[...] = field[...] = good
        arrays = {
            "read-only": np.frombuffer(good.tobytes(), good.dtype).reshape(good.shape),
            "unaligned": unaligned,
            "a field of packed records": field,
            "byte-swapped": good.astype(good.dtype.newbyteorder()),
            "reversed": np.flip(np.flip(good).copy()),
            "stepped": np.stack([good, good], -1)[..., 1],
            "column-major": np.asfortranarray(good),
        }
        arrays |= {} if floating else {"int32": good.astype("i4"), "byte-swapped int32": good.astype(">i4")}
    if floating:
        arrays |= {"broadcast": _broadcast(good[:1], good.shape), "one number": _broadcast(good.max(), good.shape)}
    return [Variant(label, array, NEVER) for label, array in arrays.items()]


def _broadcast(array, shape):
    return array.expand(shape) if isinstance(array, torch.Tensor) else np.broadcast_to(array, shape)


def _dtypes(good):
    names = ["float64", "float32", "float16", "bfloat16", "int64", "int16", "uint8", "uint64", "bool", "complex64"]
    if isinstance(good, torch.Tensor):
        arrays = [good.abs().to(getattr(torch, name)) for name in names]
    else:
        arrays = [(abs(good) % 100).astype(getattr(ml_dtypes, name, name)) for name in [*names, "O", "U8"]]
    # Floats are taken for integers unless they are large enough to have been rounded.
    refusals = BAD_TYPE + (BAD_VALUE if abs(good).max() >= 2**24 else ())
    return [Variant(str(array.dtype), array, refusals) for array in arrays if array.dtype != good.dtype]


def _shapes(good):
    arrays = {"no axes": good.reshape(-1)[:1].reshape(()), "a first axis more": good[None]}
    arrays |= {"a last axis more": good[..., None], "20 axes more": good[(None,) * 20]}
    arrays |= {"an axis fewer": good[0]} if good.ndim > 1 else {}
    for axis, length in enumerate(good.shape):
        before = (slice(None),) * axis
        arrays[f"axis {axis} empty"] = good[(*before, slice(0))]
        arrays[f"axis {axis} of one"] = good[(*before, slice(1))]
        arrays[f"axis {axis} shorter"] = good[(*before, slice(-1))]
        arrays[f"axis {axis} longer"] = good[(*before, [*range(length), -1])]
        shape = (*good.shape[:axis], HUGE + length, *good.shape[axis + 1 :])
        yield Variant(f"axis {axis} huge", _broadcast(good[(*before, slice(1))], shape), TOO_LARGE)
    yield from (Variant(label, array, BAD_VALUE) for label, array in arrays.items())


def _contents(name, good, random):
    if "float" in str(good.dtype):
        values, refusals = [math.nan, math.inf, -math.inf], (FloatingPointError,) if name == "grad" else BAD_VALUE
    else:
        values = [-1, -2, 1000, HUGE + 1, 2**63 - 1, -(2**63)]
        refusals = BAD_ID if name in ("ids", "indices") else BAD_ID + TOO_LARGE
    size = math.prod(good.shape)
    for value in values:
        for position in sorted({0, int(random.integers(size)), size - 1}):
            array = good * 1
            array.reshape(-1)[position] = value
            yield Variant(f"{value} at {position}", array, refusals)


def _other_kinds(good):
    yield Variant("a list", good.tolist(), BAD_TYPE)
    yield Variant("a huge range", range(HUGE), BAD_TYPE + TOO_LARGE)
    if isinstance(good, np.ndarray):
        yield Variant("a tensor", torch.from_numpy(good.copy()), BAD_TYPE)
        yield Variant("a memoryview", memoryview(good.copy()), BAD_TYPE)
        return
    yield Variant("an ndarray", good.numpy().copy(), BAD_TYPE)
    yield Variant("on the meta device", good.to("meta"), BAD_VALUE)
    yield Variant("sparse", good.to_sparse(), BAD_TYPE)
