"""Dropout against its generator's formula in NumPy, against chance, and under torch's tools."""

import math
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import hotrow as hr
from tests.dense.dropout_reference import kept
from tests.robustness.variants import layouts
from tests.support import FLOAT_DTYPES, assert_same_bits, to_numpy

BACKEND = os.environ.get("HOTROW_TEST_COMPILER", "aot_eager")
SIGMAS = 4.5


def mask(size, p, seed):
    return hr.dropout(np.ones(size, np.float32), p, seed=seed) != 0


def torchs_scale(p, dtype):
    torch.manual_seed(0)
    return F.dropout(torch.ones(20_000, dtype=dtype), p).max()


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("p", [1e-3, 0.1, 0.3, 0.5, 0.77, 0.999, 1])
def test_the_bits_are_the_formulas_with_torchs_scale(dtype, p):
    scale = torchs_scale(p, dtype)
    for seed, shape in enumerate([(), (0, 3), (7,), (4, 8), (3, 11, 5), (2, 4104), (12_301,)]):
        x, grad = torch.randn(shape).to(dtype).requires_grad_(), torch.randn(shape).to(dtype)
        factors = kept(shape, p, seed << 60) * scale
        out = hr.dropout(x, p, seed=seed << 60)
        assert_same_bits([out, *torch.autograd.grad(out, x, grad)], [x * factors, grad * factors])
        assert_same_bits(hr.dropout(to_numpy(x), p, seed=seed << 60), out)


@pytest.mark.kernels
@pytest.mark.cpu_only
def test_a_result_that_bypasses_the_caches():
    size, start = (4 << 20) + 5, 1023 * 4096
    out = hr.dropout(np.ones(size, np.float32), 0.5, seed=3)
    assert_same_bits(out[:5000], 2 * kept([5000], 0.5, 3).float())
    assert_same_bits(out[start:], 2 * kept([size - start], 0.5, 3, start).float())


def test_the_mask_does_not_depend_on_the_strides():
    x = torch.randn(6, 10, 7)
    for _, laid_out, _ in [*layouts(x), *layouts(x.numpy())]:
        assert_same_bits(hr.dropout(laid_out, 0.4, seed=1) != 0, kept(x.shape, 0.4, 1))


def test_what_is_not_finite_stays_so_as_in_torch():
    assert hr.dropout(torch.tensor([math.inf, -math.inf, math.nan]), 1).isnan().all()


@pytest.mark.cpu_only
@pytest.mark.parametrize("p", [2**-16, 0.1, 0.5, 1 - 2**-16])
def test_the_fraction_dropped(p):
    size = 1 << 23
    assert abs(size - np.count_nonzero(mask(size, p, 5)) - size * p) < SIGMAS * math.sqrt(size * p * (1 - p))


@pytest.mark.cpu_only
def test_neither_neighbours_nor_seeds_are_correlated():
    size = 1 << 20
    first = mask(size, 0.5, 0)
    others = [np.roll(first, lag) for lag in (1, 2, 3, 8, 64, 1024, 2048, 4096, 4097, 8192)]
    for other in *others, *(mask(size, 0.5, seed) for seed in (1, 2, 1 << 32, 1 << 62)):
        assert abs(np.count_nonzero(first == other) - size / 2) < SIGMAS * math.sqrt(size / 4)
    for axis in 0, 1:  # the counts of rows and of columns vary as much as chance has it, and no less
        counts = first.reshape(-1, 4096).sum(axis)
        variance = np.mean((counts - size / len(counts) / 2) ** 2) / (size / len(counts) / 4)
        assert abs(variance - 1) < SIGMAS * math.sqrt(2 / len(counts))


@pytest.mark.parametrize(("x", "seed"), [(torch.ones(200), torch.manual_seed), (np.ones(200, "f"), np.random.seed)])
def test_the_global_generator_decides(x, seed):
    seed(1)
    first, second = hr.dropout(x, 0.5), hr.dropout(x, 0.5)
    assert (first != second).any()
    seed(1)
    assert hr.dropout(x, 0.0) is x and hr.dropout(x, 0.5, training=False) is x
    hr.dropout(x, 0.5, seed=7)  # none of these three draws
    assert_same_bits([hr.dropout(x, 0.5), hr.dropout(x, 0.5)], [first, second])


