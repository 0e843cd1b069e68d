"""Whether this thread is inside the `step` of one of torch's optimizers.

That code applies its own rule to its parameters, so there an anchor must seem to have no gradient and no rows. Its
hooks and its closure are the caller's code, and see both.
"""

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from torch.optim import Optimizer


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


class Step:
    """One call. No hook tells of a step that raises, so each knows the frame that it runs in."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.outer = current_step()  # a wrapper's, or a subclass's
        self.optimizer_id = id(optimizer)
        self.frame = next(frame for frame in _frames() if frame.f_globals.get("__name__") == "torch.optim.optimizer")
        self.applied: set[int] = self.outer.applied if self.outer else set()  # the tables that have had their update
        self.in_own_code = False
        _thread.step = self

    def end(self) -> None:
        _thread.step = self.outer
        del self.frame  # which holds this step's hook, and the optimizer


class _Thread(threading.local):
    step: Step | None = None


_thread = _Thread()


def current_step() -> Step | None:
    while (step := _thread.step) and step.frame not in _frames():
        step.end()
    return step


def in_optimizer_code() -> bool:
    return _thread.step is not None and (step := current_step()) is not None and step.in_own_code
