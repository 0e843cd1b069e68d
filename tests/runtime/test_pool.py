import gc

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.cpu.runtime.pool import idle_bytes


def large_output(ones, value, rows=2000):
    return hr.matmul(ones((rows, 1)) * value, ones((1, 1000)))


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


@pytest.fixture(params=["numpy", "torch"])
def ones(request):
    gc.collect()
    hr.empty_cache()
    return torch.ones if request.param == "torch" else lambda shape: np.ones(shape, np.float32)


def test_memory_is_reused_only_after_the_last_view_dies(ones):
    hr.set_num_threads(1)
    first = large_output(ones, 1)
    place, view = address(first), first[5:7]
    del first
    second = large_output(ones, 2)
    assert address(second) != place
    assert (view == 1).all()
    del view
    assert address(large_output(ones, 3, rows=1990)) == place


def test_empty_cache_frees_what_is_idle_and_nothing_else(ones):
    kept = large_output(ones, 1)
    large_output(ones, 2)
    assert idle_bytes() >= 8_000_000
    hr.empty_cache()
    assert idle_bytes() == 0
    assert (kept == 1).all()


def test_idle_memory_is_bounded(ones):
    outputs = [large_output(ones, 1, rows=10) for _ in range(1000)]
    del outputs
    assert 0 < idle_bytes() <= 256 * 48 * 1024
