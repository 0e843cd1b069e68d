"""The public functions on CUDA tensors, under autograd, against the same calls on the host's float32 tensors.

The shared cases move arrays at the back end's door. Here the facade and the gradient formulas hold CUDA tensors too,
and without a GPU the pretence of streams.py fails on any tensor that is left on the host.
"""

import functools

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.gpu import dense
from tests.gpu.streams import pretend_cuda
from tests.support import assert_near

pytestmark = pytest.mark.unrouted

OFFSETS, NESTED = [0, 1, 1, 2, 12], [[0, 3, 4], np.array([0, 1, 1, 2, 12], np.int32)]
ROWS, HEADS, DENSE = (12, 8), (12, 2, 8), (4, 8, 8)
OPTIONS = {"kv_offsets": [0, 2, 3, 3, 15], "num_targets": [0, 1, 0, 3], "window": 4, "dropout": 0.25, "seed": 1}
OPTIONS |= {"query_times": range(12), "key_times": range(15)}
CALLS = {
    "linear": (functools.partial(hr.linear, activation="gelu"), ROWS, (5, 8), (5,)),
    "relu": (functools.partial(hr.linear, activation="relu"), DENSE, (16, 8), (16,)),
    "sigmoid": (functools.partial(hr.linear, activation="sigmoid"), ROWS, (5, 8)),
    "matmul": (hr.matmul, DENSE, (1, 8, 3)),
    "dot_interaction": (hr.dot_interaction, DENSE),
    "cross entropy": (lambda x, w: hr.linear_cross_entropy(x, w, [1, -100, 4] * 4).to(x.dtype), ROWS, (5, 8)),
    "gather_dot": (lambda x, w: hr.gather_dot(x, w, torch.arange(-1, 11, device=x.device).view(4, 3)), (4, 8), ROWS),
    "top_k": (lambda x, w: hr.top_k(x, w, 2, exclude=(range(12), OFFSETS))[0].to(x.dtype), (4, 8), ROWS),
    "dropout": (functools.partial(hr.dropout, p=0.5, seed=1), ROWS),
    "layer_norm": (hr.layer_norm, ROWS, (8,), (8,)),
    "rms_norm": (hr.rms_norm, ROWS, (8,)),
    "softmax": (hr.softmax, ROWS),
    "to padded": (lambda x: hr.jagged_to_padded_dense(x, NESTED, [2, 6], 1.5), ROWS),
    "to jagged": (lambda x: hr.dense_to_jagged(x, NESTED), (2, 2, 6, 8)),
    "add": (lambda x, y: hr.jagged_dense_add(x, OFFSETS, y), ROWS, DENSE),
    "mul": (lambda x, y: hr.jagged_dense_mul(x, np.array(OFFSETS), y), ROWS, DENSE),
    "jagged_softmax": (lambda x: hr.jagged_softmax(x, OFFSETS), ROWS),
    "select": (lambda x: hr.jagged_index_select(x, OFFSETS, [3, 0, 3, 1])[0], ROWS),
    "mean, repeated": (lambda x: hr.jagged_repeat(hr.jagged_reduce(x, OFFSETS, "mean"), OFFSETS), ROWS),
    "max": (lambda x: hr.jagged_reduce(x, OFFSETS, "max"), ROWS),
    "dense_bmm": (lambda x, y: hr.jagged_dense_bmm(x, OFFSETS, y), ROWS, DENSE),
    "jagged_bmm": (lambda x, y: hr.jagged_jagged_bmm(x, y, OFFSETS), ROWS, ROWS),
    "attention": (lambda *qkv: hr.jagged_attention(*qkv, OFFSETS, causal=True), HEADS, HEADS, HEADS),
    "hstu": (lambda *qkv: hr.jagged_attention(*qkv, OFFSETS, activation="silu"), HEADS, HEADS, HEADS),
    "options": (
        lambda q, k, v, bias: hr.jagged_attention(q, k, v, OFFSETS, position_bias=bias, time_bias=bias[0], **OPTIONS),
        *(HEADS, (15, 2, 8), (15, 2, 8), (2, 7)),
    ),
}


@pytest.fixture(autouse=True)
def cuda(gpu, monkeypatch):
    if gpu.type == "cuda":
        yield
        return

    def with_output_dtype(a, b, dtype=None, *, out, multiply=torch.mm):
        """Only on CUDA does torch take one."""
        assert a.dtype is b.dtype and out.dtype is (dtype or a.dtype)
        return multiply(a.to(out.dtype), b.to(out.dtype), out=out)

    monkeypatch.setattr(torch, "mm", with_output_dtype)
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


def test_torch_records_a_small_layer_and_hotrow_a_large_one(monkeypatch):
    monkeypatch.setattr(dense, "_WORTH_FUSING", 100)
    weight = torch.ones(10, 3, device="cuda", requires_grad=True)
    outputs = [hr.linear(torch.ones(rows, 3, device="cuda"), weight, None, "relu") for rows in (9, 10)]
    assert [out.grad_fn.name() for out in outputs] == ["ReluBackward0", "linearBackward"]


@pytest.mark.parametrize("packed_as", ["float32", "bfloat16", "int8"])
def test_packed_layers(packed_as):
    x, weight, bias = (draw(shape, 0, torch.float32) for shape in [ROWS, (5, 8), (5,)])
    ours = hr.PackedLayers([(weight.cuda(), bias.cuda(), "relu")], packed_as)(x.cuda())
    assert ours.is_cuda
    expected = (x.double() @ weight.double().T + bias).relu()
    assert_near(ours, expected, float32_error=2e-6 if packed_as == "float32" else 0.02)
