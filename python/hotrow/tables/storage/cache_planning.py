"""Spends `cache_bytes` on lines.

Tables whose records have the same size share a bank of lines, and compete for it by recency. No line is wider than its
row. Between banks, every feature gets the same number of lines, except that a table gets no more than it can fill.
"""

import bisect
import numbers
from collections.abc import Sequence

from hotrow.cpu.cache.directory import SLOT_BYTES, WAYS
from hotrow.cpu.runtime.memory import memory_bytes
from hotrow.cpu.runtime.pool import require_room
from hotrow.spec import BankPlan, CachePlan, Layout

LARGEST_DEFAULT = 1 << 30
MOST_SETS = (1 << 32) - 1
KEYS_IN_BANK = 1 << 64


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


def _banks(layout: Layout) -> list[BankPlan]:
    """Those with the best aligned records come first, since each bank starts where the last one ends."""
    banks: list[BankPlan] = []
    for size, number in sorted((size, number) for number, size in enumerate(layout.record_bytes)):
        rows = layout.tables[number].rows
        if not banks or banks[-1].line_bytes != size or banks[-1].keys + rows > KEYS_IN_BANK:
            banks.append(BankPlan(size))
        banks[-1].first_keys[number] = banks[-1].keys
        banks[-1].keys += rows
    return sorted(banks, key=lambda bank: -(bank.line_bytes & -bank.line_bytes))


def _enough_for(rows: int) -> int:
    """The lines that hold this many consecutive keys without a conflict."""
    return rows if rows <= WAYS else rows + rows // 4 + WAYS


def plan_cache(layout: Layout, budget: int) -> CachePlan:
    banks = _banks(layout)
    demands = [
        [(_enough_for(layout.tables[t].rows), len(layout.tables[t].poolings)) for t in b.first_keys] for b in banks
    ]

    def lines_at(level: int) -> list[int]:
        return [sum(min(most, level * features) for most, features in demand) for demand in demands]

    def cost(lines: Sequence[int]) -> int:
        return sum(count * (bank.line_bytes + SLOT_BYTES) for count, bank in zip(lines, banks, strict=True))

    levels = range(min(budget // SLOT_BYTES, MOST_SETS * WAYS) + 1)
    lines = lines_at(bisect.bisect_right(levels, budget, key=lambda level: cost(lines_at(level))) - 1)
    spare = budget - cost(lines)
    for bank, count in zip(banks, lines, strict=True):
        each = bank.line_bytes + SLOT_BYTES
        _fit(bank, min(count + spare // each, _enough_for(bank.keys)))
        spare += (count - bank.lines) * each
    return CachePlan(banks, cost([bank.lines for bank in banks]))


def affordable_plan(layout: Layout, cache_bytes: int | None) -> CachePlan:
    """Refuses a cache that the host could not hold once it is full. A GPU refuses its own when it is allocated."""
    plan = plan_cache(layout, cache_budget(cache_bytes))
    if layout.device == "cpu":
        require_room(plan.bytes, "the row cache", "lower cache_bytes")
    return plan
