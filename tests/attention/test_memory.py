import sys

import pytest

from tests.support import run_python

DIM = 16


def peak_bytes(rows):
    """How far a forward and a backward pass over one sequence raise a fresh process's resident memory."""
    code = f"""
        import re
        from pathlib import Path

        import numpy as np
        import hotrow as hr
        from hotrow import cpu

        def status(name):
            return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

        hr.set_num_threads(2)
        q, k, v, grad = np.random.default_rng(0).standard_normal((4, {rows}, 1, {DIM}), np.float32)
        options = np.array([0, {rows}]), True, "softmax", 0.25
        bias, times = np.zeros(129, np.float32), np.arange({rows})
        more = None, None, bias, bias, times, times, np.array(1), 500, 0.1
        before = status("VmRSS")
        cpu.jagged_attention_backward(grad, q, k, v, *cpu.jagged_attention(q, k, v, *options), *options)
        results = cpu.jagged_attention_with_options(q, k, v, *options, *more)
        cpu.jagged_attention_with_options_backward(grad, q, k, v, *results, *options, True, *more)
        print(status("VmHWM") - before)
    """
    return int(run_python(code=code))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_grows_with_the_rows_and_not_with_their_square():
    short, long = peak_bytes(2_000), peak_bytes(20_000)
    # A row has four results and three sums. Each of those, and each thread's scratch, may round up by a huge page.
    # The scores of the long sequence would take 1.6 GB.
    assert 0 < long - short < 18_000 * 7 * 4 * DIM + 11 * 2**21
    assert short < 11 * 2**21
