"""Describes torch's embedding modules as tables, and refuses those that a table would not reproduce."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from hotrow.arrays import check_float, check_mapping
from hotrow.spec import Table
from hotrow.torch_compat import has_forward_hooks, has_gradient_hooks


def _obstacle(module: Any) -> str | None:
    bag = isinstance(module, torch.nn.EmbeddingBag)
    if type(module).forward is not (torch.nn.EmbeddingBag if bag else torch.nn.Embedding).forward:
        return f"{type(module).__name__} has its own forward"
    if "forward" in vars(module) or has_forward_hooks(module):
        return "it has a forward hook or a replaced forward"
    if type(dict(module.named_parameters(recurse=False)).get("weight")) is not torch.nn.Parameter:
        return "its weight is not a plain Parameter"
    if module.weight.is_meta:
        return "its weight is on the meta device, and has no values; describe it with hr.Table"
    if module.max_norm is not None:
        return "max_norm changes rows during a lookup"
    trains = module.weight.requires_grad
    if has_gradient_hooks(module.weight) and trains:
        return "its weight has a hook"
    if module.scale_grad_by_freq and trains:
        return "scale_grad_by_freq is not supported"
    if module.padding_idx is not None and (bag or trains):
        return f'"no item" is the id -1 here; pass that in place of {module.padding_idx}, and set padding_idx to None'
    return None


def _by_name(modules: Any) -> dict[str, Any]:
    if isinstance(modules, Mapping | torch.nn.ModuleDict):
        return dict(modules.items())
    return {str(n): module for n, module in enumerate(modules if isinstance(modules, Iterable) else [modules])}


def describe(modules: Any, features: Mapping[str, Sequence[str]]) -> dict[Table, torch.Tensor]:
    """A table for each distinct weight, named after the first module that has it."""
    named = _by_name(modules)
    check_mapping("features", features, "modules' names to lists of features")
    if unknown := features.keys() - named.keys():
        raise ValueError(f"features names the modules {sorted(unknown)}, but they are {list(named)}")
    found: dict[torch.Tensor, tuple[str, dict[str, str | None]]] = {}
    for name, module in named.items():
        if not isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            raise TypeError(f"module {name!r} must be an nn.Embedding or nn.EmbeddingBag, not {type(module).__name__}")
        if obstacle := _obstacle(module):
            raise ValueError(f"module {name!r} cannot be reproduced: {obstacle}")
        check_float(f"the weight of module {name!r}", module.weight)
        its_features = features.get(name, [name])
        if isinstance(its_features, str | set | frozenset) or not all(isinstance(each, str) for each in its_features):
            raise TypeError(f"the features of module {name!r} must be a list of names, not {its_features!r}")
        poolings = found.setdefault(module.weight, (name, {}))[1]
        poolings.update(dict.fromkeys(its_features, getattr(module, "mode", None)))
    return {
        Table(
            name,
            len(weight),
            weight.shape[1],
            features=poolings,
            dtype=str(weight.dtype),
            trainable=weight.requires_grad,
        ): weight
        for weight, (name, poolings) in found.items()
    }
