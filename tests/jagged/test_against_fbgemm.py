import pytest
import torch

import hotrow as hr
from tests.jagged.reference import offsets_of, random_array, with_gradients
from tests.support import assert_near, assert_same_bits

pytest.importorskip("fbgemm_gpu")
fbgemm = torch.ops.fbgemm

LENGTHS = [3, 0, 9, 1, 20, 0, 6]
OFFSETS = offsets_of(LENGTHS)
INDICES = torch.tensor([4, 1, 0, 4, 6])


@pytest.mark.parametrize("cols", [1, 5, 32])
@pytest.mark.parametrize("outer", [[], [offsets_of([2, 0, 5])]], ids=["flat", "nested"])
def test_padded_form_and_elementwise(outer, cols):
    levels, lengths = [*outer, OFFSETS], [4] * len(outer) + [8]
    values, dense = random_array((39, cols)), random_array((len(levels[0]) - 1, *lengths, cols), seed=2)
    for ours, theirs, *arguments in [
        (
            lambda x: hr.jagged_to_padded_dense(x, levels, lengths, -1),
            lambda x: fbgemm.jagged_to_padded_dense(x, levels, lengths, -1),
            values,
        ),
        (lambda y: hr.dense_to_jagged(y, levels), lambda y: fbgemm.dense_to_jagged(y, levels)[0], dense),
        (
            lambda x, y: hr.jagged_dense_add(x, levels, y),
            lambda x, y: fbgemm.jagged_dense_elementwise_add_jagged_output(x, levels, y)[0],
            values,
            dense,
        ),
        (
            lambda x, y: hr.jagged_dense_mul(x, levels, y),
            lambda x, y: fbgemm.jagged_dense_elementwise_mul(x, levels, y)[0],
            values,
            dense,
        ),
    ]:
        for pair in zip(with_gradients(ours, *arguments), with_gradients(theirs, *arguments), strict=True):
            assert_near(*pair, float32_error=0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: hr.jagged_softmax(x, OFFSETS), lambda x: fbgemm.jagged_softmax(x, OFFSETS, max(LENGTHS))[0]),
        (
            lambda x: hr.jagged_index_select(x, OFFSETS, INDICES)[0],
            lambda x: fbgemm.jagged_index_select(x, OFFSETS.diff(), INDICES)[0],
        ),
    ],
    ids=["softmax", "index_select"],
)
def test_softmax_and_index_select(ours, theirs):
    values = random_array((39, 11))
    for pair in zip(with_gradients(ours, values), with_gradients(theirs, values), strict=True):
        assert_near(*pair)


def test_lengths_to_offsets():
    lengths = torch.tensor(LENGTHS, dtype=torch.int32)
    assert_same_bits(hr.lengths_to_offsets(lengths), fbgemm.asynchronous_complete_cumsum(lengths))
