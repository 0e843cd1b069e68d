"""The public functions on CUDA tensors, under autograd, against the same calls on the host's float32 tensors.

The shared cases move arrays at the back end's door. Here the facade and the gradient formulas hold CUDA tensors too,
and without a GPU the pretence of streams.py fails on any tensor that is left on the host.
"""

import functools

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.gpu import flash
from tests.gpu.streams import pretend_cuda
from tests.support import assert_near

OFFSETS, NESTED = [0, 1, 1, 2, 12], [[0, 3, 4], np.array([0, 1, 1, 2, 12], np.int32)]
ROWS, HEADS, DENSE = (12, 8), (12, 2, 8), (4, 8, 8)
CALLS = {
    "linear": (functools.partial(hr.linear, activation="gelu"), ROWS, (5, 8), (5,)),
    "matmul": (hr.matmul, DENSE, (1, 8, 3)),
    "dot_interaction": (hr.dot_interaction, DENSE),
    "layer_norm": (hr.layer_norm, ROWS, (8,), (8,)),
    "rms_norm": (hr.rms_norm, ROWS, (8,)),
    "softmax": (hr.softmax, ROWS),
    "to padded": (lambda x: hr.jagged_to_padded_dense(x, NESTED, [2, 6], 1.5), ROWS),
    "to jagged": (lambda x: hr.dense_to_jagged(x, NESTED), (2, 2, 6, 8)),
    "add": (lambda x, y: hr.jagged_dense_add(x, OFFSETS, y), ROWS, DENSE),
    "mul": (lambda x, y: hr.jagged_dense_mul(x, np.array(OFFSETS), y), ROWS, DENSE),
    "jagged_softmax": (lambda x: hr.jagged_softmax(x, OFFSETS), ROWS),
    "select": (lambda x: hr.jagged_index_select(x, OFFSETS, [3, 0, 3, 1])[0], ROWS),
    "dense_bmm": (lambda x, y: hr.jagged_dense_bmm(x, OFFSETS, y), ROWS, DENSE),
    "jagged_bmm": (lambda x, y: hr.jagged_jagged_bmm(x, y, OFFSETS), ROWS, ROWS),
    "attention": (lambda *qkv: hr.jagged_attention(*qkv, OFFSETS, causal=True), HEADS, HEADS, HEADS),
    "hstu": (lambda *qkv: hr.jagged_attention(*qkv, OFFSETS, activation="silu"), HEADS, HEADS, HEADS),
}


@pytest.fixture(autouse=True)
def cuda(gpu, monkeypatch):
    if gpu.type == "cuda":
        yield
        return

    def with_output_dtype(multiply):
        """Only on CUDA does torch take one."""

        def call(a, b, dtype=None, *, out):
            assert a.dtype is b.dtype and out.dtype is (dtype or a.dtype)
            return multiply(a.to(out.dtype), b.to(out.dtype), out=out)

        return call

    for name in "mm", "bmm":
        monkeypatch.setattr(torch, name, with_output_dtype(getattr(torch, name)))
    monkeypatch.setattr(flash, "available", lambda q: False)
    with pretend_cuda():
        yield


def draw(shape, seed, dtype):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_stay_on_the_device(name, dtype):
    function, *shapes = CALLS[name]

    def results(device, computed_in):
        given = [draw(shape, seed, dtype).to(device, computed_in).requires_grad_() for seed, shape in enumerate(shapes)]
        out = function(*given)
        return out, *torch.autograd.grad(out, given, draw(out.shape, 9, dtype).to(device, computed_in))

    for ours, expected in zip(results("cuda", dtype), results("cpu", torch.float32), strict=True):
        assert ours.is_cuda and ours.dtype is dtype
        assert_near(ours, expected, roundings=4, float32_error=1e-5)


@pytest.mark.parametrize("packed_as", ["float32", "bfloat16", "int8"])
def test_packed_layers(packed_as):
    def result(device, packed_as):
        x, weight, bias = (draw(shape, 0, torch.float32).to(device) for shape in [ROWS, (5, 8), (5,)])
        return hr.PackedLayers([(weight, bias, "relu")], packed_as)(x)

    ours = result("cuda", packed_as)
    assert ours.is_cuda
    assert_near(ours, result("cpu", "float32"), float32_error=2e-6 if packed_as == "float32" else 0.02)
