"""The tables as torch modules."""

from hotrow.nn.embeddings.attaching import attach_tables
from hotrow.nn.embeddings.clipping import clip_grad_norm_
from hotrow.nn.embeddings.in_models import table_parameters, tables_of
from hotrow.nn.embeddings.module import Embeddings
from hotrow.nn.embeddings.sharded import ShardedEmbeddings

__all__ = ["Embeddings", "ShardedEmbeddings", "attach_tables", "clip_grad_norm_", "table_parameters", "tables_of"]
