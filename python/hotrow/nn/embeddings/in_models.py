"""Functions of a whole model, which find the tables in it."""

import math
import weakref
from typing import Any, TypeVar

import torch

from hotrow.arrays import as_number
from hotrow.nn.embeddings.anchor import Anchor
from hotrow.nn.embeddings.anchored import REPLACED
from hotrow.nn.embeddings.module import Embeddings
from hotrow.nn.embeddings.optimizer import group_tables, scheduled_settings
from hotrow.nn.embeddings.other_optimizers import follow_groups
from hotrow.nn.embeddings.pending import TABLES_KEY
from hotrow.nn.embeddings.stand_ins import StandIn

AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)


def _require_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"this takes the model, to find its tables, not a {type(model).__name__}")


def tables_of(model: torch.nn.Module) -> list[Embeddings]:
    """Returns a list of the `hotrow.nn.Embeddings` in a model, including those that `hotrow.optimize` made."""
    _require_model(model)
    modules = (module.tables if isinstance(module, StandIn) else module for module in model.modules())
    return list(dict.fromkeys(module for module in modules if isinstance(module, Embeddings)))


def table_parameters(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    """Returns the set of the model's parameters that stand for tables.

    Use it for tools that must leave those alone, such as the `ignored_params` of `fully_shard`.
    """
    _require_model(model)
    anchors = {parameter for parameter in model.parameters() if isinstance(parameter, Anchor)}
    return anchors.union(*(tables.parameters() for tables in model.modules() if isinstance(tables, Embeddings)))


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
        keys = {key for key in tables.parameters() if not isinstance(key, Anchor)}
        further = [{name: key} for name, key in model.named_parameters() if key in keys]
        _leave_groups(optimizer, {*named.values(), *(keys if tables.optimizer not in attached else ())})
        (own := tables.optimizer).attached_to = weakref.ref(optimizer)
        if own in attached:  # for another part of the model, or the same
            group = own.param_groups[0]
            group["params"] += named.values()
            group.get("param_names", []).extend(named)
            continue
        layout, has_names = tables._embeddings._layout, "param_names" in optimizer.param_groups[0]
        # A wrapper's defaults may lack what the optimizer inside it reads from every group.
        others = {key: value for key, value in optimizer.param_groups[0].items() if not key.startswith("param")}
        for number, (table, group) in enumerate(zip(group_tables(layout), own.param_groups, strict=True)):
            settings = group.keys() & {"table", *scheduled_settings(layout, table)}
            own.unscheduled[number] = {key: group[key] for key in sorted(settings)} | own.unscheduled[number]
            its = [named, *further][number]
            parameters = {"params": list(its.items() if has_names else its.values())}
            optimizer.add_param_group(
                others | optimizer.defaults | own.unscheduled[number] | parameters | {TABLES_KEY: True}
            )
        optimizer.register_load_state_dict_post_hook(_follow)
    _follow(optimizer)
    return optimizer


def _follow(optimizer: torch.optim.Optimizer) -> None:
    follow_groups(optimizer)


def _leave_groups(optimizer: torch.optim.Optimizer, anchors: set[Any]) -> None:
    for group in optimizer.param_groups:
        kept = [parameter not in anchors for parameter in group["params"]]
        for key in {"params", "param_names"} & group.keys():
            group[key] = [each for each, stays in zip(group[key], kept, strict=True) if stays]
    for anchor in anchors:
        optimizer.state.pop(anchor, None)


@torch.no_grad()
def clip_grad_norm_(
    model: torch.nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """Clips the gradients of a model and its tables together, and returns their norm before clipping.

    It does what `torch.nn.utils.clip_grad_norm_` does on `model.parameters()`, with the same other arguments. Unlike
    that function, it also works beside FSDP2, and on a rank that ran no backward pass.

    Raises:
        RuntimeError: The norm is not finite, and `error_if_nonfinite` is True.
    """
    _require_model(model)
    max_norm = as_number("max_norm", max_norm)
    norm_type = math.inf if isinstance(norm_type, str) and norm_type == "inf" else as_number("norm_type", norm_type)
    if not norm_type > 0 or not max_norm >= 0:
        raise ValueError(f"norm_type must be positive and max_norm not negative; they are {norm_type} and {max_norm}")
    tables = [parameter.pending for parameter in model.parameters() if isinstance(parameter, Anchor)]
    dense = [parameter for parameter in model.parameters() if not isinstance(parameter, Anchor)]
    grads = [parameter.grad for parameter in dense if parameter.grad is not None]
    spread = [grad for grad in grads if hasattr(grad, "full_tensor")]
    grads = [grad for grad in grads if not hasattr(grad, "full_tensor")]
    norms = [0.0, *(pending.norm(norm_type) for pending in tables)]
    if spread:
        norms.append(float(torch.nn.utils.get_total_norm(spread, norm_type).full_tensor()))  # type: ignore[attr-defined]
    grads.append(torch.tensor(norms, device=grads[0].device if grads else "cpu"))
    norm = torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite)
    for is_spread in False, True:  # torch's lists must be of one kind
        kind = [parameter for parameter in dense if hasattr(parameter, "full_tensor") == is_spread]
        torch.nn.utils.clip_grads_with_norm_(kind, max_norm, norm)
    for pending in tables:
        pending.scale(float((max_norm / (norm + 1e-6)).clamp(max=1.0)))
    return norm
