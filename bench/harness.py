"""Checks a case, times hotrow and its peers in turn, and prints the ratios."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from bench import limits

Contender = Callable[[Any], Any]

ROUNDS = 5
QUANTILES = {"median": 0.5, "p99": 0.99}
SETTLING_SECONDS = 0.06  # longer than any contender's idle threads spin
ROTATED_BYTES = 96 << 20  # three times a large L3


def rotation(make: Callable[[], Any], bytes_each: int, most: int = 16) -> list[Any]:
    """Several inputs to use in turn, so that a call does not find the last call's input in its cache."""
    return [make() for _ in range(min(max(ROTATED_BYTES // max(bytes_each, 1), 2), most))]


def assert_close(ours: Any, theirs: Any, tolerance: float) -> None:
    """Compares arrays, or sequences of them, relative to the largest expected magnitude."""
    if isinstance(ours, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair, tolerance)
        return
    ours, theirs = torch.as_tensor(ours).detach(), torch.as_tensor(theirs).detach()
    scale = float(theirs.abs().max()) if theirs.numel() else 0.0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale, check_dtype=False)


@dataclass
class Case:
    """Contenders that do the same work on one element of `inputs`.

    Their results on the first input must agree within `tolerance`, unless `check` is given to run instead.
    `work` is what one call needs of the machine's `limit`: operations or bytes.
    """

    inputs: Sequence[Any]
    ours: Contender
    peers: Mapping[str, Contender]
    tolerance: float = 1e-4
    check: Callable[[], None] | None = None
    limit: limits.Limit | None = None
    work: float = 0.0

    def verify(self) -> None:
        if self.check:
            self.check()
            return
        result = self.ours(self.inputs[0])
        for peer in self.peers.values():
            assert_close(result, peer(self.inputs[0]), self.tolerance)


@dataclass
class Comparison:
    """One table of results. `cases` maps labels to builders, so that only one case is in memory at a time.

    With `latency`, calls are timed one by one, and each case gives a result for each of `QUANTILES`.
    Where the peers are only a yardstick, and do other work than hotrow, the results are not `ranked` among the worst.
    Each contender gets `time_fraction` of the usual seconds.
    """

    title: str
    cases: Mapping[str, Callable[[], Case]]
    mean_over_each_peer: bool = False
    latency: bool = False
    ranked: bool = True
    time_fraction: float = 1.0


@dataclass
class Result:
    title: str
    label: str
    ours: float
    peers: dict[str, float] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours


def _time_round(contender: Contender, inputs: Iterator[Any], seconds: float) -> float:
    """Mean seconds for a call. The first call only undoes the previous contender's effect on threads and caches."""
    start = time.perf_counter()
    contender(next(inputs))
    first = time.perf_counter() - start
    if first > 4 * seconds:
        return first
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        burst = 1 if elapsed > calls * 2e-5 or not calls else 20
        for _ in range(burst):
            contender(next(inputs))
        calls += burst
    return elapsed / calls


def wait_for_threads_to_spread(seconds: float = 0.02) -> None:
    """The scheduler may wake a whole team on one core, where each barrier then takes a time slice."""
    if torch.get_num_threads() == 1:
        return
    values = torch.zeros(torch.get_num_threads() << 16)
    deadline, calm_since = time.perf_counter() + 10, time.perf_counter()
    while (start := time.perf_counter()) < min(calm_since + seconds, deadline):
        values.add_(1)
        if time.perf_counter() - start > 2e-3:
            calm_since = time.perf_counter()


def _latency_round(contender: Contender, inputs: Iterator[Any], seconds: float) -> Any:
    """`QUANTILES` of the seconds for a call, over at least a hundred."""
    _time_round(contender, inputs, SETTLING_SECONDS)
    times, end = [], time.perf_counter() + seconds
    while len(times) < 100 or time.perf_counter() < end:
        given, start = next(inputs), time.perf_counter()
        contender(given)
        times.append(time.perf_counter() - start)
    return np.quantile(times, list(QUANTILES.values()))


def measure(case: Case, seconds: float, time_round: Callable[..., Any] = _time_round) -> list[Any]:
    """The median over the rounds, for hotrow and then each peer, spending about `seconds` on each."""
    contenders = [case.ours, *case.peers.values()]
    inputs = itertools.cycle(case.inputs)
    gc.collect()
    wait_for_threads_to_spread()
    rounds = [[time_round(contender, inputs, seconds / ROUNDS) for contender in contenders] for _ in range(ROUNDS)]
    return np.median(rounds, axis=0).tolist()


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:7.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:7.2f} ms"


def _summary(name: str, ratios: Sequence[float]) -> str:
    return f"  against {name}: geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x"


def run(comparison: Comparison, labels: Sequence[str], seconds: float) -> list[Result]:
    print(f"\n{comparison.title}")
    results = []
    width = max(map(len, labels))
    seconds *= comparison.time_fraction
    for label in labels:
        torch.manual_seed(0)
        np.random.seed(0)
        case = comparison.cases[label]()
        case.verify()
        if comparison.latency:
            names = [f"{label:{width}} {name:6}" for name in QUANTILES]
            rows = dict(zip(names, zip(*measure(case, seconds, _latency_round), strict=True), strict=True))
        else:
            rows = {f"{label:{width}}": measure(case, seconds)}
        for name, (ours, *theirs) in rows.items():
            result = Result(comparison.title, " ".join(name.split()), ours, dict(zip(case.peers, theirs, strict=True)))
            columns = [name, f"hotrow {_duration(ours)}"]
            columns += [f"{peer} {_duration(taken)} {taken / ours:6.2f}x" for peer, taken in result.peers.items()]
            if case.limit:
                columns.append(f"{case.work / ours / case.limit.rate():4.0%} of {case.limit.name}")
            print("  " + " | ".join(columns), flush=True)
            results.append(result)
        del case
    results = [result for result in results if result.peers]
    if comparison.mean_over_each_peer:
        for name in dict.fromkeys(name for result in results for name in result.peers):
            print(_summary(name, [result.peers[name] / result.ours for result in results if name in result.peers]))
    elif results:
        print(_summary("the fastest peer", [result.ratio for result in results]))
    return results
