"""Saving, loading, copying and averaging a model."""

import copy
import warnings

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import swa_utils

from tests.twins.rule import not_in_memory, script
from tests.twins.sides import Torch, train


@script()
def loading_between_backward_and_the_step(side):
    model, optimizer = side.start()
    train(model, optimizer, between=lambda: model.load_state_dict(side.saved(model.state_dict())))
    return (model,)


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
