"""The CPU drivers of the jagged operators."""

from hotrow.cpu.jagged.padded import (
    dense_to_jagged,
    jagged_dense_add,
    jagged_dense_mul,
    jagged_padded_product,
    jagged_to_padded_dense,
)
from hotrow.cpu.jagged.select import jagged_index_select, jagged_index_select_backward, lengths_to_offsets
from hotrow.cpu.jagged.softmax import jagged_softmax, jagged_softmax_backward

__all__ = [
    "dense_to_jagged",
    "jagged_dense_add",
    "jagged_dense_mul",
    "jagged_index_select",
    "jagged_index_select_backward",
    "jagged_padded_product",
    "jagged_softmax",
    "jagged_softmax_backward",
    "jagged_to_padded_dense",
    "lengths_to_offsets",
]
