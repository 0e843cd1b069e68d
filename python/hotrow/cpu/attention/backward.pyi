from typing import Any

from hotrow.arrays import Array

def jagged_attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array | None,
    statistics: Array,
    offsets: Array,
    causal: bool,
    activation: str,
    scale: float,
) -> tuple[Array, Array, Array]: ...
def jagged_attention_with_options_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array | None,
    statistics: Array,
    offsets: Array,
    causal: bool,
    activation: str,
    scale: float,
    with_biases: bool,
    *options: Any,
) -> tuple[Array, Array, Array, Array | None, Array | None]: ...
