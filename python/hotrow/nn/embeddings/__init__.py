"""The tables as torch modules."""

from hotrow.nn.embeddings.in_models import attach_tables, clip_grad_norm_, table_parameters, tables_of
from hotrow.nn.embeddings.module import Embeddings
from hotrow.nn.embeddings.sharded import ShardedEmbeddings

__all__ = ["Embeddings", "ShardedEmbeddings", "attach_tables", "clip_grad_norm_", "table_parameters", "tables_of"]
