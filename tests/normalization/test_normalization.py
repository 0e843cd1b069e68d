import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import hotrow as hr
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, assert_same_bits_on_any_thread_count, to_numpy

# Each has its number of parameters, our function and a reference.
OPERATIONS = {
    "layer_norm": (2, hr.layer_norm, lambda x, weight=None, bias=None: F.layer_norm(x, x.shape[-1:], weight, bias)),
    "rms_norm": (1, hr.rms_norm, lambda x, weight=None: F.rms_norm(x, x.shape[-1:], weight, 1e-6)),
    "softmax": (0, hr.softmax, lambda x: torch.softmax(x, -1)),
}
# Packed, one vector or less, kept in cache, and split.
EACH_PLAN = [2, 3, 13, 100, 5000, 21001]

pytestmark = pytest.mark.kernels
each_operation = pytest.mark.parametrize("operation", OPERATIONS)


def draw(operation, shape, dtype=torch.float32, seed=0):
    """The arguments, and a gradient for the result."""
    torch.manual_seed(seed)
    shapes = [shape, *[shape[-1:]] * OPERATIONS[operation][0]]
    return [torch.randn(each).to(dtype) for each in shapes], torch.randn(shape).to(dtype)


def with_gradients(function, arguments, grad):
    arguments = [None if argument is None else argument.detach().requires_grad_() for argument in arguments]
    out = function(*arguments)
    return [out, *torch.autograd.grad(out, [argument for argument in arguments if argument is not None], grad)]


def check(operation, arguments, grad):
    _, ours, reference = OPERATIONS[operation]
    actual = with_gradients(ours, arguments, grad)
    exact = [None if argument is None else argument.double() for argument in arguments]
    expected = with_gradients(reference, exact, grad.double())
    assert actual[0].dtype == grad.dtype
    assert_near(actual[0], expected[0])
    if operation == "softmax":
        # The gradient works from the rounded output.
        terms = expected[0].amax(-1, keepdim=True) * 2 * grad.abs().max()
    else:
        x = exact[0] - exact[0].mean(-1, keepdim=True) if operation == "layer_norm" else exact[0]
        largest_weight = 1 if arguments[1] is None else exact[1].abs().max()
        terms = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * grad.abs().max() * largest_weight
    assert_near(actual[1], expected[1], magnitude=terms, roundings=2 if operation == "softmax" else 1)
    column_terms = grad.double().abs().reshape(-1, grad.shape[-1]).sum(0).max()
    for pair in zip(actual[2:], expected[2:], strict=True):
        assert_near(*pair, magnitude=column_terms)


@each_operation
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_every_short_length_and_each_plan(operation, dtype):
    for cols in [*range(1, 19), 31, 32, 33, 48, 50, 129, 2049]:
        check(operation, *draw(operation, (19, cols), dtype))
    for shape in (2, 16384), (1, 16385), (5, 16385):
        check(operation, *draw(operation, shape, dtype))


@each_operation
@given(
    leading=st.lists(st.integers(1, 9), max_size=3),
    cols=st.integers(1, 300),
    dtype=st.sampled_from(FLOAT_DTYPES),
    present=st.tuples(st.booleans(), st.booleans()),
    layout=st.sampled_from(["contiguous", "wider", "stepped", "repeated"]),
    mean=st.sampled_from([0, 0.9, 5]),
)
def test_random_shapes_and_strides(operation, leading, cols, dtype, present, layout, mean):
    (x, *parameters), grad = draw(operation, (*leading, cols), dtype, seed=cols)
    x += mean
    if layout == "wider":
        x, grad = (torch.cat([each, each], -1)[..., :cols] for each in (x, grad))
    elif layout == "stepped":
        x, grad, *parameters = (each.repeat_interleave(2, -1)[..., ::2] for each in (x, grad, *parameters))
    elif layout == "repeated":
        grad = grad[:1].expand_as(x)
    check(operation, [x, *(each if keep else None for each, keep in zip(parameters, present, strict=False))], grad)


@each_operation
@pytest.mark.parametrize("shape", [(9001, 3), (3001, 24), (70, 3000), (7, 40001), (5, 70001), (13, 20001)], ids=str)
def test_many_chunks_have_the_same_bits_on_any_thread_count(operation, shape):
    arguments, grad = draw(operation, shape)
    check(operation, arguments, grad)
    assert_same_bits_on_any_thread_count(
        lambda: with_gradients(OPERATIONS[operation][1], arguments, grad), counts=(1, 2, 5)
    )


@each_operation
@pytest.mark.parametrize("cols", EACH_PLAN)
def test_a_row_does_not_depend_on_its_batch(operation, cols):
    (x, *parameters), _ = draw(operation, (6, cols))
    x[1] += 1000
    x[2, 0] = torch.nan
    ours = OPERATIONS[operation][1]
    together = ours(x, *parameters)
    assert together[2].isnan().all()
    for row in (0, 1, 3, 5):
        assert_same_bits(together[row], ours(x[row], *parameters))


