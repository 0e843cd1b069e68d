from typing import Any

from hotrow.arrays import Array

def jagged_attention(
    q: Array, k: Array, v: Array, offsets: Array, causal: bool, activation: str, scale: float, *options: Any
) -> tuple[Array, Array]: ...
