"""Turns a model's `nn.Embedding` and `nn.EmbeddingBag` modules into stand-ins over one set of tables."""

import warnings
from typing import Any

import torch

from hotrow.nn.embeddings.anchor import Anchor, store_weights
from hotrow.nn.embeddings.ddp import has_other_ranks
from hotrow.nn.embeddings.module import Embeddings
from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.nn.embeddings.sharded import ShardedEmbeddings
from hotrow.nn.embeddings.stand_ins import Embedding, EmbeddingBag, StandIn
from hotrow.spec import Optimizer, Table
from hotrow.tables.io.commits import on_all_rows
from hotrow.torch_compat import has_gradient_hooks

_STAND_INS: dict[type, type] = {torch.nn.Embedding: Embedding, torch.nn.EmbeddingBag: EmbeddingBag}
Holder = tuple[str, Any, str]  # a module's name, the module, and what it calls the parameter


def _obstacle(module: Any) -> str | None:
    if type(module) not in _STAND_INS:
        return f"it is a {type(module).__name__}, which may compute anything"
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if "forward" in vars(module) or type(weight) is not torch.nn.Parameter:
        return "its forward or its weight has been replaced"
    if weight.dtype not in (torch.float32, torch.bfloat16, torch.float16) or not weight.numel():
        return f"its weight is {weight.dtype} {list(weight.shape)}"
    if has_gradient_hooks(weight):
        return "its weight has a hook"
    if module.max_norm is not None or module.scale_grad_by_freq:
        return "it has max_norm or scale_grad_by_freq"
    return None


def _is_embedding_weight(module: Any, attribute: str) -> bool:
    return type(module) in _STAND_INS and attribute == "weight"


def _swappable(model: torch.nn.Module, in_memory: bool) -> dict[torch.Tensor, list[Holder]]:
    """By weight, every module that has it. Warns of the embedding modules that are left out."""
    holders: dict[torch.Tensor, list[Holder]] = {}
    reasons, kinds = {}, tuple(_STAND_INS)
    for name, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            holders.setdefault(parameter, []).append((name, module, attribute))
        if isinstance(module, kinds) and not isinstance(module, StandIn) and (reason := _obstacle(module)):
            reasons[name] = reason
    found = {}
    for weight, its in holders.items():
        names = [name for name, module, attribute in its if _is_embedding_weight(module, attribute)]
        if any(name in reasons for name, _, _ in its) or (len(names) < len(its) and not in_memory):
            tied = [name for name, _, _ in its if name in reasons or name not in names]
            reasons |= {name: f"its weight is tied to {tied[0]!r}" for name in names if name not in reasons}
        elif names:
            found[weight] = sorted(its, key=lambda holder: holder[0] not in names)
    for name, reason in reasons.items():
        warnings.warn(f"hr.optimize left the module {name!r} to torch: {reason}", stacklevel=4)
    return found


def swap_embeddings(model: torch.nn.Module, optimizer: Optimizer, init_range: float, options: dict[str, Any]) -> None:
    sharded = has_other_ranks()
    found = _swappable(model, options["path"] is None and options["cache_bytes"] is None and not sharded)
    if not found:
        return
    if len(devices := {weight.device for weight in found if not weight.is_meta}) > 1:
        raise ValueError(f"the embeddings are on several devices, {sorted(map(str, devices))}; move them to one")
    described = [
        Table(
            holders[0][0] or "weight", len(weight), weight.size(1), None, dtype=str(weight.dtype), init_range=init_range
        )
        for weight, holders in found.items()
    ]
    with torch.device("cpu"):  # the model may still be being built on the meta device
        kind = ShardedEmbeddings if sharded else Embeddings
        tables = kind(described, optimizer, **{"device": next(iter(devices), "cpu")} | options)
        _fill(tables, found)
        for number, (weight, holders) in enumerate(found.items()):
            pending = PendingGradient(tables._embeddings, number, sharded)
            pending.dtype, anchor = weight.dtype, Anchor(pending, weight.requires_grad)
            tables.optimizer.also_step(pending)
            for position, (_, module, attribute) in enumerate(holders):
                setattr(module, attribute, anchor)
                if _is_embedding_weight(module, attribute):
                    module.__class__ = _STAND_INS[type(module)]
                    object.__setattr__(module, "tables", tables)  # and not a submodule
                    module._all_rows_written, module._is_tied_to_earlier = not weight.is_meta, position > 0
                    module._anchor_to(anchor)


def _fill(tables: Embeddings, found: dict[torch.Tensor, list[Holder]]) -> None:
    """A directory that has rows keeps them."""
    with on_all_rows(tables._embeddings._storage, "hr.optimize") as storage:
        resumed = storage.durable and any(storage.count_rows())
    if resumed:
        warnings.warn(f"the embeddings resume from {storage.path}; to start afresh, choose a new path", stacklevel=4)
        return
    try:
        for number, (weight, holders) in enumerate(found.items()):
            if weight.is_meta:
                padding = [id for _, module, _ in holders if (id := getattr(module, "padding_idx", None)) is not None]
                tables.write_rows(number, padding, torch.zeros(len(padding), weight.shape[1]))
            elif storage.ranks.count > 1:  # rank 0's weights win, as in DistributedDataParallel
                store_weights(tables._embeddings, {number: weight.detach()})
            else:
                tables.import_weights(number, weight)
    except BaseException as error:
        tables.__exit__(None, error, None)
        raise
    if storage.durable:
        with on_all_rows(storage, "hr.optimize", commits=True):
            storage.commit()
