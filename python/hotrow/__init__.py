"""Train and serve recommender models whose embedding tables are larger than memory."""

import importlib
from typing import TYPE_CHECKING, Any

from hotrow import old_pickles as old_pickles
from hotrow.cpu.runtime.pool import empty_cache
from hotrow.cpu.runtime.threads import get_num_threads, set_num_threads
from hotrow.launch.reduction_plan import plan_reduction
from hotrow.ops.attention import jagged_attention, jagged_dense_bmm, jagged_jagged_bmm
from hotrow.ops.bounds import bounds_check_indices
from hotrow.ops.dense import GemmPlan, PackedLayers, PackedWeight, dot_interaction, pack_weight, plan_gemm
from hotrow.ops.dense.linear import linear  # from the package, the API reference would take the module of that name
from hotrow.ops.dense.matmul import matmul
from hotrow.ops.dropout import dropout
from hotrow.ops.hashing import hash_ids
from hotrow.ops.jagged import (
    dense_to_jagged,
    jagged_dense_add,
    jagged_dense_mul,
    jagged_index_select,
    jagged_softmax,
    jagged_to_padded_dense,
    lengths_to_offsets,
)
from hotrow.ops.jagged_reduce import jagged_positions, jagged_reduce, jagged_repeat
from hotrow.ops.normalization import layer_norm, rms_norm, softmax
from hotrow.ops.retrieval import gather_dot, linear_cross_entropy, top_k
from hotrow.spec import SGD, Adagrad, Adam, Ftrl, RowwiseAdagrad, Table
from hotrow.tables.batch import Batch

if TYPE_CHECKING:
    from hotrow import nn as nn
    from hotrow.nn.optimize import optimize as optimize
    from hotrow.serving import PackedDLRM
    from hotrow.tables.embeddings import Embeddings

__version__ = "0.2.0"

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Batch",
    "Embeddings",
    "Ftrl",
    "GemmPlan",
    "PackedDLRM",
    "PackedLayers",
    "PackedWeight",
    "RowwiseAdagrad",
    "Table",
    "bounds_check_indices",
    "dense_to_jagged",
    "dot_interaction",
    "dropout",
    "empty_cache",
    "gather_dot",
    "get_num_threads",
    "hash_ids",
    "jagged_attention",
    "jagged_dense_add",
    "jagged_dense_bmm",
    "jagged_dense_mul",
    "jagged_index_select",
    "jagged_jagged_bmm",
    "jagged_positions",
    "jagged_reduce",
    "jagged_repeat",
    "jagged_softmax",
    "jagged_to_padded_dense",
    "layer_norm",
    "lengths_to_offsets",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "pack_weight",
    "plan_gemm",
    "plan_reduction",
    "rms_norm",
    "set_num_threads",
    "softmax",
    "top_k",
]

# Imported on first use: hosts without torch must be able to import hotrow, and loaders' workers need no store.
_ON_FIRST_USE = {
    "Embeddings": "hotrow.tables.embeddings",
    "PackedDLRM": "hotrow.serving",
    "nn": "hotrow.nn",
    "optimize": "hotrow.nn.optimize",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'hotrow' has no attribute {name!r}")
    module = importlib.import_module(_ON_FIRST_USE[name])
    return globals().setdefault(name, module if name == "nn" else getattr(module, name))


def __dir__() -> list[str]:
    # Not the others, which tools that walk this list would import torch for.
    return sorted({*globals(), "Embeddings", "PackedDLRM"})
