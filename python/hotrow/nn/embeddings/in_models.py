"""Finds the tables in a model."""

import torch

from hotrow.nn.embeddings.anchor import Anchor
from hotrow.nn.embeddings.module import Embeddings
from hotrow.nn.embeddings.optimizer import GroupKey
from hotrow.nn.embeddings.stand_ins import StandIn


def require_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"this takes the model, to find its tables, not a {type(model).__name__}")


def tables_of(model: torch.nn.Module) -> list[Embeddings]:
    """Returns a list of the `hotrow.nn.Embeddings` in a model, including those that `hotrow.optimize` made."""
    require_model(model)
    modules = (module.tables if isinstance(module, StandIn) else module for module in model.modules())
    return list(dict.fromkeys(module for module in modules if isinstance(module, Embeddings)))


def table_parameters(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    """Returns the set of the model's parameters that stand for tables.

    Use it for tools that must leave those alone, such as the `ignored_params` of `fully_shard`.
    """
    require_model(model)
    return {parameter for parameter in model.parameters() if isinstance(parameter, Anchor | GroupKey)}
