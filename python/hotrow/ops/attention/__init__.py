"""Attention and the batched products, over jagged sequences."""

from hotrow.ops.attention.fused import jagged_attention
from hotrow.ops.attention.products import jagged_dense_bmm, jagged_jagged_bmm

__all__ = ["jagged_attention", "jagged_dense_bmm", "jagged_jagged_bmm"]
