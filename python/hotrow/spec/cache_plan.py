"""The shape of a row cache."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass
class BankPlan:
    """The lines for the tables whose records have one size. A row's key is its id plus its table's first key."""

    line_bytes: int
    first_keys: dict[int, int] = field(default_factory=dict)  # by table, rising
    keys: int = 0
    sets: int = 1
    ways: int = 0

    @property
    def lines(self) -> int:
        return self.sets * self.ways


class CachePlan(NamedTuple):
    banks: list[BankPlan]
    bytes: int
    budget: int  # which `bytes` does not pass
