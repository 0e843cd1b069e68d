from hotrow.arrays import Array

packed_layout: int

def pack_weight(weight: Array, dtype: str) -> Array: ...
