"""Swaps a model's dense layers for hotrow's.

A layer changes its class in place, so its parameters, hooks and `state_dict` keys stay, as does every reference to it.
Only torch's exact classes are touched: a subclass may compute anything.
"""

from collections import Counter
from itertools import pairwise
from typing import Any, TypeVar

import torch

from hotrow.functional.dense.packing import packed_dtype_name
from hotrow.nn.linear import Linear
from hotrow.nn.normalization import LayerNorm, RMSNorm
from hotrow.nn.packed_linear import PackedLinear

Model = TypeVar("Model", bound=torch.nn.Module)

_REPLACEMENTS = {torch.nn.Linear: Linear, torch.nn.LayerNorm: LayerNorm, torch.nn.RMSNorm: RMSNorm}
_ACTIVATIONS = {torch.nn.ReLU: "relu", torch.nn.GELU: "gelu", torch.nn.SiLU: "silu", torch.nn.Sigmoid: "sigmoid"}


def _can_reproduce(layer: torch.nn.Module) -> bool:
    return "forward" not in vars(layer) and all(
        type(parameter) is torch.nn.Parameter
        and parameter.layout == torch.strided
        and parameter.dtype in (torch.float32, torch.bfloat16, torch.float16)
        for parameter in layer.parameters(recurse=False)
    )


def _is_observed(layer: torch.nn.Module) -> bool:
    """A hook or an override would see the difference that fusing makes."""
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return any(hooks) or "forward" in vars(layer)


def _fuse_activations(sequence: torch.nn.Sequential, uses: Counter[torch.nn.Module]) -> None:
    for position, (layer, following) in enumerate(pairwise(list(sequence))):
        if (
            type(layer) in (Linear, PackedLinear)
            and layer.activation is None
            and uses[layer] == 1
            and type(following) in _ACTIVATIONS
            and getattr(following, "approximate", "none") == "none"
            and not (_is_observed(layer) or _is_observed(following))
        ):
            layer.activation = _ACTIVATIONS[type(following)]
            sequence[position + 1] = torch.nn.Identity()  # keeps the later layers' keys


def optimize(model: Model, *, inference: bool = False, dtype: Any = None) -> Model:
    """Makes the model's Linear, LayerNorm and RMSNorm layers hotrow's, in place, and returns the model.

    In a Sequential, an activation joins the Linear before it. `inference` also freezes the model, puts it in eval mode
    and packs the weights, as `dtype` ("float32", "bfloat16" or "int8") if given. Weights that change are packed again.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module, not {type(model).__name__}")
    if dtype is not None:
        dtype = packed_dtype_name(dtype)
        if not inference:
            raise ValueError("dtype is that of the packed weights, so it needs inference=True")

    for layer in model.modules():
        if type(layer) in _REPLACEMENTS and _can_reproduce(layer):
            layer.__class__ = _REPLACEMENTS[type(layer)]
            if isinstance(layer, Linear):
                layer.activation = None
    uses = Counter(child for parent in model.modules() for child in parent._modules.values() if child is not None)
    for sequence in list(model.modules()):
        if type(sequence) is torch.nn.Sequential and "forward" not in vars(sequence):
            _fuse_activations(sequence, uses)
    if inference:
        for layer in model.eval().requires_grad_(False).modules():
            # Pruning and weight_norm compute the weight anew for each call, and leave no parameter of that name.
            if type(layer) in (Linear, PackedLinear) and "weight" in layer._parameters:
                packed: Any = layer
                packed.__class__, packed.packed_dtype = PackedLinear, dtype
                if not packed.weight.is_meta:
                    packed.packed_weight()
    return model
