"""Checks of offsets and ids that are on the device.

A call launches its checks, then its own kernels, which are safe with any contents, and only then waits for the checks.
So bad contents raise from the call that was given them.

There are two cases in which a call does not wait. One that a CUDA graph is capturing cannot. And waiting keeps the host
from running ahead of the device, while a model passes one tensor to every layer, forward and backward; so a tensor that
met the same condition, and has the same version, is not waited for again. It is still checked, because a collective or
a replayed graph can rewrite it without a new version. If such a check fails, the results are NaN, and a later call
raises.
"""

import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hotrow.gpu.device import Report, pinned, runtime
from hotrow.gpu.loader import kernels
from hotrow.torch_compat import version_of

_VERDICT_WORDS = 2  # in a `Verdict` of offsets.cu
_SPAN = struct.Struct("2q")  # one of its `Results`

# A check of offsets.cu, the plain tensors that it takes, and the numbers after those.
Condition = tuple[Callable[..., object], tuple[Tensor, ...], tuple[int, ...]]


def _state(condition: Condition) -> object:
    """What a condition's outcome depends on, or None if torch does not count the changes."""
    check, tensors, numbers = condition
    state: object = check, numbers
    for tensor in tensors:
        if (version := version_of(tensor)) is None:
            return None
        state = state, version, tensor.data_ptr(), tensor.numel()
    return state


class _Known:
    """The tensors that one device has found good, and the verdict of its checks that nobody waits for."""

    def __init__(self) -> None:
        self.tensors: dict[int, tuple[object, weakref.ref[Tensor]]] = {}  # by id
        verdict = pinned(_VERDICT_WORDS, torch.int64).zero_()
        self.verdict, self.address = verdict.numpy().data, verdict.data_ptr()

    def add(self, condition: Condition) -> None:
        if state := _state(condition):
            key = id(tensor := condition[1][0])
            self.tensors[key] = state, weakref.ref(tensor, lambda _: self.tensors.pop(key, None))


_known: defaultdict[int, _Known] = defaultdict(_Known)  # by the device's index


def raise_for_earlier_calls(tensor: Tensor) -> None:
    """Raises, once, if a check that nobody waited for has failed on the device of `tensor`."""
    known = _known[tensor.get_device()]
    if known.verdict[0] and not kernels.is_capturing(tensor):
        runtime().synchronize(tensor.device)  # or checks in flight would report it again
        known.verdict[0] = 0
        known.tensors.clear()
        raise ValueError(
            "an earlier call was given bad offsets or ids, and its results were NaN. It was part of a CUDA graph, "
            "or its tensor was rewritten behind torch's back"
        )


class _Awaited:
    """Checks in flight. Call `wait` once."""

    def __init__(self, conditions: Sequence[Condition], explain: Callable[[], object]) -> None:
        self._explain = explain
        self._report = Report(_VERDICT_WORDS * len(conditions), conditions[0][1][0].device)
        for index, (check, tensors, numbers) in enumerate(conditions):
            check(*tensors, *numbers, self._report.address + 8 * _VERDICT_WORDS * index, b"")
        self._report.seal()

    def wait(self) -> int:
        words = self._report.read()
        if any(words[::_VERDICT_WORDS]):
            self._explain()
            raise ValueError("the offsets or ids changed during the call")
        return words[-1]


def checked_end(conditions: Sequence[Condition], explain: Callable[[], object]) -> int:
    """Waits for the checks, and returns the last entry of the last tensor. `explain` raises their exception."""
    raise_for_earlier_calls(tensor := conditions[0][1][0])
    if kernels.is_capturing(tensor):
        raise RuntimeError(
            "a CUDA graph cannot capture a call whose result's size depends on the offsets; "
            "pass total= where the function takes it, or make the call outside the graph"
        )
    return _Awaited(conditions, explain).wait()


class Checked:
    """A context for the work that relies on some conditions. Put its contiguous results in the list that it gives."""

    __slots__ = ("_awaited", "_conditions", "_known", "_results")

    def __init__(self, conditions: Sequence[Condition], explain: Callable[[], object]) -> None:
        tensor = conditions[0][1][0]
        if (known := _known[tensor.get_device()]).verdict[0]:
            raise_for_earlier_calls(tensor)
        self._conditions, self._known = conditions, known
        self._results: list[Tensor] = []
        self._awaited = None
        for condition in conditions:
            earlier = known.tensors.get(id(condition[1][0]))
            if not earlier or earlier[0] != _state(condition):
                self._awaited = None if kernels.is_capturing(tensor) else _Awaited(conditions, explain)
                break

    def __enter__(self) -> list[Tensor]:
        return self._results

    def __exit__(self, *_: object) -> None:
        if self._awaited:
            self._awaited.wait()
            for condition in self._conditions:
                self._known.add(condition)
        elif self._results:
            spans = b""
            for result in self._results:
                spans += _SPAN.pack(result.data_ptr(), result.nbytes)
            for check, tensors, numbers in self._conditions:
                check(*tensors, *numbers, self._known.address, spans)
