from typing import final

from hotrow.spec import CachePlan

WAYS: int
SLOT_BYTES: int

def set_of(key: int, sets: int) -> int: ...

@final
class Directory:
    def __new__(cls, plan: CachePlan, inherited: bool) -> Directory: ...