def test_only_the_seed_is_saved():
    assert [each.shape for each in hr.dropout(torch.ones(99, requires_grad=True), 0.5).grad_fn.saved_tensors] == [()]


def test_second_derivatives():
    x = torch.randn(100, requires_grad=True)
    (grad,) = torch.autograd.grad(hr.dropout(x, 0.5, seed=2).square().sum(), x, create_graph=True)
    assert_same_bits(torch.autograd.grad(grad.sum(), x)[0], 8 * kept(x.shape, 0.5, 2).float())


def test_autocast_keeps_the_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        assert [hr.dropout(torch.ones(3, dtype=dtype), 0.5).dtype for dtype in FLOAT_DTYPES] == FLOAT_DTYPES


def twice(x):
    """Each result is its own derivative at 1, and needs the dropped values for that."""
    return hr.dropout(x, 0.5).square() / 2, hr.nn.Dropout(0.5)(x).square() / 2


def assert_new_masks_that_backward_matches(function):
    masks = set()
    for size in 200, 200, 300:
        x = torch.ones(size, requires_grad=True)
        first, second = function(x)
        (first + 3 * second).sum().backward()
        assert_same_bits(x.grad, 2 * (first + 3 * second))
        masks |= {tuple(each[:200].tolist()) for each in (first, second)}
    assert len(masks) == 6


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    assert_new_masks_that_backward_matches(lambda x: checkpoint(twice, x, use_reentrant=reentrant))


@pytest.mark.cpu_only
@pytest.mark.parametrize("function", [twice, lambda x: checkpoint(twice, x, use_reentrant=False)], ids=["", "again"])
def test_compiled(function):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=BACKEND, fullgraph=True, dynamic=True)
    assert_new_masks_that_backward_matches(compiled)
    results = [(torch.manual_seed(1), compiled(torch.ones(200, requires_grad=True)))[1] for _ in range(2)]
    assert_same_bits(*results)


@pytest.mark.cpu_only
def test_a_given_seed_does_not_make_a_graph_of_its_own():
    torch.compiler.reset()
    compiled, x = torch.compile(hr.dropout, backend=BACKEND, fullgraph=True), torch.ones(50)
    for seed in range(12):  # more than torch would compile
        assert_same_bits(compiled(x, 0.5, seed=seed << 40), hr.dropout(x, 0.5, seed=seed << 40))


def test_the_module_in_place():
    x = torch.ones(100, requires_grad=True)
    hidden = x * 1
    assert hr.nn.Dropout(0.5, inplace=True)(hidden) is hidden
    hidden.sum().backward()
    assert_same_bits(x.grad, hidden)
    assert set(hidden.tolist()) == {0, 2}
    with pytest.raises(RuntimeError, match="leaf"):
        hr.nn.Dropout(0.5, inplace=True)(x)


def test_the_module_hands_torch_the_rest():
    module, ids = hr.nn.Dropout(0.5), torch.arange(3)
    assert set(module(torch.ones(100, dtype=torch.float64)).tolist()) == {0, 2}
    assert module(torch.ones(3, device="meta")).is_meta
    assert torch.fx.symbolic_trace(module)(torch.ones(3)).shape == (3,)
    assert module.eval()(ids) is ids


@pytest.mark.parametrize(
    ("x", "seed", "p"),
    [
        (torch.ones(3, dtype=torch.int8), torch.tensor(1), 0.5),
        (torch.ones(3), torch.tensor(1, dtype=torch.int8), 0.5),
        (torch.ones(3), torch.ones(0, dtype=torch.int64), 0.5),
        (torch.ones(3), torch.tensor(1), math.nan),
    ],
)
def test_bad_operands_are_refused_below_the_facade(x, seed, p):
    with pytest.raises((TypeError, ValueError)):
        hr.ops.dropout._DROPOUT(x, seed, p)
