from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hotrow as hr
from tests.support import assert_same_bits, run_python

PRODUCT = """
import numpy as np
a = np.sin(np.arange(400 * 400, dtype=np.float32)).reshape(400, 400)
result = hr.matmul(a, a)
assert np.allclose(result, a.astype(np.float64) @ a, atol=1e-3)
"""


def test_the_count_follows_torch_until_it_is_set():
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert hr.get_num_threads() == 3
        hr.set_num_threads(5)
        assert (hr.get_num_threads(), torch.get_num_threads()) == (5, 3)
    finally:
        torch.set_num_threads(before)


def test_without_torch_the_count_is_openmps():
    code = "import sys, hotrow as hr; print(hr.get_num_threads(), 'torch' in sys.modules)"
    assert run_python(code=code, OMP_NUM_THREADS="6") == "6 False\n"


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (-1, ValueError), (10**6, ValueError), (2.0, TypeError)])
def test_bad_counts_are_refused(count, error):
    with pytest.raises(error):
        hr.set_num_threads(count)


def test_openmp_may_grant_fewer_threads_than_asked():
    run_python(code="import hotrow as hr\nhr.set_num_threads(8)" + PRODUCT, OMP_THREAD_LIMIT="3")


def test_a_forked_child_does_not_hang():
    fork = """
import os, signal
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(0 if (hr.matmul(a, a) == result).all() else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    run_python(code="import hotrow as hr\nhr.set_num_threads(2)" + PRODUCT + fork)


def test_import_order_changes_nothing_and_there_is_one_openmp_runtime():
    report = """
import hashlib
assert torch.ones(1 << 20).sum() == 1 << 20
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line or "libiomp" in line}
print(len(runtimes), hashlib.sha256(result).hexdigest())
"""
    orders = ["import hotrow as hr, torch", "import numpy, torch, hotrow as hr"]
    first, second = (run_python(code=order + PRODUCT + report) for order in orders)
    assert first == second
    assert first.startswith("1 ")


def test_python_threads_share_a_packed_weight():
    packed, inputs = hr.pack_weight(torch.randn(300, 200)), [torch.randn(rows, 200) for rows in range(1, 200)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda x: hr.linear(x, packed), inputs))
    assert_same_bits(results, [hr.linear(x, packed) for x in inputs])
