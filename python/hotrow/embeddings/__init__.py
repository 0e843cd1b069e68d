"""The embedding tables. `Embeddings` itself brings the store and the row cache, so hotrow imports it on first use."""

from hotrow.embeddings.batch import Batch
from hotrow.embeddings.bounds import bounds_check_indices
from hotrow.embeddings.hashing import hash_ids
from hotrow.embeddings.optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from hotrow.embeddings.table import Table

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Batch",
    "RowwiseAdagrad",
    "Table",
    "bounds_check_indices",
    "hash_ids",
]
