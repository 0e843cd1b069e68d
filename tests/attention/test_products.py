import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hotrow as hr
from tests.attention import reference
from tests.attention.reference import offsets_of, with_gradients
from tests.dense.operands import layouts, operand, sizes
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, assert_same_bits_on_any_thread_count, to_numpy

pytestmark = pytest.mark.kernels

widths = st.one_of(st.just((1, 1)), st.tuples(sizes, sizes))
dtypes = st.sampled_from(FLOAT_DTYPES)


def check(ours, theirs, arrays, grad):
    expected = with_gradients(theirs, [array.double() for array in arrays], grad)
    magnitudes = with_gradients(theirs, [array.double().abs() for array in arrays], grad.abs())
    for actual, value, magnitude in zip(with_gradients(ours, arrays, grad), expected, magnitudes, strict=True):
        assert actual.dtype == grad.dtype
        assert_near(actual, value, magnitude=magnitude)


def check_dense_bmm(lengths, k, n, dtype, layout="contiguous", dense_layout="contiguous"):
    offsets, total = offsets_of(lengths), sum(lengths)
    arrays = operand((total, k), layout, dtype), operand((len(lengths), k, n), dense_layout, dtype, 1)
    grad = operand((total, n), layout, dtype, 2)

    def ours(values, dense):
        return hr.jagged_dense_bmm(values, offsets, dense)

    check(ours, lambda values, dense: reference.dense_bmm(values, offsets, dense), arrays, grad)
    return lambda: with_gradients(ours, arrays, grad)


@given(lengths=reference.lengths, widths=widths, dtype=dtypes, layout=layouts, dense_layout=layouts)
def test_jagged_dense_bmm_matches_float64(lengths, widths, dtype, layout, dense_layout):
    check_dense_bmm(lengths, *widths, dtype, layout, dense_layout)


@given(lengths=reference.lengths, widths=widths, dtype=dtypes, x_layout=layouts, y_layout=layouts)
def test_jagged_jagged_bmm_matches_float64(lengths, widths, dtype, x_layout, y_layout):
    (m, n), offsets, total = widths, offsets_of(lengths, torch.int32), sum(lengths)
    check(
        lambda x, y: hr.jagged_jagged_bmm(x, y, offsets),
        lambda x, y: reference.jagged_bmm(x, y, offsets),
        (operand((total, m), x_layout, dtype), operand((total, n), y_layout, dtype, 1)),
        operand((len(lengths), m, n), y_layout, dtype, 2),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("lengths", "k", "n"),
    [
        ([2, 70_001, 0, 33], 1, 1),
        ([0, 3001, 5, 700], 25, 50),
        ([9000, 1], 40, 1),
        ([3], 300, 520),
        ([500], 120, 100),
        ([150, 0], 130, 257),
    ],
)
def test_uneven_work_is_right_and_keeps_its_bits(lengths, k, n, dtype):
    assert_same_bits_on_any_thread_count(check_dense_bmm(lengths, k, n, dtype), counts=(1, 2, 7))


def test_numpy_arrays_give_the_same_bits():
    x, dense, offsets = operand((40, 9)), operand((3, 9, 20)), offsets_of([25, 0, 15])
    y = hr.jagged_dense_bmm(x, offsets, dense)
    assert_same_bits(hr.jagged_dense_bmm(to_numpy(x), offsets.tolist(), to_numpy(dense.flip(0))[::-1]), y)
    assert_same_bits(
        hr.jagged_jagged_bmm(to_numpy(x), to_numpy(y), offsets.numpy()), hr.jagged_jagged_bmm(x, y, offsets)
    )


def test_second_derivatives():
    offsets = offsets_of([4, 0, 9])

    def penalty(product):
        def compute(x, y):
            (slope,) = torch.autograd.grad(product(x, y, offsets).square().sum(), x, create_graph=True)
            return slope

        return compute

    check(
        penalty(hr.jagged_jagged_bmm),
        penalty(reference.jagged_bmm),
        (operand((13, 3)), operand((13, 5))),
        operand((13, 3)),
    )
