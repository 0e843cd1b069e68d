"""How the suites of whole models run torch: eager and compiled, in float32 and under bfloat16 autocast.

The harness takes a case's ratio against the faster of the two ways.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from bench.harness import Case, Comparison, Contender

Forward = Callable[..., Any]


class Precision(NamedTuple):
    name: str
    autocasts: bool
    tolerance: float  # between two implementations of one model

    def applied_to(self, forward: Forward) -> Forward:
        return torch.autocast("cpu", torch.bfloat16)(forward) if self.autocasts else forward


FLOAT32, BFLOAT16 = Precision("float32", False, 1e-4), Precision("bfloat16 autocast", True, 0.1)


def eager(forward: Forward) -> Forward:
    return forward


def compiled(forward: Forward) -> Forward:
    """For static shapes, which give the fastest code."""
    return torch.compile(forward, dynamic=False)


def both_ways(
    peer: str, forward: Forward, precision: Precision, step_with: Callable[[Forward], Contender]
) -> dict[str, Contender]:
    """The training steps that `step_with` makes around `forward`, as it is and compiled."""
    torch.compiler.reset()  # or earlier cases would count towards the limit on recompiling, past which torch runs eager
    return {f"{peer}, {way.__name__}": step_with(precision.applied_to(way(forward))) for way in (eager, compiled)}


def warm_up(case: Case, inputs: Sequence[Any]) -> None:
    """So that nothing is compiled, and no cache is filled, while it is timed."""
    for contender in case.ours, *case.peers.values():
        for given in inputs:
            contender(given)


def in_both_precisions(title: str, cases: Mapping[str, Callable[[Precision], Case]]) -> list[Comparison]:
    return [
        Comparison(f"{title}, {precision.name}", {label: partial(build, precision) for label, build in cases.items()})
        for precision in (FLOAT32, BFLOAT16)
    ]
