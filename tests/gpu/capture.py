"""CUDA graphs, and without a GPU a pretence of them, for use inside that of streams.py.

The pretence notes every kernel and every torch operator, and a replay repeats those on the same memory, with none of
the Python in between. As on a GPU, it is an error for the host to wait or to copy meanwhile.
"""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hotrow.gpu.loader import kernels
from tests.gpu import streams

SIZED_BY_THE_DATA = "masked_select", "repeat_interleave", "unique_consecutive", "_unique2", "bincount"


def _repeat(function, arguments, options, results):
    for old, new in zip(tree_leaves(results), tree_leaves(function(*arguments, **options)), strict=True):
        if isinstance(old, torch.Tensor) and not function._schema.is_mutable:
            old.copy_(new)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.overloadpacket.__name__
        assert name not in SIZED_BY_THE_DATA, f"{name} makes the host wait"
        if name in streams.TAKE_HOST_TENSORS:
            given = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
            assert len({streams.place_of(each) in (None, streams.PINNED) for each in given}) == 1, f"{name} copies"
            assert name == "copy_" or all(each.dtype is not torch.bool for each in given[1:]), f"{name} has a mask"
            assert "put" not in name or streams.is_cuda(arguments[2]), f"{name} copies its value from the host"
        results = function(*arguments, **options)
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            self.steps.append(functools.partial(_repeat, function, arguments, options, results))
        return results

    def noted(self, kernel):
        def call(*arguments):
            self.steps.append(functools.partial(kernel, *arguments))
            return kernel(*arguments)

        return call

    @torch.no_grad()
    def replay(self):
        for step in self.steps:
            step()


def _pretend(function):
    recording, to = Recording(), torch.Tensor.to

    def stay(tensor, *arguments, **options):
        result = to(tensor, *arguments, **options)
        assert result.is_cuda == tensor.is_cuda, "a copy from the host is captured"
        return result

    with pytest.MonkeyPatch.context() as patch:
        for name, kernel in list(vars(kernels).items()):
            if callable(kernel):
                patch.setattr(kernels, name, recording.noted(kernel))
        patch.setattr(kernels, "is_capturing", lambda _: True)
        patch.setattr(streams.Stream, "synchronize", lambda _: pytest.fail("the host waits during a capture"))
        patch.setattr(torch.Tensor, "to", stay)
        with recording:
            return function(), recording.replay


def capture(function, gpu):
    """What `function` returns, and the function that replays it. Like torch, it first calls it once on a new stream."""
    if gpu.type != "cuda":
        function()
        return _pretend(function)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return results, graph.replay
