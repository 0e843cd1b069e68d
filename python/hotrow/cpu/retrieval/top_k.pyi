from hotrow.arrays import Array

class BestItems:
    def __new__(
        cls,
        queries: Array,
        k: int,
        exclude_ids: Array | None = None,
        exclude_offsets: Array | None = None,
        id_limit: int = ...,
    ) -> BestItems: ...
    def add(self, items: Array, ids: Array | None = None) -> None: ...
    def add_packed(self, packed: Array, count: int, dtype: str) -> None: ...
    def results(self) -> tuple[Array, Array]: ...

def top_k(
    queries: Array, items: Array, k: int, exclude_ids: Array | None, exclude_offsets: Array | None
) -> tuple[Array, Array]: ...
def packed_top_k(
    queries: Array,
    packed: Array,
    count: int,
    dtype: str,
    k: int,
    exclude_ids: Array | None,
    exclude_offsets: Array | None,
) -> tuple[Array, Array]: ...
