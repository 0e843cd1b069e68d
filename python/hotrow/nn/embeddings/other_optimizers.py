"""Hooks on every torch optimizer: one with attached tables steps them, and one that keeps passing tables by raises."""

import weakref
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hotrow.nn.embeddings.optimizer import TableOptimizer, hooks_for_others
from hotrow.nn.embeddings.pending import TABLES_KEY, PendingGradient, all_pending
from hotrow.nn.embeddings.stepping import Step, current_step
from hotrow.torch_compat import never_compiled, version_of

_own_hooks: weakref.WeakKeyDictionary[Optimizer, list[Any]] = weakref.WeakKeyDictionary()


def follow_groups(optimizer: Optimizer) -> list[tuple[TableOptimizer, list[PendingGradient]]]:
    """Has the own optimizer of each of its sets of tables share that set's groups, which loading replaces."""
    found = []
    for position, group in enumerate(optimizer.param_groups):
        if TABLES_KEY in group and hasattr(group["params"][0], "pending"):
            parts = [anchor.pending for anchor in group["params"]]
            if not (own := parts[0].optimizer and parts[0].optimizer()):
                raise RuntimeError("this optimizer's tables have no model; copy or keep the two together")
            own.check_groups(groups := optimizer.param_groups[position : position + len(own.param_groups)])
            own.param_groups[:] = groups
            found.append((own, parts))
    return found


def _parameters(optimizer: Optimizer, attached: bool) -> list[Any]:
    """Those in its groups of tables, or those in the others."""
    return [each for group in optimizer.param_groups if (TABLES_KEY in group) == attached for each in group["params"]]


def _wraps_the_attached(optimizer: Optimizer, own: TableOptimizer) -> bool:
    attached = own.attached_to and own.attached_to()
    groups = attached.param_groups if attached and attached is not optimizer else ()
    return any(group is own.param_groups[0] for group in groups)


def _step_attached(optimizer: Any, step: Step) -> None:
    """Before the dense parameters change, so that a refused gradient changes neither."""
    for own, parts in follow_groups(optimizer):
        if any(id(own) in each.applied for each in step.and_outer()):
            continue
        if _wraps_the_attached(optimizer, own):  # which it calls when it sees fit
            _notice_lost_gradient(optimizer, own, parts)
            continue
        step.applied.add(id(own))
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:  # a GradScaler leaves these to fused ones
            for pending in parts:
                pending.unscale(float(scale.double().reciprocal().float()))
        if not getattr(optimizer, "found_inf", 0):
            own.apply(parts, keep=True)
        own.awaited.clear()
        step.has_zeroed = _watch_for_zeroing(optimizer)


def _watch_for_zeroing(optimizer: Optimizer) -> Callable[[], bool] | None:
    """An optimizer that zeroes the gradients by hand passes the tables' by, so one of the others has to tell."""
    for parameter in _parameters(optimizer, attached=False):
        if type(grad := parameter.grad) is torch.Tensor and grad.layout is torch.strided:
            return partial(_was_zeroed, weakref.ref(parameter), version_of(grad))
    return None


def _was_zeroed(reference: Any, version: int | None) -> bool:
    return (grad := reference().grad) is None or (version_of(grad) != version and not grad.any())


def _notice_lost_gradient(optimizer: Optimizer, own: TableOptimizer, parts: list[PendingGradient]) -> None:
    for pending in parts:
        if pending.gradients and own.awaited.setdefault(pending, pending.generation) != pending.generation:
            own.awaited.clear()
            raise RuntimeError(
                f"{type(optimizer).__name__} has the tables' parameter group, but never steps the optimizer that they "
                "are attached to; call hr.nn.attach_tables(optimizer, model) on this one"
            )


