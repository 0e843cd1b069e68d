"""The kernels read whole vectors wherever that is safe. These inputs end where the readable memory does."""

import ctypes
import math
import mmap

import numpy as np
import pytest

import hotrow as hr
from hotrow import cpu

pytestmark = pytest.mark.kernels


def ones_before_a_gap(shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    readable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, readable + mmap.PAGESIZE), np.uint8)
    gap = ctypes.c_void_p(memory.ctypes.data + readable)
    assert ctypes.CDLL(None).mprotect(gap, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    array = memory[readable - size : readable].view(dtype).reshape(shape)
    array[...] = 1
    return array


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("cols", [1, 3, 7, 17, 50])
@pytest.mark.parametrize("lengths", [[1], [3] * 30 + [1, 0], [2, 70, 5]], ids=["one", "short", "long"])
def test_jagged_operators(lengths, cols, dtype):
    offsets, total = hr.lengths_to_offsets(lengths), sum(lengths)
    values = ones_before_a_gap((total, cols), dtype)
    dense = ones_before_a_gap((len(lengths), max(lengths), cols), dtype)
    everything = np.arange(len(lengths))
    assert np.count_nonzero(hr.jagged_to_padded_dense(values, offsets, 90)) == values.size
    assert np.count_nonzero(hr.jagged_to_padded_dense(values, offsets, 1)) == np.count_nonzero(lengths) * cols
    assert (hr.dense_to_jagged(dense, offsets) == 1).all()
    assert (hr.jagged_dense_add(values, offsets, dense) == 2).all()
    assert (hr.jagged_index_select(values, offsets, everything[::-1])[0] == 1).all()
    assert (cpu.jagged_index_select_backward(values, offsets, everything, total) == 1).all()
    repeated = np.repeat(lengths, lengths)[:, None]
    assert np.allclose(hr.jagged_softmax(values, offsets), 1 / repeated, rtol=1e-3)
    assert (cpu.jagged_softmax_backward(values, values, offsets) == 1 - repeated).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("cols", [1, 3, 7, 17, 50, 16385])
def test_row_reductions(cols, dtype):
    x, weight = ones_before_a_gap((3, cols), dtype), ones_before_a_gap((cols,), dtype)
    assert (hr.layer_norm(x, weight, weight) == 1).all()
    assert np.allclose(hr.softmax(x), 1 / cols, rtol=1e-3)
    assert (cpu.layer_norm_backward(x, x, weight, 1e-5, True)[2] == 3).all()
