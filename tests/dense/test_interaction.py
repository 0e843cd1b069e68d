import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hotrow as hr
from tests.dense.operands import layouts, leaves, operand, sizes
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, assert_same_bits_on_any_thread_count, to_numpy


def reference(x):
    rows, cols = torch.tril_indices(x.shape[1], x.shape[1], -1)
    return (x @ x.mT)[:, rows, cols]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@given(batch=st.integers(0, 4), features=sizes, dim=sizes, layout=layouts, grad_layout=layouts)
def test_values_and_gradients_match_float64(dtype, batch, features, dim, layout, grad_layout):
    x = operand((batch, features, dim), layout, dtype)
    (ours,), (exact,) = leaves(x)
    _, (positive,) = leaves(x.abs())
    result, expected, bound = hr.dot_interaction(ours), reference(exact), reference(positive)
    assert_near(result, expected, magnitude=bound * (4 if layout == "broadcast" else 1))
    assert_same_bits(hr.dot_interaction(to_numpy(x)), result)
    grad = operand(result.shape, grad_layout, dtype, 1)
    result.backward(grad)
    expected.backward(grad.double())
    bound.backward(grad.double().abs())
    assert_near(ours.grad, exact.grad, magnitude=positive.grad)


@pytest.mark.kernels
@pytest.mark.parametrize("features", [2, 6, 7])
@pytest.mark.parametrize("dim", [1, 16, 37, 1024, 1025])
def test_few_features(features, dim):
    x = operand((3, features, dim))
    assert_near(hr.dot_interaction(x), reference(x.double()), magnitude=reference(x.double().abs()))


def test_the_bits_do_not_depend_on_the_threads():
    def interact():
        x = operand((301, 27, 16)).requires_grad_()
        result = hr.dot_interaction(x)
        result.square().sum().backward()
        return result, x.grad

    assert_same_bits_on_any_thread_count(interact)


def test_other_ranks_are_refused():
    with pytest.raises(ValueError, match=r"x must have the shape \[B, F, D\], not \[4, 5\]"):
        hr.dot_interaction(torch.ones(4, 5))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("shape", [(9, 2, 1), (9, 2, 16), (9, 3, 5), (9, 6, 1), (9, 6, 5), (9, 4, 37)])
def test_gradients_of_few_features(dtype, shape):
    (x,), (exact,) = leaves(operand(shape, "padded", dtype))
    result, expected = hr.dot_interaction(x), reference(exact)
    assert_near(result, expected)
    grad = operand(result.shape, dtype=dtype, seed=1)
    assert_near(*torch.autograd.grad(result, x, grad), *torch.autograd.grad(expected, exact, grad.double()))
