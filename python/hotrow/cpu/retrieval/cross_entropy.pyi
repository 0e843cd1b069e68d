from hotrow.arrays import Array

def linear_cross_entropy(
    x: Array,
    weight: Array,
    bias: Array | None,
    targets: Array,
    scale: float,
    ignore_index: int,
    reduction: str,
    for_x: bool,
    for_weight: bool,
) -> tuple[Array, Array, Array, Array]: ...
def linear_cross_entropy_backward(
    grad: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    targets: Array,
    statistics: Array,
    scale: float,
    ignore_index: int,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Array | None, Array | None]: ...
