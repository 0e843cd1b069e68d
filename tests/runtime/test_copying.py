"""Strided arguments are copied by hotrow itself. Selecting the only sequence of a batch shows that copy as it is."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hotrow as hr
from tests.support import assert_same_bits


def copied(array):
    return hr.jagged_index_select(array, [0, len(array)], [0])[0]


@given(st.data(), st.sampled_from(["uint8", "float16", "float32", "int64", "complex128"]))
def test_any_view_of_any_element_size(data, dtype):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 17, 40]), min_size=1, max_size=4))
    array = (np.arange(np.prod(shape)) % 2003).astype(dtype).reshape(shape)
    array = array[tuple(slice(None, None, data.draw(st.sampled_from([1, 1, 2, 3, -1]))) for _ in shape)]
    array = np.broadcast_to(array[..., None], (*array.shape, data.draw(st.sampled_from([1, 5]))))
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    assert_same_bits(copied(array), array.copy())


@pytest.mark.parametrize("shape", [(1009, 131), (3, 10_007), (10_007, 3), (5, 301, 203)])
def test_views_of_many_tiles(shape):
    array = np.random.default_rng(0).random(shape, np.float32)
    for view in array.T, array[..., ::2], array[..., 1:], array.swapaxes(-1, -2):
        assert_same_bits(copied(view), view.copy())
