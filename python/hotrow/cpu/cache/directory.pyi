from hotrow.embeddings.cache_plan import CachePlan

WAYS: int
SLOT_BYTES: int

def set_of(key: int, sets: int) -> int: ...

class Directory:
    def __init__(self, plan: CachePlan, inherited: bool) -> None: ...