def _notice_passing_by(optimizer: Optimizer, pending: PendingGradient, has_anchor: bool) -> None:
    with pending.lock:
        backwards, steps = pending.passed_by.get(id(optimizer), (pending.backwards, 0))
        pending.passed_by[id(optimizer)] = backwards, steps + 1
        # Without a new backward, only an optimizer of this very model says anything about these tables.
        if backwards == pending.backwards and not (steps >= 2 and has_anchor):
            return
        pending.passed_by.clear()
    raise RuntimeError(
        f"{type(optimizer).__name__} keeps stepping while the gradient of {pending.embeddings} stays pending: call "
        "hr.nn.attach_tables(optimizer, model) once, or emb.optimizer.step() too, or emb.optimizer.zero_grad() to drop "
        "it, or emb.requires_grad_(False) to freeze the tables"
    )


def _notice_all_passed_by(optimizer: Optimizer) -> None:
    anchored = {getattr(parameter, "pending", None) for parameter in _parameters(optimizer, attached=False)}
    for pending in filter(None, (reference() for reference in all_pending.valuerefs())):
        if pending.gradients and not pending.applied and (pending in anchored or not pending.attached):
            _notice_passing_by(optimizer, pending, pending in anchored)


def _step_of(optimizer: Optimizer) -> Step | None:
    return step if (step := current_step()) and step.optimizer_id == id(optimizer) else None


@never_compiled
def _last_before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure computes the gradient, and may clip it, inside the step."""
    if not (step := _step_of(optimizer)):
        return None
    closure: Any = args[1] if len(args) > 1 else kwargs.get("closure")
    step.awaits_closure = callable(closure) and not isinstance(closure, torch.nn.Module)
    if not step.awaits_closure:
        _step_attached(optimizer, step)
        step.in_own_code = True
        return None
    step.in_own_code = True
    wrapped = never_compiled(wraps(closure)(lambda *its, **named: _run_closure(optimizer, step, closure, its, named)))
    return ((args[0], wrapped, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": wrapped})


def _run_closure(optimizer: Optimizer, step: Step, closure: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if step.applied:
        raise RuntimeError(
            f"{type(optimizer).__name__} computes a second gradient in one step, and the tables have had their "
            "update; do not attach them to it, and step emb.optimizer by itself after it"
        )
    step.awaits_closure = False
    with step.in_closure():
        loss = closure(*args, **kwargs)
        _step_attached(optimizer, step)
    return loss


@never_compiled
def _first_after_step(optimizer: Optimizer, *_: Any) -> None:
    if step := _step_of(optimizer):
        step.in_own_code = False
        if step.awaits_closure:  # in vain
            _step_attached(optimizer, step)
        for _own, parts in follow_groups(optimizer) if step.has_zeroed and step.has_zeroed() else ():
            for pending in parts:
                pending.clear()


@never_compiled
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    outer = current_step(starting=True)
    if not all_pending or isinstance(optimizer, TableOptimizer):
        return
    _notice_all_passed_by(optimizer)
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    if not (anchors := [each for each in parameters if hasattr(each, "forget_autograds_zero")]):
        return
    for anchor in anchors:
        anchor.forget_autograds_zero()
    Step(optimizer, {id(anchor.pending) for anchor in anchors})
    if outer and any(step.optimizer_id == id(optimizer) for step in outer.and_outer()):
        return
    # Anew each time, so that they stand between the caller's own hooks and the step.
    for hook in _own_hooks.get(optimizer, ()):
        hook.remove()
    before = optimizer.register_step_pre_hook(_last_before_step)
    after = optimizer.register_step_post_hook(_first_after_step)
    after.hooks_dict_ref().move_to_end(after.id, last=False)  # type: ignore[union-attr]
    _own_hooks[optimizer] = [before, after]


@never_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if not (step := _step_of(optimizer)):
        return
    step.end()
    if optimizer.state:  # then torch.distributed.checkpoint expects some for every parameter
        for anchor in _parameters(optimizer, attached=True):
            if anchor not in optimizer.state:
                optimizer.state[anchor] = {"step": torch.zeros(())}


@cache
def watch_optimizers() -> None:
    handles = register_optimizer_step_pre_hook(_before_step), register_optimizer_step_post_hook(_after_step)
    hooks_for_others.update(handle.id for handle in handles)
