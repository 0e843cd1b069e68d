"""What torch and trainers do to a model. Each script returns its model, and anything else to compare."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn import utils
from torch.nn.utils import parametrize, prune
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hotrow as hr
from tests.twins.sides import Torch, ids_at, loss_at, train

SCRIPTS = {}
# Where a script may raise, by name: a condition on the form, the placement and being sharded, and the advice.
REFUSALS = {}


def script(refused=None, advice=None, **variants):
    def register(function):
        for label, argument in variants.items() or [(None, None)]:
            name = f"{function.__name__}[{label}]" if label else function.__name__
            SCRIPTS[name] = (lambda side, argument=argument: function(side, argument)) if label else function
            REFUSALS[name] = refused or (lambda *_: False), advice

    return register


def always(*_):
    return True


def not_in_memory(form, placement, sharded):
    return placement != "memory" or sharded


def module_not_in_memory(form, placement, sharded):
    return form == "module" and not_in_memory(form, placement, sharded)


def is_sharded(form, placement, sharded):
    return sharded


def grouped(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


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


@script()
def loading_between_backward_and_the_step(side):
    model, optimizer = side.start()
    train(model, optimizer, between=lambda: model.load_state_dict(side.saved(model.state_dict())))
    return (model,)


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


@script(always, "clone")
def keeping_a_gradient_past_zeroing(side):
    loss_at(model := side.model(), 0).backward()
    kept = grads(model)
    model.zero_grad()
    loss_at(model, 1).backward()
    utils.get_total_norm(kept)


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


@script()
def loading_by_assignment(side):
    model, optimizer = side.start()
    train(model, optimizer)
    (other := side.model(seed=1)).load_state_dict(side.saved(model.state_dict()), assign=True)
    train(other, side.optimizer(other))
    return (other,)


@script()
def distributed_checkpoint(side):
    model, optimizer = side.start()
    train(model, optimizer)
    other = side.model(seed=1)
    if type(side) is Torch:
        other.load_state_dict(model.state_dict())
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of running in one process
            dcp.save(
                dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=side.directory / "dcp"
            )
            state = dict(zip("mo", get_state_dict(other, optimizer := side.optimizer(other)), strict=True))
            dcp.load(state, checkpoint_id=side.directory / "dcp")
        set_state_dict(other, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    train(other, side.optimizer(other) if type(side) is Torch else optimizer)
    return (other,)


@script(
    not_in_memory,
    "save",
    mean={},
    exponential={"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5)},
    own={"avg_fn": lambda average, new, _: 0.25 * average + 0.75 * new, "use_buffers": True},
)
def averaging(side, options):
    model, optimizer = side.start()
    average = swa_utils.AveragedModel(model, **options)
    for step in range(3):
        train(model, optimizer, [step])
        average.update_parameters(model)
    return (average.module,)


@script(not_in_memory, "save")
def a_deep_copy_trains_by_itself(side):
    model, optimizer = copy.deepcopy(first := side.start())
    train(model, optimizer)
    return model, side.rows(first[0])


@script(
    module_not_in_memory,
    "table_parameters",
    init=lambda parameter: nn.init.constant_(parameter, 0.5),
    data=lambda parameter: parameter.data.mul_(0.5),
    clamp=lambda parameter: parameter.clamp_(-0.2, 0.2),
    assigned=lambda parameter: setattr(parameter, "data", parameter.data * 2),
    in_place=lambda parameter: nn.functional.relu(parameter, inplace=True),
    foreach=lambda parameter: torch._foreach_mul_([parameter], 3),
)
def changing_the_parameters(side, change):
    model, optimizer = side.start()
    with torch.no_grad():
        for parameter in model.parameters():
            change(parameter)
    train(model, optimizer)
    return (model,)


@script(module_not_in_memory, "weight_decay")
def a_penalty_on_the_parameters(side):
    model, optimizer = side.start()
    (loss := loss_at(model, 0) + sum(parameter.square().sum() for parameter in model.parameters())).backward()
    optimizer.step()
    return model, loss


@script(module_not_in_memory, "table_parameters")
def a_function_of_two_models(side):
    pairs = list(zip(*(side.model(seed).requires_grad_(False).parameters() for seed in (0, 1)), strict=True))
    distance = sum((first.to("cpu") - second).square().sum() for first, second in pairs)
    return side.model(), distance


@script()
def a_parameter_as_an_example(side):
    first = next((model := side.model()).parameters())
    return model, torch.arange(2).to(first), torch.arange(2).type_as(first), first.new_ones(2)


@script(lambda form, *_: form == "module", "stands for|table_parameters")
def parameters_as_a_vector(side):
    model = side.model()
    utils.vector_to_parameters(2 * utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
    return (model,)


@script()
def freezing_and_thawing(side):
    model, optimizer = side.start()
    model[0].requires_grad_(False)
    train(model, optimizer)
    frozen = [rows.clone() for rows in side.rows(model)]
    for parameter in model.parameters():
        parameter.requires_grad = True
    train(model, optimizer)
    return model, frozen


@script(
    cpu=nn.Module.cpu,
    to=lambda model: model.to("cpu"),
    float=nn.Module.float,
    double_and_back=lambda model: model.double().type(torch.float32),
    eval=nn.Module.eval,
    apply=lambda model: model.apply(lambda module: module.train()),
    compile=lambda model: model[0].compile(backend="aot_eager"),
)
def a_method_that_changes_no_value(side, method):
    model, optimizer = side.start()
    method(model)
    train(model, optimizer)
    torch.compiler.reset()
    return (model,)


@script(always, "sharded tables")
def sharing_memory(side):
    return (side.model().share_memory(),)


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


@script(
    always,
    "replaced|table_parameters",
    assign=lambda module, name: setattr(module, name, nn.Parameter(torch.ones(12, 3))),
    prune=prune.identity,
    parametrize=lambda module, name: parametrize.register_parametrization(module, name, nn.Tanh(), unsafe=True),
)
def replacing_the_parameter(side, replace):
    model, optimizer = side.start()
    path, _, name = next(model.named_parameters())[0].rpartition(".")
    replace(model.get_submodule(path), name)
    train(model, optimizer)
    return (model,)


def compare(name, side, sharded):
    refused, advice = REFUSALS[name]
    if refused(side.form, side.placement, sharded):
        with pytest.raises((RuntimeError, TypeError, ValueError), match=advice):
            SCRIPTS[name](side)
        return
    results = []
    for each in Torch(), side:
        model, *others = SCRIPTS[name](each)
        results.append([each.rows(model), list(model[1].parameters()), others])
    torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-6)
