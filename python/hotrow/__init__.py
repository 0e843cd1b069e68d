"""Train and serve recommender models whose embedding tables are larger than memory."""

import importlib
from typing import TYPE_CHECKING, Any

from hotrow.cpu.runtime.pool import empty_cache
from hotrow.cpu.runtime.threads import get_num_threads, set_num_threads
from hotrow.embeddings import *
from hotrow.functional.attention import *
from hotrow.functional.dense import *
from hotrow.functional.jagged import *
from hotrow.functional.normalization import *
from hotrow.functional.reduction_plan import *

if TYPE_CHECKING:
    from hotrow import nn as nn
    from hotrow.embeddings.collection import Embeddings as Embeddings
    from hotrow.nn.optimize import optimize as optimize

__version__ = "0.1.0"

__all__ = [
    "empty_cache",
    "get_num_threads",
    "set_num_threads",
]

# Imported on first use: hosts without torch must be able to import hotrow, and loaders' workers need no store.
_ON_FIRST_USE = {"Embeddings": "hotrow.embeddings.collection", "nn": "hotrow.nn", "optimize": "hotrow.nn.optimize"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'hotrow' has no attribute {name!r}")
    module = importlib.import_module(_ON_FIRST_USE[name])
    return globals().setdefault(name, module if name == "nn" else getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), "Embeddings"})  # not the others, which tools that walk this list would import torch for
