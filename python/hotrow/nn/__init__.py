"""Torch modules. Importing this package imports torch."""

from hotrow.nn.dropout import Dropout
from hotrow.nn.embeddings import (
    Embeddings,
    ShardedEmbeddings,
    attach_tables,
    clip_grad_norm_,
    table_parameters,
    tables_of,
)
from hotrow.nn.linear import Linear
from hotrow.nn.normalization import LayerNorm, RMSNorm

__all__ = [
    "Dropout",
    "Embeddings",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "ShardedEmbeddings",
    "attach_tables",
    "clip_grad_norm_",
    "table_parameters",
    "tables_of",
]
