"""Hooks on every torch optimizer: one with attached tables steps them, and one that keeps passing tables by raises."""

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hotrow.nn.embeddings.optimizer import TableOptimizer
from hotrow.nn.embeddings.pending import TABLES_KEY, PendingGradient, all_pending
from hotrow.nn.embeddings.stepping import Step, current_step
from hotrow.torch_compat import never_compiled

_own_hooks: weakref.WeakKeyDictionary[Optimizer, list[Any]] = weakref.WeakKeyDictionary()


def follow_groups(optimizer: Optimizer) -> list[tuple[TableOptimizer, list[PendingGradient]]]:
    """Has the own optimizer of each of its groups of tables share that group, which loading replaces."""
    found = []
    for group in optimizer.param_groups:
        if TABLES_KEY in group:
            parts = [anchor.pending for anchor in group["params"]]
            (own := parts[0].optimizer()).param_groups[0] = group
            found.append((own, parts))
    return found


def _step_attached(optimizer: Any, step: Step) -> None:
    """Before the dense parameters change, so that a refused gradient changes neither."""
    for own, parts in follow_groups(optimizer):
        if id(own) in step.applied:
            continue
        step.applied.add(id(own))
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:  # a GradScaler leaves these to fused ones
            for pending in parts:
                pending.unscale(float(scale.double().reciprocal().float()))
        if not getattr(optimizer, "found_inf", 0):
            own.apply(parts, keep=True)
    step.in_own_code = True


def _notice_passing_by(optimizer: Optimizer, pending: PendingGradient, has_anchor: bool) -> None:
    with pending.lock:
        steps = pending.passed_by.setdefault(id(optimizer), [])
        steps[2:] = [pending.backwards]
        # Without a new backward, only an optimizer of this very model says anything about these tables.
        if steps[0] == pending.backwards and not (len(steps) > 2 and has_anchor):
            return
        pending.passed_by.clear()
    raise RuntimeError(
        f"{type(optimizer).__name__} keeps stepping while the gradient of {pending.embeddings} stays pending: call "
        "hr.nn.attach_tables(optimizer, model) once, or emb.optimizer.step() too, or emb.optimizer.zero_grad() to drop "
        "it, or emb.requires_grad_(False) to freeze the tables"
    )


def _notice_all_passed_by(optimizer: Optimizer) -> None:
    groups = [group["params"] for group in optimizer.param_groups if TABLES_KEY not in group]
    own = {getattr(parameter, "pending", None) for group in groups for parameter in group}
    for pending in filter(None, (reference() for reference in all_pending.valuerefs())):
        if pending.gradients and not pending.applied and (pending in own or not pending.attached):
            _notice_passing_by(optimizer, pending, pending in own)


@never_compiled
def _last_before_step(step: Step, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure computes the gradient, and may clip it, inside the step."""
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _step_attached(optimizer, step)
        return None

    @never_compiled
    def then_the_tables() -> Any:
        if any(id(own) in step.applied for own, _ in follow_groups(optimizer)):
            raise RuntimeError(
                f"{type(optimizer).__name__} computes a second gradient in one step, and the tables have had their "
                "update; do not attach them to it, and step emb.optimizer by itself after it"
            )
        step.in_own_code = False
        loss = closure()
        _step_attached(optimizer, step)
        return loss

    if len(args) > 1:
        return (args[0], then_the_tables, *args[2:]), kwargs
    return args, kwargs | {"closure": then_the_tables}


@never_compiled
def _first_after_step(optimizer: Optimizer, *_: Any) -> None:
    if step := current_step():
        step.in_own_code = False


@never_compiled
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if not all_pending or isinstance(optimizer, TableOptimizer):
        return
    _notice_all_passed_by(optimizer)
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if hasattr(parameter, "forget_autograds_zero"):
            parameter.forget_autograds_zero()
    _remove_own_hooks(optimizer)
    # Anew each time, so that they stand between the caller's own hooks and the step.
    before = optimizer.register_step_pre_hook(partial(_last_before_step, Step(optimizer)))
    after = optimizer.register_step_post_hook(_first_after_step)
    after.hooks_dict_ref().move_to_end(after.id, last=False)  # type: ignore[union-attr]
    _own_hooks[optimizer] = [before, after]


def _remove_own_hooks(optimizer: Optimizer) -> None:
    for hook in _own_hooks.pop(optimizer, ()):
        hook.remove()


@never_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if (step := current_step()) and step.optimizer_id == id(optimizer):
        step.end()
        _remove_own_hooks(optimizer)
    if optimizer.state and not isinstance(optimizer, TableOptimizer):
        # Then torch.distributed.checkpoint expects some state for every parameter.
        for anchor in (each for group in optimizer.param_groups if TABLES_KEY in group for each in group["params"]):
            if anchor not in optimizer.state:
                optimizer.state[anchor] = {"step": torch.zeros(())}


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
