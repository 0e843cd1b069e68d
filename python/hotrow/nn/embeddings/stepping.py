"""Whether this thread is inside the `step` of one of torch's optimizers that has an anchor among its parameters.

That code applies its own rule to its parameters, so there the anchor must seem to have no gradient and no rows. Its
hooks and its closure are the caller's code, and see both.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


def _running_steps() -> list[int]:
    """The ids of the frames in which torch calls an optimizer's hooks and its step, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    found = []
    while frame:
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer":
            found.append(id(frame))
        frame = frame.f_back
    return found


class Step:
    """One call. No hook tells of a step that raises, so each knows its frame: by id, to keep no tables open."""

    def __init__(self, optimizer: object, pendings: set[int]) -> None:
        self.optimizer_id, self.pendings = id(optimizer), pendings
        self.outer, self.frame_id = _thread.step, _running_steps()[0]
        self.applied: set[int] = set()  # the tables' own optimizers that it has stepped
        self.in_own_code = self.awaits_closure = False
        self.has_zeroed: Callable[[], bool] | None = None  # the dense gradients, since the tables' update
        _thread.step = self

    def and_outer(self) -> Iterator["Step"]:
        """Those of wrappers, and of subclasses that call their parent."""
        yield self
        yield from self.outer.and_outer() if self.outer else ()

    @contextmanager
    def in_closure(self) -> Iterator[None]:
        inner, _thread.step, self.in_own_code = _thread.step, self, False
        try:
            yield
        finally:
            _thread.step, self.in_own_code = inner, True

    def end(self) -> None:
        _thread.step = self.outer


class _Thread(threading.local):
    step: Step | None = None


_thread = _Thread()


def current_step(starting: bool = False) -> Step | None:
    """The frame of a step that is `starting` may have the id of one that raised."""
    if _thread.step:
        running = _running_steps()[starting:]
        while (step := _thread.step) and step.frame_id not in running:
            step.end()
    return _thread.step


def in_optimizer_code(pending: object) -> bool:
    if _thread.step is None or (current := current_step()) is None:
        return False
    return next((step.in_own_code for step in current.and_outer() if id(pending) in step.pendings), False)
