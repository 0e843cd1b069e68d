"""The CPU drivers of the dense operators."""

from hotrow.cpu.dense.activation import activation_backward, sum_rows
from hotrow.cpu.dense.interaction import dot_interaction, dot_interaction_backward
from hotrow.cpu.dense.packed import pack_weight
from hotrow.cpu.dense.products import linear, linear_keeping_input, matmul, packed_linear

__all__ = [
    "activation_backward",
    "dot_interaction",
    "dot_interaction_backward",
    "linear",
    "linear_keeping_input",
    "matmul",
    "pack_weight",
    "packed_linear",
    "sum_rows",
]
