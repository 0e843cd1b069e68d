"""Sends the facade's calls with CPU arrays to the GPU back end, so that one set of cases serves every back end."""

import contextlib

import numpy as np
import pytest
import torch

from hotrow import cpu, gpu
from hotrow.ops.operator import Operator
from hotrow.ops.registry import OPERATORS
from hotrow.tables.embeddings import Embeddings
from tests.support import to_numpy


def as_tensor(array):
    """The same memory, where torch can describe it."""
    if not (array.flags.aligned and array.dtype.isnative) or min([0, *array.strides]) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    elif not array.flags.writeable:  # a broadcast keeps its strides, because cuBLAS's bits follow them
        distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        return as_tensor(distinct.copy("K")).expand(array.shape)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def moved(value, device):
    """An array as a tensor on `device`, with the strides and the alignment that it had."""
    value = as_tensor(value) if isinstance(value, np.ndarray) else value
    if not isinstance(value, torch.Tensor) or value.device == device:
        return value
    return copy_with_layout(value.detach().resolve_conj().resolve_neg(), device)


def copy_with_layout(tensor, device):
    if not tensor.numel():
        return tensor.to(device)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    shift = tensor.data_ptr() % 64 // tensor.element_size()
    memory = torch.empty(shift + span, dtype=tensor.dtype, device=device)
    memory[shift:] = tensor.as_strided([span], [1])
    return memory.as_strided(tensor.shape, tensor.stride(), shift)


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
        for operator in OPERATORS:
            patch.setattr(operator, "_on_cpu", on_device(getattr(gpu, operator.name), device))
        patch.setattr(Operator, "attempt", lambda *_: None)
        patch.setattr(cpu, "pack_weight", on_device(gpu.pack_weight, device))
        yield


@contextlib.contextmanager
def tables_on(device):
    """Tables are on the GPU unless they ask for another place, and hand their tensors back to the host."""
    delivered = gpu.embeddings._delivered

    def check_bounds(rows, indices, offsets, repair):
        arrays = [as_tensor(array) if isinstance(array, np.ndarray) else array for array in (indices, offsets)]
        copies = [copy_with_layout(array, device) for array in arrays]
        try:
            return gpu.check_bounds(rows, *copies, repair)
        finally:
            for array, copy in zip(arrays, copies, strict=True):
                if repair:
                    array.copy_(copy)

    with pytest.MonkeyPatch.context() as patch:
        for function in Embeddings.__init__, Embeddings.open.__func__, Embeddings.follow.__func__:
            patch.setitem(function.__kwdefaults__, "device", "cuda")
        patch.setattr(cpu, "check_bounds", check_bounds)
        patch.setattr(gpu.embeddings, "_delivered", lambda tensor, like: delivered(tensor.cpu(), like))
        patch.setattr(gpu, "tensor_device", lambda name: torch.device("cpu"))
        yield
