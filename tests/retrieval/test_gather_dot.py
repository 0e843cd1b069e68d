import math

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.retrieval import reference
from tests.retrieval.reference import draw
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, to_numpy

pytestmark = pytest.mark.kernels

# Rows, items, dim and ids in a row.
SHAPES = [
    (0, 4, 3, 2),
    (3, 0, 3, 2),
    (3, 4, 0, 2),
    (3, 4, 5, 0),
    (1, 1, 1, 1),
    (70, 9, 16, 16),
    (33, 500, 50, 37),
    (5, 20, 259, 3),
]


def with_gradients(function, x, weight, ids, grad):
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    out = function(*leaves, ids)
    return out, *torch.autograd.grad(out, leaves, grad)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_values_and_gradients_match_float64(shape, dtype):
    rows, items, dim, k = shape
    random = np.random.default_rng(shape)
    x, weight, grad = (draw(random, *each, dtype=dtype) for each in [(rows, dim), (items, dim), (rows, k)])
    ids = torch.from_numpy(random.integers(-1, items, (rows, k)))
    found = with_gradients(hr.gather_dot, x, weight, ids, grad)
    expected = with_gradients(reference.gather_dot, x.double(), weight.double(), ids, grad.double())
    sizes = with_gradients(reference.gather_dot, x.double().abs(), weight.double().abs(), ids, grad.double().abs())
    for ours, theirs, magnitude in zip(found, expected, sizes, strict=True):
        assert ours.dtype is dtype
        assert_near(ours, theirs, magnitude=magnitude)
    assert_same_bits(hr.gather_dot(x, weight, ids.numpy()), found[0])
    assert_same_bits(hr.gather_dot(*map(to_numpy, (x, weight, ids.int()))), found[0])


def test_nan_reaches_only_the_pairs_that_hold_it():
    x, weight = torch.tensor([[1.0], [math.nan]]), torch.tensor([[2.0], [math.nan]])
    grad = torch.tensor([[1, math.nan], [1, 1]])
    out, grad_x, grad_weight = with_gradients(hr.gather_dot, x, weight, torch.tensor([[0, -1], [-1, -1]]), grad)
    assert (out.tolist(), grad_x.tolist(), grad_weight.tolist()) == ([[2, 0], [0, 0]], [[2], [0]], [[1], [0]])


@pytest.mark.parametrize("bad", [-2, 4])
def test_an_id_that_is_no_item_is_refused(bad):
    with pytest.raises(IndexError, match=f"ids holds {bad}, but there are 4 items"):
        hr.gather_dot(torch.ones(1, 3), torch.ones(4, 3), torch.tensor([[0, bad]]))
