from hotrow.arrays import Array

packed_panel_cols: int

def pack_weight(weight: Array, dtype: str) -> Array: ...
