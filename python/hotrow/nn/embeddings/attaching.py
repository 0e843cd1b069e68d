"""`hotrow.nn.attach_tables`, which adds parameter groups. The hooks in other_optimizers.py then step them."""

import weakref
from typing import Any, TypeVar

import torch

from hotrow.nn.embeddings.anchor import Anchor
from hotrow.nn.embeddings.anchored import REPLACED
from hotrow.nn.embeddings.in_models import tables_of
from hotrow.nn.embeddings.module import Embeddings
from hotrow.nn.embeddings.optimizer import GroupKey, group_tables, scheduled_settings
from hotrow.nn.embeddings.other_optimizers import follow_groups
from hotrow.nn.embeddings.pending import TABLES_KEY

AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)


def attach_tables(optimizer: AnyOptimizer, model: torch.nn.Module) -> AnyOptimizer:
    """Makes a torch optimizer step and clear the model's tables too, and returns that same optimizer.

    The tables still train by their own rules and learning rates. They get parameter groups of their own, so a scheduler
    that you make afterwards changes their rates too.

    Raises:
        ValueError: The optimizer has a scheduler already, or is `LBFGS`, or the model has no tables.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS searches along one direction for all parameters; step emb.optimizer by itself after it")
    if not (sets := tables_of(model)):
        raise ValueError("the model has no tables; call hr.optimize(model, tables=...) first")
    attached = [own for own, _ in follow_groups(optimizer)]
    sets = [tables for tables in sets if tables.optimizer and not tables.read_only]
    new = [tables for tables in sets if tables.optimizer not in attached]
    if new and any("initial_lr" in group for group in optimizer.param_groups):
        raise ValueError("a scheduler has counted this optimizer's groups already; attach the tables before making it")
    for tables in sets:
        named: dict[str, Any] = {
            name: parameter
            for name, parameter in model.named_parameters()
            if isinstance(parameter, Anchor) and parameter.pending.embeddings is tables._embeddings
        }
        if not named:
            raise ValueError(REPLACED)
        own = tables.optimizer
        own.attached_to = weakref.ref(optimizer)
        _leave_groups(optimizer, set(named.values()))
        if own in attached:  # for another part of the model, or the same
            group = own.param_groups[0]
            group["params"] += named.values()
            group.get("param_names", []).extend(named)
        else:
            keys = {key for key in tables.parameters() if isinstance(key, GroupKey)}
            further = [{name: key} for name, key in model.named_parameters() if key in keys]
            _leave_groups(optimizer, keys)
            _add_groups(optimizer, tables, [named, *further])
    follow_groups(optimizer)
    return optimizer


def _add_groups(optimizer: torch.optim.Optimizer, tables: Embeddings, members: list[dict[str, Any]]) -> None:
    """One for each group of the tables' own optimizer. `members` has the parameters of each, by name."""
    own, layout, first = tables.optimizer, tables._embeddings._layout, optimizer.param_groups[0]
    # A wrapper's defaults may lack what the optimizer inside it reads from every group.
    defaults = {key: value for key, value in first.items() if not key.startswith("param")} | optimizer.defaults
    for number, (table, group) in enumerate(zip(group_tables(layout), own.param_groups, strict=True)):
        settings = group.keys() & {"table", *scheduled_settings(layout, table)}
        own.unscheduled[number] = {key: group[key] for key in sorted(settings)} | own.unscheduled[number]
        parameters = list(members[number].items() if "param_names" in first else members[number].values())
        optimizer.add_param_group(defaults | own.unscheduled[number] | {"params": parameters, TABLES_KEY: True})
    optimizer.register_load_state_dict_post_hook(_after_loading)


def _after_loading(optimizer: torch.optim.Optimizer) -> None:
    follow_groups(optimizer)


def _leave_groups(optimizer: torch.optim.Optimizer, parameters: set[Any]) -> None:
    for group in optimizer.param_groups:
        kept = [each not in parameters for each in group["params"]]
        for key in {"params", "param_names"} & group.keys():
            group[key] = [each for each, stays in zip(group[key], kept, strict=True) if stays]
    for parameter in parameters:
        optimizer.state.pop(parameter, None)
