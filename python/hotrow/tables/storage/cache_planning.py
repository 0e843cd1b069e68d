"""Spends `cache_bytes` on lines.

Tables whose records have the same size share a bank of lines, and compete for it. No line is wider than its row.
Between banks, every feature at first gets the same number of lines, except that a table gets no more than it can fill.
Later plans follow the traffic: see `plan_for_traffic`.
"""

import bisect
import numbers
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hotrow.arrays import Array
from hotrow.cpu.cache.directory import SLOT_BYTES, WAYS
from hotrow.cpu.cache.sampler import FEWEST_SAMPLED_SETS, INTERVAL_LENGTHS, Sampler
from hotrow.cpu.runtime.memory import memory_bytes
from hotrow.cpu.runtime.pool import require_room
from hotrow.spec import BankPlan, CachePlan, Layout

LARGEST_DEFAULT = 1 << 30
MOST_SETS = (1 << 32) - 1
KEYS_IN_BANK = 1 << 64
PORTIONS = 256  # of the budget, in which it moves between banks
USABLE_LINES = 0.8  # sets fill unevenly, so a bank misses about as often as an ideal one with this many of its lines
LEAST_SAVING = 0.1  # of the misses; less could be the error of sampling


def _fit(bank: BankPlan, lines: int) -> None:
    """Gives it up to `lines`. Sets are full width, unless that would waste more than one line in `WAYS`."""
    bank.sets = min(lines // WAYS, MOST_SETS) if lines >= WAYS * WAYS else max(-(-lines // WAYS), 1)
    bank.ways = min(lines // bank.sets, WAYS)


def cache_budget(cache_bytes: int | None) -> int:
    """Checks the argument. The default is an eighth of the memory, up to 1 GiB."""
    if cache_bytes is None:
        return min(memory_bytes() // 8, LARGEST_DEFAULT)
    if isinstance(cache_bytes, bool) or not isinstance(cache_bytes, numbers.Integral):
        raise TypeError(f"cache_bytes must be an integer, such as 2**30, not {cache_bytes!r}")
    if cache_bytes < 0:
        raise ValueError(f"cache_bytes must not be negative, and is {cache_bytes}")
    return int(cache_bytes)


def _misalignment(bank: BankPlan) -> int:
    """Banks with the best aligned records come first, since each starts where the last one ends."""
    return -(bank.line_bytes & -bank.line_bytes)


def _banks(layout: Layout) -> list[BankPlan]:
    banks: list[BankPlan] = []
    for size, number in sorted((size, number) for number, size in enumerate(layout.record_bytes)):
        rows = layout.tables[number].rows
        if not banks or banks[-1].line_bytes != size or banks[-1].keys + rows > KEYS_IN_BANK:
            banks.append(BankPlan(size))
        banks[-1].first_keys[number] = banks[-1].keys
        banks[-1].keys += rows
    return sorted(banks, key=_misalignment)


def _enough_for(rows: int) -> int:
    """The lines that hold this many consecutive keys without a conflict."""
    return rows if rows <= WAYS else rows + rows // 4 + WAYS


def plan_cache(layout: Layout, budget: int) -> CachePlan:
    apart = [BankPlan(size, {number: 0}, layout.tables[number].rows) for number, size in enumerate(layout.record_bytes)]
    apart.sort(key=_misalignment)
    whole = [_enough_for(bank.keys) for bank in apart]
    if layout.device == "cpu" and _cost(apart, whole) <= budget:
        return _plan(apart, whole, budget)  # nothing competes, and a table's rows then span fewer pages
    banks = _banks(layout)
    demands = [
        [(_enough_for(layout.tables[t].rows), len(layout.tables[t].poolings)) for t in b.first_keys] for b in banks
    ]

    def lines_at(level: int) -> list[int]:
        return [sum(min(most, level * features) for most, features in demand) for demand in demands]

    levels = range(min(budget // SLOT_BYTES, MOST_SETS * WAYS) + 1)
    level = bisect.bisect_right(levels, budget, key=lambda level: _cost(banks, lines_at(level))) - 1
    return _plan(banks, lines_at(level), budget)


def _cost(banks: list[BankPlan], lines: Sequence[int]) -> int:
    return sum(count * (bank.line_bytes + SLOT_BYTES) for count, bank in zip(lines, banks, strict=True))


def _plan(banks: list[BankPlan], lines: Sequence[int], budget: int) -> CachePlan:
    """Gives the banks about so many lines, and what is left of the budget to the first that can use it."""
    spare = budget - _cost(banks, lines)
    for bank, count in zip(banks, lines, strict=True):
        each = bank.line_bytes + SLOT_BYTES
        _fit(bank, min(count + spare // each, _enough_for(bank.keys)))
        spare += (count - bank.lines) * each
    return CachePlan(banks, _cost(banks, [bank.lines for bank in banks]), budget)


def _misses_with(lines: Array, uses: Array, batches: float) -> Array:
    """What a bank of each size would have missed, given its uses by interval.

    A bank that keeps each row for t batches misses the uses after longer intervals. Each use then takes up a line for
    its interval or for t, whichever is less, which gives the size of such a bank.
    """
    misses = uses.sum() - uses[:-1].cumsum()
    held = (np.cumsum(uses[:-1] * INTERVAL_LENGTHS) + misses * INTERVAL_LENGTHS) / batches
    return np.interp(USABLE_LINES * lines, [0, *held], [uses.sum(), *misses])


def _best_portions(costs: list[Array]) -> list[int]:
    """Each bank's number of portions, for the least sum of their costs. Those are listed by that number."""
    own = np.arange(PORTIONS + 1)
    others = own[:, None] - own  # by the portions of all banks so far, and then by the last one's
    least, choices = np.zeros(PORTIONS + 1), []
    for cost in costs:
        sums = np.where(others >= 0, least[others] + cost, np.inf)
        least = sums.min(axis=1)
        choices.append(sums.argmin(axis=1))
    portions: list[int] = []
    for choice in reversed(choices):
        portions.insert(0, int(choice[PORTIONS - sum(portions)]))
    return portions


def plan_for_traffic(plan: CachePlan, sampler: Sampler) -> CachePlan | None:
    """A better split of the budget, if there is one that is worth having.

    A new plan starts with an empty cache. So it is adopted only once it would have saved more misses than the cache has
    lines: traffic that keeps changing then costs at most about twice the misses of the best plan for it.
    """
    batches, uses = sampler.intervals()
    sampled = [number for number, its in enumerate(uses) if its is not None]
    lines = [bank.lines for bank in plan.banks]
    fewest = [FEWEST_SAMPLED_SETS * WAYS if its is not None else own for its, own in zip(uses, lines, strict=True)]
    fewest = np.minimum(fewest, lines).tolist()  # a bank that falls silent must still notice when its traffic returns
    portions = np.linspace(0, plan.budget - _cost(plan.banks, fewest), PORTIONS + 1)
    missed = sum(_misses_with(np.array(lines[number]), uses[number], batches) for number in sampled)
    sizes, misses = [], []
    for number in sampled:
        bank = plan.banks[number]
        sizes.append(
            np.minimum(fewest[number] + portions // (bank.line_bytes + SLOT_BYTES), float(_enough_for(bank.keys)))
        )
        misses.append(_misses_with(sizes[-1], uses[number], batches))
    # Between splits that miss about alike, the logarithm picks the most even.
    chosen = _best_portions([its - missed / 1000 * np.log(size) for its, size in zip(misses, sizes, strict=True)])
    saved = missed - sum(its[count] for its, count in zip(misses, chosen, strict=True))
    if saved < LEAST_SAVING * missed:
        sampler.fade()
    elif saved > sum(lines):
        for number, its, count in zip(sampled, sizes, chosen, strict=True):
            lines[number] = int(its[count])
        return _plan([replace(bank) for bank in plan.banks], lines, plan.budget)
    return None


def affordable_plan(layout: Layout, cache_bytes: int | None) -> CachePlan:
    """Refuses a cache that the host could not hold once it is full. A GPU refuses its own when it is allocated."""
    plan = plan_cache(layout, cache_budget(cache_bytes))
    if layout.device == "cpu":
        require_room(plan.bytes, "the row cache", "lower cache_bytes")
    return plan
