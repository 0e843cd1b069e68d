"""Attention's options beyond its activation, scale and causal mask."""

from typing import NamedTuple

from hotrow.arrays import Array


class AttentionOptions(NamedTuple):
    """As `hr.jagged_attention` describes them. Operators take the fields one by one, since torch must see each tensor.

    `seed` is an int64 array without axes, or None without dropout.
    """

    kv_offsets: Array | None
    num_targets: Array | None
    position_bias: Array | None
    time_bias: Array | None
    query_times: Array | None
    key_times: Array | None
    seed: Array | None
    window: int | None
    dropout: float
