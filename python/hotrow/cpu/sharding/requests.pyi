from hotrow.arrays import Array
from hotrow.spec import Groups, Query

def split_query(
    query: Query, groups: Groups, pooled: Array, table_owners: Array, ranks: int, own: int, background: bool
) -> tuple[
    tuple[Array, list[int], list[int]],
    tuple[Array, Array, Array, Array],
    tuple[tuple[Array, Array, Array, Array], Array, Array],
]: ...