@pytest.mark.cpu_only
@pytest.mark.parametrize("operation", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2], ids=str)
@pytest.mark.parametrize("cols", EACH_PLAN)
def test_norms_of_rows_whose_squares_overflow(operation, dtype, cols):
    (x, *parameters), grad = draw(operation, (7, cols), dtype)
    x[1] *= 1e19
    x[2] *= 1e30
    x[3] = 2.0**127 * x[3].sign()
    x[4] = -(2.0**127)  # of other huge constants, the reference leaves rounding errors
    x[5] *= 1e15
    grad[1:4] *= 1e6  # which keeps the gradients of x above the subnormals
    check(operation, [x, *parameters], grad)
    ours = OPERATIONS[operation][1]
    assert_same_bits(list(ours(x, *parameters)), [ours(row, *parameters) for row in x])
    assert not hr.layer_norm(torch.full((cols,), 3e30, dtype=dtype)).any()


@each_operation
@pytest.mark.parametrize("with_parameters", [False, True])
def test_second_derivatives(operation, with_parameters):
    arguments, grad = draw(operation, (2, 3, 11))
    arguments = arguments if with_parameters else arguments[:1]
    results = []
    for function, dtype in zip(OPERATIONS[operation][1:], (torch.float32, torch.float64), strict=True):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in arguments]
        slopes = torch.autograd.grad((function(*leaves).square() * grad).sum(), leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves))
    for pair in zip(*results, strict=True):
        assert_near(*pair)


def test_softmax_of_a_row_too_long_to_keep_its_terms():
    x = torch.randn(2**22 + 5, generator=torch.Generator().manual_seed(0))
    assert_near(hr.softmax(x), torch.softmax(x.double(), -1))


@pytest.mark.parametrize("cols", [1024, 32768])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2], ids=str)
def test_outputs_that_bypass_the_caches(dtype, cols):
    (x, *parameters), _ = draw("layer_norm", (1, cols), dtype)
    out = hr.layer_norm(x.expand((32 << 20) // x.nbytes, -1), *parameters)
    assert torch.equal(out, hr.layer_norm(x, *parameters).expand_as(out))


def test_variance_does_not_cancel():
    out = hr.layer_norm(np.array([40000, 40001, 40002, 40003], np.float32))
    np.testing.assert_allclose(out, [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-5)


@pytest.mark.parametrize("cols", EACH_PLAN)
def test_a_large_mean_costs_no_accuracy(cols):
    arguments, grad = draw("layer_norm", (5, cols))
    arguments[0] += torch.tensor([[40000], [0], [-3e5], [30], [1]])
    check("layer_norm", arguments, grad)
    constant = torch.tensor([[0.1], [1e10], [-3e25]]).expand(-1, cols)
    assert not hr.layer_norm(constant).any()


def test_sums_are_float32():
    assert (hr.rms_norm(torch.full((8,), 300, dtype=torch.float16)) == 1).all()
    assert (hr.softmax(torch.zeros(512, dtype=torch.bfloat16)) == 1 / 512).all()


@pytest.mark.parametrize("cols", EACH_PLAN)
def test_softmax_of_extreme_values(cols):
    x = torch.randn(5, cols, generator=torch.Generator().manual_seed(0))
    x[0, :-1] = -torch.inf
    x[1] = x[1] * 1e4 - 1e6
    x[2] = torch.finfo(torch.float32).min
    x[3] = -torch.inf
    x[4, -1] = torch.inf
    out = hr.softmax(x)
    assert_near(out[:3], torch.softmax(x[:3].double(), -1))
    assert not out[0, :-1].any()
    assert out[3:].isnan().all()


@pytest.mark.parametrize("cols", EACH_PLAN)
def test_zero_eps_keeps_parameter_gradients_finite(cols):
    arguments, grad = draw("layer_norm", (3, cols))
    assert all(each.isfinite().all() for each in with_gradients(lambda *a: hr.layer_norm(*a, eps=0), arguments, grad))


@each_operation
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_ndarrays_give_the_same_bits(operation, dtype):
    arguments, _ = draw(operation, (4, 5, 37), dtype)
    ours = OPERATIONS[operation][1]
    out = ours(to_numpy(arguments[0])[::-1], *map(to_numpy, arguments[1:]))
    assert isinstance(out, np.ndarray)
    assert_same_bits(out[::-1], ours(*arguments))


@each_operation
@pytest.mark.parametrize("shape", [(0, 7), (3, 0), (2, 0, 20000)], ids=str)
def test_empty_inputs(operation, shape):
    arguments, grad = draw(operation, shape)
    out, *grads = with_gradients(OPERATIONS[operation][1], arguments, grad)
    assert out.shape == shape
    assert_same_bits(grads, [torch.zeros_like(argument) for argument in arguments])


def test_float32_parameters_with_16_bit_rows():
    (x, weight, bias), grad = draw("layer_norm", (40, 70))
    check("layer_norm", [x.bfloat16(), weight, bias.half()], grad.bfloat16())


@pytest.mark.parametrize("weight_dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("bias_dtype", FLOAT_DTYPES, ids=str)
def test_the_dtypes_of_long_parameters_do_not_change_the_bits(weight_dtype, bias_dtype):
    (x, weight, bias), _ = draw("layer_norm", (2, 3001), torch.bfloat16)
    weight, bias = weight.to(weight_dtype), bias.to(bias_dtype)
    assert_same_bits(hr.layer_norm(x, weight, bias), hr.layer_norm(x, weight.float(), bias.float()))
