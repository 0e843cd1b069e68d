from typing import final

from hotrow.spec import CachePlan

WAYS: int
SLOT_BYTES: int

def set_and_way(key: int, sets: int, ways: int) -> tuple[int, int]: ...

@final
class Directory:
    def __new__(cls, plan: CachePlan, inherited: bool) -> Directory: ...
