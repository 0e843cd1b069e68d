from hotrow.arrays import Array

def packed_layers(
    inputs: tuple[Array, ...],
    layers: tuple[tuple[Array, int, Array | None, str | None, bool], ...],
    in_features: int,
    dtype: str,
    weight_count: float,
    interact: bool,
) -> Array | None:
    """The inputs side by side, through layers of (packed words, out_features, float32 bias, activation, finite).

    `finite` promises that every weight is, so that inputs which are zero need not be multiplied.
    None unless the inputs are matrices of one floating dtype and height, whose widths add up to `in_features`.
    With `interact` the layers take the first input beside the dot products of all features of its width; that is None
    too unless they are short and float32.
    """
