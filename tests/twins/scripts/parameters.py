"""Reading, changing and replacing parameters, and the methods of `nn.Module`."""

import torch
from torch import nn
from torch.nn import utils
from torch.nn.utils import parametrize, prune

from tests.twins.rule import always, module_not_in_memory, script
from tests.twins.sides import loss_at, train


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
