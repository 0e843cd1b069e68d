from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hotrow as hr
from tests.attention.reference import offsets_of, with_gradients
from tests.dense.operands import operand
from tests.jagged import reference
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, to_numpy

pytestmark = pytest.mark.kernels

# Around the edges of vectors and of slices.
lengths = st.lists(st.one_of(st.integers(0, 9), st.sampled_from([16, 33, 1025, 2100])), max_size=4)
row_shapes = st.sampled_from([(), (1,), (3,), (16,), (2, 5), (75,), (0,)])
index_dtypes = st.sampled_from([torch.int32, torch.int64])


@given(lengths, row_shapes, st.sampled_from(FLOAT_DTYPES), st.sampled_from(["sum", "mean", "max"]), index_dtypes)
def test_reductions_match_float64(lengths, shape, dtype, mode, index_dtype):
    values, grad = (operand((rows, *shape), dtype=dtype) for rows in (sum(lengths), len(lengths)))
    options = {"offsets": offsets_of(lengths, index_dtype), "mode": mode}
    results = with_gradients(partial(hr.jagged_reduce, **options), [values], grad)
    out, by_values = with_gradients(partial(reference.reduce, **options), [values.double()], grad)
    assert {result.dtype for result in results} == {dtype}
    assert_near(results[0], out, magnitude=reference.reduce(values.double().abs(), **options))
    assert_near(results[1], by_values)
    assert_same_bits(hr.jagged_reduce(to_numpy(values), options["offsets"].tolist(), mode), results[0])


@given(lengths, row_shapes, st.sampled_from([torch.bool, torch.int64, torch.float64, *FLOAT_DTYPES]), index_dtypes)
def test_repeats_and_positions_are_exact(lengths, shape, dtype, index_dtype):
    rows, offsets = (9 * operand((len(lengths), *shape))).to(dtype), offsets_of(lengths, index_dtype)
    assert_same_bits(hr.jagged_repeat(rows, offsets), reference.repeat(rows, offsets))
    assert_same_bits(hr.jagged_positions(offsets, total=sum(lengths)), reference.positions(offsets))


@pytest.mark.parametrize("length", [6, 3000])
def test_the_first_maximum_or_nan_takes_the_gradient(length):
    values = torch.zeros(length, 4)
    values[[1, -1], 0], values[[2, -2], 1], values[:, 2], values[-1, 3] = 7, torch.nan, -torch.inf, torch.nan
    out, grad = with_gradients(lambda x: hr.jagged_reduce(x, [0, length], "max"), [values], torch.ones(1, 4))
    torch.testing.assert_close(out, torch.tensor([[7, torch.nan, -torch.inf, torch.nan]]), equal_nan=True)
    assert grad.T.nonzero().tolist() == [[0, 1], [1, 2], [2, 0], [3, length - 1]]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("place", [0, 5, 15, 16, 40])
def test_the_maximum_of_one_column_finds_a_nan_anywhere(place, dtype):
    values = -1 - torch.arange(44.0).to(dtype)
    values[2 + place] = torch.nan
    expected = torch.tensor([-1, 0, torch.nan, -44], dtype=dtype)
    torch.testing.assert_close(hr.jagged_reduce(values, [0, 2, 2, 43, 44], "max"), expected, equal_nan=True)


def test_second_derivatives():
    def penalty_gradient(reduce, repeat, x):
        offsets = torch.tensor([0, 2, 2, 7])
        loss = (repeat(reduce(x.requires_grad_(), offsets, "mean"), offsets) * x).square().sum()
        return torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(), x)[0]

    x = operand((7, 3))
    expected = penalty_gradient(reference.reduce, reference.repeat, x.double())
    assert_near(penalty_gradient(hr.jagged_reduce, hr.jagged_repeat, x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hr.jagged_reduce(torch.ones(3), [0, 3], "min"), "'sum', 'mean' or 'max'"),
        (lambda: hr.jagged_reduce(torch.ones(3), [0, 4]), "end at 3"),
        (lambda: hr.jagged_repeat(torch.ones(3), [0, 4]), "one row for each of the 1 sequences"),
        (lambda: hr.jagged_repeat(torch.ones(1), [0, 4], total=5), "end at 5"),
        (lambda: hr.jagged_positions([0, 4, 3]), "never decrease"),
        (lambda: hr.jagged_positions([0, 4], total=-1), "total must be from 0"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
