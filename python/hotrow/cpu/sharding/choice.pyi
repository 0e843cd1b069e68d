from hotrow.arrays import Array
from hotrow.spec import Query

def choose_pooled(query: Query, homes: Array, ranks: int) -> Array: ...
