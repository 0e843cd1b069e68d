import pytest
import torch

import hotrow as hr
from tests.attention.reference import offsets_of, with_gradients
from tests.dense.operands import operand
from tests.support import assert_near

pytest.importorskip("fbgemm_gpu")
fbgemm = torch.ops.fbgemm

LENGTHS = [5, 0, 70, 1, 33]
OFFSETS, TOTAL, LONGEST = offsets_of(LENGTHS), sum(LENGTHS), max(LENGTHS)

shapes = pytest.mark.parametrize(("m", "n"), [(1, 1), (25, 50), (64, 3)])


def agree(ours, theirs, arrays, grad):
    for actual, expected in zip(with_gradients(ours, arrays, grad), with_gradients(theirs, arrays, grad), strict=True):
        assert_near(actual, expected)


@shapes
def test_jagged_dense_bmm(m, n):
    agree(
        lambda values, dense: hr.jagged_dense_bmm(values, OFFSETS, dense),
        lambda values, dense: fbgemm.jagged_dense_bmm(values, OFFSETS, dense, LONGEST)[0],
        (operand((TOTAL, m)), operand((len(LENGTHS), m, n), seed=1)),
        operand((TOTAL, n), seed=2),
    )


@shapes
def test_jagged_jagged_bmm(m, n):
    agree(
        lambda x, y: hr.jagged_jagged_bmm(x, y, OFFSETS),
        lambda x, y: fbgemm.jagged_jagged_bmm(x, y, OFFSETS, LONGEST),
        (operand((TOTAL, m)), operand((TOTAL, n), seed=1)),
        operand((len(LENGTHS), m, n), seed=2),
    )
