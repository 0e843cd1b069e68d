from typing import final

from hotrow.arrays import Array
from hotrow.spec import CachePlan

FEWEST_SAMPLED_SETS: int
INTERVAL_LENGTHS: Array

@final
class Sampler:
    def __new__(cls, plan: CachePlan) -> Sampler: ...
    @property
    def due(self) -> bool: ...
    @property
    def patiences(self) -> list[int]: ...
    def intervals(self) -> tuple[float, list[Array]]: ...
    def fade(self) -> None: ...
