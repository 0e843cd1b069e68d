import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import hotrow as hr
from tests.support import assert_near

X = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hr.softmax(X.double()), TypeError, r"cast it with \.float\(\)"),
        (lambda: hr.rms_norm(np.ones(3)), TypeError, "astype"),
        (lambda: hr.layer_norm([1.0, 2.0]), TypeError, "not list"),
        (lambda: hr.softmax(torch.tensor(1.0)), ValueError, "at least one axis"),
        (lambda: hr.layer_norm(X, torch.ones(3)), ValueError, r"weight must have the shape \[4\]"),
        (lambda: hr.layer_norm(X, None, torch.ones(1, 4)), ValueError, r"bias must have the shape \[4\]"),
        (lambda: hr.rms_norm(X, torch.ones(4).long()), TypeError, "weight is int64"),
        (lambda: hr.rms_norm(X, np.ones(4, np.float32)), TypeError, "mix NumPy"),
        (lambda: hr.layer_norm(X, eps=-1), ValueError, "eps"),
        (lambda: hr.rms_norm(X, eps=float("nan")), ValueError, "eps"),
        (lambda: hr.nn.LayerNorm(5, elementwise_affine=False)(X), ValueError, r"must end with \[5\]"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shape", [6, (5, 6)], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False, "eps": 0.1}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {}),
        ("RMSNorm", {"elementwise_affine": False, "eps": 0.1}),
    ],
)
def test_modules_stand_in_for_torch(name, options, shape):
    torch.manual_seed(0)
    ours, theirs = (getattr(package, name)(shape, **options) for package in (hr.nn, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x, grad = (torch.randn(3, 5, 6) * 1e-3).requires_grad_(), torch.randn(3, 5, 6)  # small, so that eps matters
    results = []
    for module in (ours, theirs):
        out = module(x)
        results.append([out, *torch.autograd.grad(out, [x, *module.parameters()], grad)])
    for pair in zip(*results, strict=True):
        assert_near(*pair)


def test_default_eps_of_a_16_bit_rms_norm_is_torchs():
    x = torch.full((2, 8), 1e-3, dtype=torch.bfloat16)
    assert torch.equal(hr.nn.RMSNorm(8, dtype=x.dtype)(x), torch.nn.RMSNorm(8, dtype=x.dtype)(x))


def test_only_the_bias_is_trained():
    bias = torch.zeros(4, requires_grad=True)
    hr.layer_norm(X, torch.ones(4), bias).sum().backward()
    assert bias.grad.tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("recording", [False, True])
def test_forward_mode_derivatives_are_refused_rather_than_dropped(recording):
    with torch.set_grad_enabled(recording), forward_ad.dual_level():
        assert hr.softmax(torch.ones(2)).tolist() == [0.5, 0.5]
        with pytest.raises(NotImplementedError, match="jvp"):
            hr.softmax(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_vmap():
    x = torch.randn(3, 5)
    assert torch.equal(torch.func.vmap(hr.softmax)(x), hr.softmax(x))
