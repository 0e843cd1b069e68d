"""Optimizers, their wrappers, hooks and schedulers."""

import pytest
import torch
from torch.nn import utils
from torch.optim import lr_scheduler, swa_utils

import hotrow as hr
from tests.twins.rule import always, grouped, module_not_in_memory, script
from tests.twins.sides import loss_at, train

DENSE_RULES = {name: kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
for unfit in "Optimizer", "LBFGS", "Muon", "SparseAdam":  # the last two cannot train the model's bias
    del DENSE_RULES[unfit]


@script(**DENSE_RULES)
def any_optimizer(side, kind):
    model, optimizer = side.start(kind)
    train(model, optimizer)
    return (model,)


class CallsItsParent(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner, closures=0):
        super().__init__(inner.param_groups, {})
        self.inner, self.closures = inner, closures

    def step(self, closure=None):
        for _ in range(self.closures):
            closure()
        self.inner.step()


@script(subclass=lambda optimizer: setattr(optimizer, "__class__", CallsItsParent) or optimizer, wrapper=Wrapper)
def nested_optimizers(side, nest):
    CallsItsParent([torch.zeros(1)])  # which puts torch's hooks on that class
    model, optimizer = side.start()
    train(model, nest(optimizer))
    return (model,)


class EveryOther(Wrapper):
    calls = 0

    def step(self, closure=None):
        self.calls += 1
        if self.calls % 2 == 0:
            self.inner.step()
            self.inner.zero_grad()


@script()
def a_wrapper_that_accumulates_and_zeroes(side):
    model, optimizer = side.start()
    optimizer.register_step_pre_hook(lambda *_: utils.clip_grad_value_(model.parameters(), 0.02))
    wrapper = EveryOther(optimizer)
    for step in range(4):
        loss_at(model, step).backward()
        wrapper.step()
    return (model,)


@script(to_none=lambda each: setattr(each, "grad", None), to_zeros=lambda each: each.grad.zero_())
def an_optimizer_that_zeroes_by_hand(side, zero):
    class Zeroes(torch.optim.SGD):
        def step(self, closure=None):
            super().step()
            for parameter in grouped(self):
                if parameter.grad is not None:
                    zero(parameter)

    model, optimizer = side.start()
    Zeroes([torch.zeros(1)])  # which puts torch's hooks on that class
    optimizer.__class__ = Zeroes
    for step in range(3):
        loss_at(model, step).backward()
        optimizer.step()
    return (model,)


@script(always, "attach_tables")
def an_optimizer_made_of_anothers_groups(side):
    model, optimizer = side.start()
    train(model, torch.optim.SGD(optimizer.param_groups))


@script(module_not_in_memory, "table_parameters")
def what_other_optimizers_and_a_subclasss_hooks_see(side):
    def look(*_):
        seen.append(sum(parameter.detach().sum() for parameter in model.parameters()))

    (model, optimizer), seen = side.start(), []
    CallsItsParent([torch.zeros(1)])
    optimizer.__class__ = CallsItsParent
    optimizer.register_step_post_hook(look)
    unrelated = Wrapper(type("Looks", (), {"param_groups": [{"params": [torch.zeros(1)]}], "step": look}), 1)
    unrelated.step(lambda: train(model, optimizer))
    return model, seen


@script(always, "clip before")
def clipping_inside_the_step(side):
    class Clips(Wrapper):
        def step(self, closure=None):
            utils.clip_grad_norm_(grouped(self), 0.1)

    model, optimizer = side.start()
    train(model, Clips(optimizer))


@script(always, "emb.optimizer")
def two_gradients_in_a_step(side):
    model, optimizer = side.start()
    hr.nn.attach_tables(Wrapper(optimizer, 2), model).step(lambda: loss_at(model, 0).backward())


@script(module_not_in_memory, "table_parameters")
def hooks_after_a_step_and_a_step_that_raises(side):
    model, optimizer = side.start()
    optimizer.register_step_post_hook(lambda *_: [each.data.clamp_(-0.3, 0.3) for each in model.parameters()] and None)
    optimizer.register_step_post_hook(lambda *_: model.zero_grad())
    for step in range(2):
        loss_at(model, step).backward()
        optimizer.step()
    with pytest.raises(AttributeError):
        Wrapper(type("Broken", (), {"param_groups": [{"params": [torch.zeros(1)]}]})).step()
    return model, sum(parameter.detach().sum() for parameter in model.parameters())


@script()
def a_new_optimizer_after_a_schedule(side):
    model, optimizer = side.start()
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step)
    train(model, optimizer)
    scheduler.step()
    train(model, side.optimizer(model))
    return (model,)


@script(always, "attach_tables")
def a_new_optimizer_that_is_not_attached(side):
    train(model := side.start()[0], torch.optim.SGD(model.parameters()))


@script(always, "emb.optimizer")
def lbfgs(side):
    return side.start(torch.optim.LBFGS)


@script(
    step=lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
    warm_up=lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 3),
    cosine=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
    one_cycle=lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], 6, cycle_momentum=False),
    swa=lambda optimizer: swa_utils.SWALR(optimizer, 0.01, 2),
)
def a_scheduler_and_resuming(side, schedule):
    def run(model, optimizer, scheduler, steps):
        for step in steps:
            train(model, optimizer, [step])
            scheduler.step()

    model, optimizer = side.start(momentum=0)
    run(model, optimizer, scheduler := schedule(optimizer), range(2))
    states = side.saved([each.state_dict() for each in (model, optimizer)]), scheduler.state_dict()
    optimizer = side.optimizer(model := side.model(seed=1))
    scheduler = schedule(optimizer)
    for each, state in zip((model, optimizer, scheduler), (*states[0], states[1]), strict=True):
        each.load_state_dict(state)
    run(model, optimizer, scheduler, range(2, 4))
    return model, [group["lr"] for group in optimizer.param_groups]
