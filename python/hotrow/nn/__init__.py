"""Torch modules. Importing this package imports torch."""

from hotrow.nn import library as library  # registers the operators
from hotrow.nn.embeddings import Embeddings, clip_grad_norm_
from hotrow.nn.linear import Linear
from hotrow.nn.normalization import LayerNorm, RMSNorm
from hotrow.nn.sharded import ShardedEmbeddings

__all__ = ["Embeddings", "LayerNorm", "Linear", "RMSNorm", "ShardedEmbeddings", "clip_grad_norm_"]
