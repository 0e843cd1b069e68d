from hotrow.arrays import Array
from hotrow.spec import Query

def choose_pooled(query: Query, table_owners: Array, ranks: int) -> Array: ...
