import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hotrow as hr
from tests.jagged import reference
from tests.jagged.reference import INDEX_DTYPES, LAYOUTS, LENGTHS, ROW_SHAPES, offsets_of, random_array, with_gradients
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, assert_same_bits_on_any_thread_count

pytestmark = pytest.mark.kernels


def check_softmax(values, offsets):
    out, grad = with_gradients(lambda x: hr.jagged_softmax(x, offsets), values)
    expected, expected_grad = with_gradients(lambda x: reference.softmax(x, offsets), values, dtype=torch.float64)
    assert out.dtype == values.dtype
    # Each value is judged by its own size, or short sequences would hide the errors of long ones.
    assert_near(out, expected, magnitude=expected, float32_error=4e-6)
    assert_near(grad, expected_grad, magnitude=8 * expected + torch.finfo(values.dtype).tiny, roundings=2)


def check_select(values, offsets, indices):
    ours = with_gradients(lambda x: hr.jagged_index_select(x, offsets, indices)[0], values)
    exact = with_gradients(lambda x: reference.index_select(x, offsets, indices), values, dtype=torch.float64)
    assert_same_bits(ours[0], exact[0].to(values.dtype))
    assert_near(ours[1], exact[1])


@given(LENGTHS, ROW_SHAPES, st.sampled_from(FLOAT_DTYPES), LAYOUTS, INDEX_DTYPES)
def test_softmax(lengths, row, dtype, layout, index_dtype):
    check_softmax(random_array((sum(lengths), *row), dtype, layout), offsets_of(lengths, index_dtype))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_softmax_of_every_narrow_width(dtype):
    lengths = [*range(19), 33, 100]
    for cols in range(1, 19):
        check_softmax(random_array((sum(lengths), cols), dtype), offsets_of(lengths))


@pytest.mark.parametrize(("cols", "longest"), [(1, 50000), (3, 9000), (50, 4000), (3000, 70)])
def test_softmax_of_sequences_shared_by_threads(cols, longest):
    lengths = [5, 0, longest, 1, 9, longest // 2]
    values, offsets = random_array((sum(lengths), cols)), offsets_of(lengths)
    check_softmax(values, offsets)
    assert_same_bits_on_any_thread_count(
        lambda: with_gradients(lambda x: hr.jagged_softmax(x, offsets), values), counts=(1, 2, 5)
    )
    alone = hr.jagged_softmax(values[5 : 5 + longest].numpy(), [0, longest])
    assert_same_bits(hr.jagged_softmax(values, offsets)[5 : 5 + longest], alone)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("longest", [4, 8, 16, 17])
def test_softmax_of_many_short_sequences(longest, dtype):
    lengths = [(7 * i) % (longest + 1) for i in range(70)]
    values, offsets = random_array((sum(lengths),), dtype), offsets_of(lengths)
    check_softmax(values, offsets)
    alone = [hr.jagged_softmax(part, [0, len(part)]) for part in values.split(lengths)]
    assert_same_bits(hr.jagged_softmax(values, offsets), torch.cat(alone))


def test_softmax_that_bypasses_the_caches():
    values = random_array((50, 256))
    out = hr.jagged_softmax(values.repeat(600, 1), offsets_of([50] * 600))
    assert torch.equal(out, hr.jagged_softmax(values, [0, 50]).repeat(600, 1))


@pytest.mark.parametrize("length", [7, 9000])
@pytest.mark.parametrize("cols", [5, 20])
def test_extreme_values_keep_to_their_column_and_sequence(cols, length):
    values, offsets = random_array((length + 4, cols)), offsets_of([2, length, 2])
    values[2:-3, 0] = -torch.inf
    values[:, 1] = values[:, 1] * 1e4 - 1e6
    values[2, 2] = torch.nan
    values[2:-2, 3] = -torch.inf
    expected = reference.softmax(values.double(), offsets).float()
    torch.testing.assert_close(hr.jagged_softmax(values, offsets), expected, equal_nan=True, rtol=1e-5, atol=1e-30)


@given(LENGTHS, ROW_SHAPES, st.sampled_from(FLOAT_DTYPES), LAYOUTS, INDEX_DTYPES, st.data())
def test_index_select(lengths, row, dtype, layout, index_dtype, data):
    indices = data.draw(st.lists(st.integers(0, len(lengths) - 1), max_size=20)) if lengths else []
    values, offsets = random_array((sum(lengths), *row), dtype, layout), offsets_of(lengths, index_dtype)
    check_select(values, offsets, indices)
    expected = offsets_of([lengths[index] for index in indices], index_dtype)
    assert_same_bits(hr.jagged_index_select(values, offsets, indices)[1], expected)


@pytest.mark.parametrize("indices", [[1, 3, 1, 0], [3] * 700], ids=["one long", "one often"])
def test_selections_shared_by_threads(indices):
    lengths = [4, 9000, 0, 21, 2]
    values, offsets = random_array((sum(lengths), 37)), offsets_of(lengths)
    check_select(values, offsets, indices)
    assert_same_bits_on_any_thread_count(
        lambda: with_gradients(lambda x: hr.jagged_index_select(x, offsets, indices)[0], values), counts=(1, 2, 5)
    )


def test_selecting_ids():
    values, offsets = hr.jagged_index_select(np.arange(5) + 2**60, [0, 2, 2, 5], [2, 1, 0, 2])
    assert (values - 2**60).tolist() == [2, 3, 4, 0, 1, 2, 3, 4]
    assert offsets.tolist() == [0, 3, 3, 5, 8]
