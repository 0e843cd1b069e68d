from hotrow.arrays import Array
from hotrow.spec import Query

def group_by_row(query: Query, background: bool) -> tuple[Array, Array, Array, Array]: ...
