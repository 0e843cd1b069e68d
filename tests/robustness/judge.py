"""Calls an entry point with one odd argument after another, and lists all but right results and clear refusals.

A refusal is clear if it comes from one of hotrow's own `raise` statements, rather than from whatever tripped over the
argument. A result is right if the entry's reference accepts the same arguments and agrees.
"""

import os
import re
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tests.robustness.variants import Variant, layouts, variants_of
from tests.support import assert_near, to_tensor

ROOT = Path(__file__).resolve().parents[2]
# What Python's own functions say of an argument, which is as clear as anything that we could.
CONVENTIONAL = re.compile(
    r"cannot be interpreted as an integer|only integer (scalar arrays|tensors)|object is not iterable"
    r"|os.PathLike object|null (byte|character)|^\[Errno \d+\] "
)


@dataclass(eq=False)
class Entry:
    """`call` and `reference` take the `arguments` by name. The reference gets arrays as float64 or int64 tensors."""

    name: str
    call: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: dict[str, Any]
    more: dict[str, list[Variant]] = field(default_factory=dict)  # for arguments with a structure of their own
    written: tuple[str, ...] = ()  # arguments that the call fills in, and that it may refuse if it cannot
    left_out: tuple[str, ...] = ()  # the beginnings of labels
    applies: Callable[[dict[str, Any]], bool] = bool  # to these arguments
    error: float = 1e-5


class Scene:
    """What the calls act on. By default, nothing."""

    def call(self, entry, arguments):
        return entry.call(**arguments)

    def state(self):
        return None

    def reset(self):
        pass


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def as_kind(value, tensors):
    if not isinstance(value, np.ndarray):
        return value
    return torch.from_numpy(value.copy()) if tensors else value.copy()


def exact(value):
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        value = np.array(value.tolist())
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OU":
        value = to_tensor(value.astype(value.dtype.newbyteorder("=")) if not value.dtype.isnative else value)
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().to_dense().resolve_neg()
    return value.to(torch.complex128 if value.is_complex() else torch.float64 if value.is_floating_point() else int)


def as_meant(name, value):
    """Among ids, None is -1, and outside a tensor a whole float is its integer."""
    if name not in ("ids", "indices", "targets"):
        return exact(value)
    if isinstance(value, list):
        return [-1 if each is None else each for each in value] if list not in map(type, value) else value
    is_whole = isinstance(value, np.ndarray) and value.dtype.kind == "f" and (value % 1 == 0).all()
    return exact(value.astype(int) if is_whole else value)


def assert_agree(actual, expected, error):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_agree(*pair, error)
    elif not isinstance(expected, torch.Tensor):
        assert actual == expected, f"{actual!r} is not {expected!r}"
    elif not expected.is_floating_point():
        assert torch.equal(exact(actual), expected), f"{actual} is not {expected}"
    else:
        finite, wide = expected.isfinite(), exact(actual)
        assert wide.shape == expected.shape, f"the shape is {wide.shape}, not {expected.shape}"
        assert torch.equal(wide.isfinite(), finite), "other elements are finite than in the reference"
        narrow = "16" in str(actual.dtype)
        actual = to_tensor(actual) if narrow else wide.float()
        assert_near(actual[finite], expected[finite].float(), float32_error=error, roundings=4)


@cache
def _statements(file):
    """The first word of the statement that each line of a source file belongs to."""
    words, depth = [""], 0
    for line in Path(file).read_text().splitlines():
        words.append(words[-1] if depth else line.strip().partition(" ")[0])
        code = re.sub(r'"[^"]*"|#.*', "", line)
        depth = max(depth + code.count("(") - code.count(")"), 0)
    return words


def _origin(error):
    """The file and the line that raised it."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return frame.f_code.co_filename, line


@cache
def _is_our_raise(name, line):
    file = ROOT / "pyx/hotrow" / name.rpartition("hotrow/")[2] if name.endswith((".pyx", ".pxd")) else Path(name)
    ours = "hotrow" in file.parts and ROOT / "tests" not in file.parents and file.exists()
    return ours and _statements(file)[line] == "raise"


def _contents(arguments):
    """The bytes of the caller's arrays, where there are few enough to read."""
    arrays = [value for value in arguments.values() if isinstance(value, np.ndarray | torch.Tensor)]
    small = [array for array in arrays if max(array.shape, default=0) < 10**6 and not getattr(array, "is_meta", False)]
    return [(array if isinstance(array, np.ndarray) else exact(array).numpy()).tobytes() for array in small]


def _check(entry, scene, arguments, refusals):
    """Raises AssertionError unless the call behaves."""
    given, state = _contents(arguments), scene.state()
    try:
        result = scene.call(entry, arguments)
    except Exception as error:
        file, line = _origin(error)
        said = f"{type(error).__name__}: {str(error)[:120]} ({os.path.basename(file)}:{line})"
        changed = scene.state() != state or _contents(arguments) != given
        if changed:
            scene.reset()
        assert not changed, f"a refused call changed something; {said}"
        assert isinstance(error, refusals), f"expected {[kind.__name__ for kind in refusals]}, but got {said}"
        assert _is_our_raise(file, line) or CONVENTIONAL.search(str(error)), f"unclear {said}"
        return
    if scene.state() != state:
        scene.reset()
    assert entry.written or _contents(arguments) == given, "the call changed its arguments"
    try:
        expected = entry.reference(**{name: as_meant(name, value) for name, value in arguments.items()})
    except Exception as error:
        raise AssertionError(f"accepted, but the reference says {error!r:.120}") from None
    assert_agree(result, expected, entry.error)


def _cases(entry, tensors, only_arrays):
    random = np.random.default_rng(list(entry.name.encode()))

    def good():
        return {name: as_kind(value, tensors) for name, value in entry.arguments.items()}

    yield "the good arguments", good(), ()
    arrays = [name for name, value in entry.arguments.items() if isinstance(value, np.ndarray)]
    for name, value in good().items():
        if name in arrays or not only_arrays:
            for label, odd, refusals in [*variants_of(name, value, random), *entry.more.get(name, [])]:
                refusals += (ValueError,) if name in entry.written else ()
                yield f"{name} = {label}", good() | {name: odd}, refusals
    for _ in range(8 if len(arrays) > 1 and not entry.written else 0):
        choices = {name: layouts(good()[name]) for name in arrays}
        chosen = {name: each[random.integers(len(each))] for name, each in choices.items()}
        label = ", ".join(f"{name} = {variant.label}" for name, variant in chosen.items())
        yield label, good() | {name: variant.value for name, variant in chosen.items()}, ()


def faults_of(entry, tensors, scene=None, only_arrays=False):
    faults = []
    for label, arguments, refusals in _cases(entry, tensors, only_arrays):
        if label.startswith(entry.left_out) or not entry.applies(arguments):
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _check(entry, scene or Scene(), arguments, refusals)
        except Exception as fault:
            faults.append(f"{entry.name}: {label}: {fault}")
    return faults
