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
    from hotrow.nn.optimize import optimize as optimize

__version__ = "0.1.0"

__all__ = [
    "empty_cache",
    "get_num_threads",
    "set_num_threads",
]


def __getattr__(name: str) -> Any:
    # What needs torch is imported on first use, so that hosts without torch can import hotrow.
    if name == "nn":
        return importlib.import_module("hotrow.nn")
    if name == "optimize":
        return importlib.import_module("hotrow.nn.optimize").optimize
    raise AttributeError(f"module 'hotrow' has no attribute {name!r}")
