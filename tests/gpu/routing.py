"""Sends the facade's calls with CPU arrays to the GPU back end, so that one set of cases serves every back end."""

import contextlib
import gc

import numpy as np
import pytest
import torch

from hotrow import gpu
from hotrow.functional.operator import Operator
from tests.support import to_numpy, to_tensor


def moved(value, device):
    """An array on `device`, a tensor with the strides and the alignment that it had."""
    if isinstance(value, np.ndarray):
        return to_tensor(value.astype(value.dtype.newbyteorder("="))).to(device)
    if not isinstance(value, torch.Tensor) or value.device == device:
        return value
    value = value.detach().resolve_conj().resolve_neg()
    memory = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device)
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def on_device(function, device):
    def call(*arguments):
        def returned(value):
            if isinstance(value, tuple):
                return tuple(map(returned, value))
            if value is None:
                return None
            assert value.device == device
            assert value.is_contiguous()
            return to_numpy(value.cpu()) if isinstance(arguments[0], np.ndarray) else value.cpu()

        return returned(function(*(moved(argument, device) for argument in arguments)))

    return call


@contextlib.contextmanager
def operators_on(device):
    with pytest.MonkeyPatch.context() as patch:
        for operator in [each for each in gc.get_objects() if type(each) is Operator]:
            if hasattr(gpu, operator.name):
                patch.setattr(operator, "_on_cpu", on_device(getattr(gpu, operator.name), device))
        yield
