"""Tiles read whole vectors, so each operand here ends where readable memory does."""

import ctypes
import mmap

import pytest
import torch

import hotrow as hr
from tests.attention.reference import offsets_of, with_gradients
from tests.dense.operands import operand
from tests.support import FLOAT_DTYPES, assert_same_bits

pytestmark = pytest.mark.kernels

LENGTHS = [70, 0, 30, 1, 1]
OFFSETS, TOTAL = offsets_of(LENGTHS), sum(LENGTHS)


def before_a_guard_page(tensor):
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def check(function, shapes, dtype):
    *arrays, grad = (operand(shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    guarded = with_gradients(function, map(before_a_guard_page, arrays), before_a_guard_page(grad))
    assert_same_bits(guarded, with_gradients(function, arrays, grad))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(("m", "n"), [(1, 1), (3, 5), (25, 50), (50, 17), (33, 1)])
def test_nothing_is_read_past_an_operand(m, n, dtype):
    check(
        lambda x, dense: hr.jagged_dense_bmm(x, OFFSETS, dense), [(TOTAL, m), (len(LENGTHS), m, n), (TOTAL, n)], dtype
    )
    check(lambda *qkv: hr.jagged_attention(*qkv, OFFSETS), [(TOTAL, 2, size) for size in (m, m, n, n)], dtype)
