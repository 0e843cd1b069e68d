import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hotrow as hr
from tests.dense.operands import depths, layouts, leaves, operand, sizes
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, assert_same_bits_on_any_thread_count, to_numpy


def check_with_gradients(a, b, roundings=1):
    ours, exact = leaves(a, b)
    _, positive = leaves(a.abs(), b.abs())
    result, expected, bound = hr.matmul(*ours), exact[0] @ exact[1], positive[0] @ positive[1]
    assert_near(result, expected, magnitude=bound)
    assert_same_bits(hr.matmul(to_numpy(a), to_numpy(b)), result)
    grad = operand(result.shape, dtype=a.dtype, seed=3)
    result.backward(grad)
    expected.backward(grad.double())
    bound.backward(grad.double().abs())
    for mine, reference, size in zip(ours, exact, positive, strict=True):
        assert_near(mine.grad, reference.grad, magnitude=size.grad, roundings=roundings)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@given(m=sizes, n=sizes, k=depths, a_layout=layouts, b_layout=layouts.filter(lambda name: name != "broadcast"))
def test_matrices_match_float64(dtype, m, n, k, a_layout, b_layout):
    check_with_gradients(operand((m, k), a_layout, dtype, 1), operand((k, n), b_layout, dtype, 2))


@pytest.mark.kernels
@pytest.mark.parametrize("k", range(1, 6))
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_shallow_products(k, layout):
    check_with_gradients(operand((50, k), layout, seed=1), operand((k, 200), layout, seed=2))


@pytest.mark.kernels
@given(
    batches=st.sampled_from([((3,), (3,)), ((2, 1), (5,)), ((), (4,)), ((2, 3), ()), ((0,), (1,)), ((40,), (40,))]),
    m=st.integers(0, 9),
    n=st.sampled_from([1, 5, 70]),
    k=st.sampled_from([0, 7, 1100]),
    layout=layouts,
)
def test_batches_broadcast(batches, m, n, k, layout):
    check_with_gradients(operand((*batches[0], m, k), layout, seed=1), operand((*batches[1], k, n), seed=2))


@pytest.mark.kernels
@given(m=st.integers(1, 9), n=st.integers(1, 17), k=st.integers(1, 9), a_layout=layouts, turned=st.booleans())
def test_many_small_products(m, n, k, a_layout, turned):
    b = operand((3, k, n), "transposed" if turned else "contiguous", seed=2)
    check_with_gradients(operand((2, 3, m, k), a_layout, seed=1), b)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "padded"])
def test_batches_of_each_unplanned_kind(dtype, layout):
    for m, n, k in (1, 1, 1), (3, 3, 3), (2, 2, 40), (61, 1, 67), (1, 61, 67), (37, 41, 1), (7, 17, 5), (2, 35, 33):
        check_with_gradients(operand((2, 5, m, k), layout, dtype, 1), operand((2, 5, k, n), layout, dtype, 2))


@pytest.mark.parametrize("shapes", [((7,), (7,)), ((7,), (7, 3)), ((3, 7), (7,)), ((7,), (2, 7, 3)), ((2, 3, 7), (7,))])
def test_vectors(shapes):
    check_with_gradients(operand(shapes[0]), operand(shapes[1], seed=1))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("width", [2, 3, 4, 5, 7, 8, 15])
def test_a_tall_narrow_matrix_by_a_vector(request, dtype, width):
    vector = operand((width,), dtype=dtype, seed=2)
    for rows in 16, 67, 20_011:
        matrix = operand((rows, width), dtype=dtype, seed=1)
        check_with_gradients(matrix, vector)
        if request.config.getoption("backend") == "cpu":  # cuBLAS picks its kernel by the number of rows
            assert_same_bits(hr.matmul(matrix[:3], vector), hr.matmul(matrix, vector)[:3])
    weights = operand((rows,), dtype=dtype)
    assert_same_bits_on_any_thread_count(lambda: hr.matmul(weights, matrix))
    assert_same_bits_on_any_thread_count(lambda: hr.matmul(weights[:, None], vector[None]))
    matrix[-1, 0] = torch.nan
    assert hr.matmul(matrix, vector).isnan().nonzero().tolist() == [[rows - 1]]
    assert hr.matmul(weights, matrix).isnan().nonzero().tolist() == [[0]]


@pytest.mark.kernels
@pytest.mark.parametrize(
    "shape", [(1, 13, 64, 20_000), (3, 20, 20, 3000), (5, 100, 90, 80), (1, 1, 1, 100_000), (9000, 3, 3, 3)]
)
def test_the_bits_do_not_depend_on_the_threads(shape):
    batch, m, n, k = shape
    a, b = operand((batch, m, k), "transposed"), operand((batch, k, n), seed=1)
    assert_same_bits_on_any_thread_count(lambda: hr.matmul(a, b))


@pytest.mark.parametrize("shapes", [((2, 3), (4, 5)), ((), (1,)), ((3,), (4,)), ((2, 3, 4), (5, 4, 3))])
def test_shapes_that_do_not_fit_are_named(shapes):
    with pytest.raises(ValueError, match=r"cannot multiply|do not broadcast"):
        hr.matmul(torch.ones(shapes[0]), torch.ones(shapes[1]))
