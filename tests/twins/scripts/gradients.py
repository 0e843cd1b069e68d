"""Computing, reading, clipping, scaling and zeroing gradients."""

import torch
from torch.nn import utils
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.twins.rule import always, grads, grouped, is_sharded, module_not_in_memory, script
from tests.twins.sides import ids_at, loss_at, train


def by_parts(model, _):
    norm = utils.get_total_norm(grads(model))
    utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
    return norm


def by_hand(model, _):
    norm = sum(grad.data.norm(2) ** 2 for grad in grads(model)) ** 0.5
    for parameter in model.parameters():
        parameter.grad /= norm
    return norm


@script(
    norm=lambda model, _: utils.clip_grad_norm_(model.parameters(), 0.1),
    loose=lambda model, _: utils.clip_grad_norm_(model.parameters(), 1e6),
    groups=lambda _, optimizer: utils.clip_grad_norm_(grouped(optimizer), 0.1),
    l1=lambda model, _: utils.clip_grad_norm_(model.parameters(), 0.1, 1),
    largest=lambda model, _: utils.clip_grad_norm_(model.parameters(), 0.1, "inf"),
    one_by_one=lambda model, _: utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False),
    value=lambda model, _: utils.clip_grad_value_(model.parameters(), 0.02),
    value_one_by_one=lambda model, _: utils.clip_grad_value_(model.parameters(), 0.02, foreach=False),
    by_parts=by_parts,
    by_hand=by_hand,
)
def clipping(side, clip):
    (model, optimizer), norms = side.start(), []
    train(model, optimizer, between=lambda: norms.append(clip(model, optimizer)))
    return model, norms


@script()
def clipping_in_a_closure_and_in_a_hook(side):
    model, optimizer = side.start()

    def closure():
        optimizer.zero_grad()
        (loss := loss_at(model, 0)).backward()
        utils.clip_grad_norm_(grouped(optimizer), 0.1)
        return loss

    losses = [optimizer.step(closure), optimizer.step(closure=closure)]
    optimizer.register_step_pre_hook(lambda *_: utils.clip_grad_value_(model.parameters(), 0.01))
    train(model, optimizer)
    return model, losses


@script(lambda *place: module_not_in_memory(*place) or is_sharded(*place), "norm|table_parameters")
def reading_the_gradient(side):
    loss_at(model := side.model(), 0).backward()
    return model, sum(grad.square().sum() for grad in grads(model)), all(grad.isfinite().all() for grad in grads(model))


@script(
    always,
    "gradient",
    noise=lambda parameter: parameter.grad.add_(0.1),
    sign=lambda parameter: parameter.grad.data.sign_(),
    in_place=lambda parameter: torch.nn.functional.relu(parameter.grad, inplace=True),
    assigned=lambda parameter: setattr(parameter, "grad", torch.ones(parameter.shape)),
)
def changing_the_gradient(side, change):
    model, optimizer = side.start()
    train(model, optimizer, between=lambda: [change(parameter) for parameter in model.parameters()])
    return (model,)


@script(always, "table_parameters")
def a_tensor_hook(side):
    model, optimizer = side.start()
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    train(model, optimizer)
    return (model,)


@script(always, "table_parameters")
def autograd_grad(side):
    model = side.model()
    return model, [grad.norm() for grad in torch.autograd.grad(loss_at(model, 0), list(model.parameters()))]


@script(unscaled_first=(True, False), at_the_step=(False, False), fused=(False, True), fused_and_clipped=(True, True))
def a_grad_scaler(side, options):
    (clips, fused), scaler = options, torch.amp.GradScaler("cpu", init_scale=1024)
    model, optimizer = side.start(fused=fused or None)
    for step in range(4):
        pooled = model[0](ids_at(step))
        pooled.register_hook(lambda grad, step=step: grad * (torch.inf if step == 1 else 1))  # in the tables alone
        with torch.autocast("cpu", enabled=False):
            scaler.scale(model[1](pooled).square().mean()).backward()
        if clips:
            scaler.unscale_(optimizer)
            utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model, scaler.get_scale()


@script(
    optimizer=lambda _, optimizer: optimizer.zero_grad(),
    optimizer_to_zeros=lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    model=lambda model, _: model.zero_grad(),
    model_to_zeros=lambda model, _: model.zero_grad(set_to_none=False),
    by_hand=lambda model, _: [setattr(parameter, "grad", None) for parameter in model.parameters()],
    never=lambda *_: None,
)
def accumulating_and_zeroing(side, zero):
    model, optimizer = side.start()
    loss_at(model, 9).backward()
    for step in range(6):
        if step % 2 == 0:
            zero(model, optimizer)
        loss_at(model, step).backward()
        if step % 2:
            optimizer.step()
    return (model,)


@script(always, "clone")
def keeping_a_gradient_past_zeroing(side):
    loss_at(model := side.model(), 0).backward()
    kept = grads(model)
    model.zero_grad()
    loss_at(model, 1).backward()
    utils.get_total_norm(kept)


@script(reentrant=True, plain=False)
def activation_checkpointing(side, reentrant):
    model, optimizer = side.start()
    for step in range(2):
        checkpoint(
            lambda x, step=step: x * loss_at(model, step), torch.ones(1, requires_grad=True), use_reentrant=reentrant
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    return (model,)


@script()
def under_a_dispatch_mode(side):
    model, optimizer = side.start()
    with FlopCounterMode(display=False):
        train(model, optimizer, between=lambda: utils.clip_grad_norm_(model.parameters(), 0.1))
    return (model,)


@script()
def backward_to_some_inputs(side):
    model, optimizer = side.start()
    loss_at(model, 0).backward(inputs=list(model[1].parameters()))
    loss_at(model, 1).backward(inputs=list(model[0].parameters()))
    optimizer.step()
    return (model,)
