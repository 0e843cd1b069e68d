"""Registers the scripts, and compares what each gives on our tables and on torch's."""

import pytest
import torch

from tests.twins.sides import Torch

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
