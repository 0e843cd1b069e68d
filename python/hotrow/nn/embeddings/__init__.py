"""The tables as torch modules."""

from hotrow.nn.embeddings.clipping import clip_grad_norm_
from hotrow.nn.embeddings.module import Embeddings
from hotrow.nn.embeddings.sharded import ShardedEmbeddings

__all__ = ["Embeddings", "ShardedEmbeddings", "clip_grad_norm_"]
