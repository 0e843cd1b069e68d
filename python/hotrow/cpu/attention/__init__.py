"""The CPU drivers of attention and the jagged batched products."""

from hotrow.cpu.attention.backward import jagged_attention_backward
from hotrow.cpu.attention.forward import jagged_attention
from hotrow.cpu.attention.products import jagged_dense_bmm, jagged_jagged_bmm

__all__ = ["jagged_attention", "jagged_attention_backward", "jagged_dense_bmm", "jagged_jagged_bmm"]
