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
@pytest.mark.parametrize("dim", [1, 16, 37, 128, 129, 1024, 1025])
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


def joined_reference(dense, x):
    return torch.cat([dense, reference(torch.cat([dense[:, None], x], 1))], 1)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@given(batch=st.integers(0, 4), features=sizes, dim=sizes, layout=layouts, other_layout=layouts, is_wider=st.booleans())
def test_a_dense_feature_comes_first(dtype, batch, features, dim, layout, other_layout, is_wider):
    dense, x = operand((batch, dim), other_layout, dtype, 2), operand((batch, features, dim), layout, dtype)
    x = x.float() if is_wider else x
    (ours, exact), (_, positive) = leaves(dense, x), leaves(dense.abs(), x.abs())
    result = hr.dot_interaction(ours[1], dense=ours[0])
    expected, bound = joined_reference(*exact), joined_reference(*positive)
    assert result.dtype == dense.dtype
    assert_near(result, expected, magnitude=bound * (4 if "broadcast" in (layout, other_layout) else 1))
    assert_same_bits(hr.dot_interaction(to_numpy(x), dense=to_numpy(dense)), result)
    grad = operand(result.shape, other_layout, dtype, 1)
    result.backward(grad)
    expected.backward(grad.double())
    bound.backward(grad.double().abs())
    for leaf, exact_leaf, positive_leaf in zip(ours, exact, positive, strict=True):
        # A GPU rounds the dense feature's gradient before it adds that of its copy.
        assert_near(leaf.grad.to(dense.dtype), exact_leaf.grad, magnitude=positive_leaf.grad, roundings=2)


def test_autocast_sets_the_dtype_beside_a_dense_feature():
    (dense, x), exact = leaves(operand((5, 16), seed=1).bfloat16().float(), operand((5, 9, 16)).bfloat16().float())
    with torch.autocast("cpu", torch.bfloat16):
        result = hr.dot_interaction(x, dense=dense)
    assert result.dtype == torch.bfloat16
    assert_near(result, joined_reference(*exact))


def test_a_dense_feature_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"dense must have the shape \[4, 6\] to match x, not \[4, 5\]"):
        hr.dot_interaction(torch.ones(4, 3, 6), dense=torch.ones(4, 5))
