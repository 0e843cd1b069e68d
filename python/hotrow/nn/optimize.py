"""Swaps a model's layers for hotrow's.

A layer changes its class in place, so its parameters, hooks and `state_dict` keys stay, as does every reference to it.
Only exact classes are touched: a subclass may compute anything.
"""

import sys
from typing import Any, TypeVar

import torch

from hotrow.nn.dropout import Dropout
from hotrow.nn.embeddings.swapping import swap_embeddings
from hotrow.nn.linear import Linear
from hotrow.nn.normalization import LayerNorm, RMSNorm
from hotrow.nn.packed_linear import PackedLinear
from hotrow.nn.sequential import FusedSequential
from hotrow.ops.dense.packing import packed_dtype_name
from hotrow.spec import Optimizer
from hotrow.tables.embeddings import Path

Model = TypeVar("Model", bound=torch.nn.Module)

_REPLACEMENTS = {
    torch.nn.Linear: Linear,
    torch.nn.LayerNorm: LayerNorm,
    torch.nn.RMSNorm: RMSNorm,
    torch.nn.Dropout: Dropout,
    torch.nn.Sequential: FusedSequential,
}


def _replacements() -> dict[Any, Any]:
    if "torchrec.models.dlrm" not in sys.modules:
        return _REPLACEMENTS
    from hotrow.nn import torchrec_layers

    return _REPLACEMENTS | torchrec_layers.REPLACEMENTS


def _can_reproduce(layer: torch.nn.Module) -> bool:
    return "forward" not in vars(layer) and all(
        type(parameter) is torch.nn.Parameter
        and parameter.layout == torch.strided
        and parameter.dtype in (torch.float32, torch.bfloat16, torch.float16)
        for parameter in layer.parameters(recurse=False)
    )


def optimize(
    model: Model,
    *,
    tables: Optimizer | None = None,
    path: Path | None = None,
    cache_bytes: int | None = None,
    init_range: float = 0.01,
    seed: int = 0,
    inference: bool = False,
    dtype: Any = None,
) -> Model:
    """Swaps the layers of a torch model for hotrow's, in place, and returns the model.

    It swaps `Linear`, `LayerNorm`, `RMSNorm` and `Dropout`, but not their subclasses. In a `Sequential`, an activation
    joins the `Linear` before it. The layers keep their parameters, hooks and `state_dict` keys.

    Args:
        tables: One of hotrow's optimizers. If it is given, every `Embedding` and `EmbeddingBag` becomes a table that
            trains by it.
        path: A directory in which to keep those tables, as for `hotrow.Embeddings`. By default they are in memory.
        cache_bytes: The size of their row cache, as for `hotrow.Embeddings`.
        init_range: Embeddings on the meta device have no values to copy. Their rows start uniform between `-init_range`
            and `init_range`.
        seed: The tables' seed, which decides those first values.
        inference: Also freezes the model, puts it in eval mode and packs the weights of its linear layers, as
            `hotrow.pack_weight` does. Weights that change later are packed again.
        dtype: The dtype of the packed weights: "float32", "bfloat16" or "int8". It needs `inference`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module, not {type(model).__name__}")
    if dtype is not None:
        dtype = packed_dtype_name(dtype)
        if not inference:
            raise ValueError("dtype is that of the packed weights, so it needs inference=True")
    if tables is not None:
        if not isinstance(tables, Optimizer):
            raise TypeError(f"tables must be their optimizer, such as hr.Adagrad(0.05), not {type(tables).__name__}")
        swap_embeddings(model, tables, init_range, {"path": path, "cache_bytes": cache_bytes, "seed": seed})
    elif path is not None or cache_bytes is not None:
        raise ValueError("path and cache_bytes are the tables', so they need tables=hr.Adagrad(0.05) or the like")

    replacements = _replacements()
    for layer in model.modules():
        if type(layer) in replacements and _can_reproduce(layer):
            layer.__class__ = replacements[type(layer)]
            if isinstance(layer, Linear):
                layer.activation = None
    if inference:
        for layer in model.eval().requires_grad_(False).modules():
            if type(layer) in (Linear, PackedLinear):
                packed: Any = layer
                packed.__class__, packed.packed_dtype = PackedLinear, dtype
                packed.packed_weight()
    return model
