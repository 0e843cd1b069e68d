from hotrow.arrays import Array
from hotrow.embeddings.query import Query

def choose_pooled(query: Query, homes: Array, ranks: int) -> Array: ...
