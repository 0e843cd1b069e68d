"""The embedding tables."""

from hotrow.embeddings.batch import Batch
from hotrow.embeddings.bounds import bounds_check_indices
from hotrow.embeddings.collection import Embeddings
from hotrow.embeddings.hashing import hash_ids
from hotrow.embeddings.optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from hotrow.embeddings.table import Table

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Batch",
    "Embeddings",
    "RowwiseAdagrad",
    "Table",
    "bounds_check_indices",
    "hash_ids",
]
