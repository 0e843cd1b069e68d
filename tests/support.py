"""Helpers that tests of every area share."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import torch

import hotrow as hr

FLOAT_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# For a process that measures its own memory: under `make sanitize`, freed memory would be held back.
WITHOUT_QUARANTINE = {"ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=0"}
MOST_THREAD_COUNTS = None  # the GPU back end uses none of the threads, so for it two runs say as much as five


def jit_trace(*arguments, **options):
    if not hasattr(torch.jit, "trace"):
        import pytest  # the tests' child processes do not need it

        pytest.skip("this torch no longer has jit.trace")
    return torch.jit.trace(*arguments, **options)


def to_numpy(tensor):
    """The same memory and strides as an ndarray."""
    tensor = tensor.detach()
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    import ml_dtypes  # slow to import, and most of the tests' child processes never need it

    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)


def to_tensor(array):
    if isinstance(array, torch.Tensor):
        return array.detach()
    array = np.array(array)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def assert_near(actual, expected, *, magnitude=None, roundings=1, float32_error=2e-6):
    """Compares with a float64 reference.

    Allowed are `float32_error` times `magnitude` (the size of the terms that were summed; by default the largest
    expected value), and, for a 16-bit result, `roundings` roundings to its dtype.
    """
    actual, expected = to_tensor(actual).cpu(), to_tensor(expected).double()
    assert actual.shape == expected.shape
    if not expected.numel():
        return
    magnitude = expected.abs().max() if magnitude is None else torch.as_tensor(magnitude).detach()
    allowed = float32_error * magnitude + torch.zeros_like(expected)
    if actual.dtype != torch.float32:
        limits = torch.finfo(actual.dtype)
        allowed += limits.eps / 2 * (expected.abs() + (roundings - 1) * magnitude + roundings * limits.smallest_normal)
    error = (actual.double() - expected).abs()
    wrong = ~(error <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()} differ, by up to {error[wrong].max():.3g}"


def assert_same_bits(actual, expected):
    if isinstance(actual, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
        return
    actual, expected = to_numpy(to_tensor(actual).cpu()), to_numpy(to_tensor(expected).cpu())
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes(), f"{np.sum(actual != expected)} of {actual.size} differ"


def assert_same_bits_on_any_thread_count(compute, counts=(1, 2, 3, 7, 64)):
    results = []
    for count in counts[:MOST_THREAD_COUNTS]:
        hr.set_num_threads(count)
        results.append(compute())
        assert_same_bits(results[-1], results[0])


def run_python(*arguments, code=None, timeout=600, **environment):
    """Runs a fresh interpreter, which must succeed, and returns what it printed."""
    command = [sys.executable, *(["-c", textwrap.dedent(code)] if code else []), *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def resident_bytes():
    """This process's resident memory that no file backs."""
    with open("/proc/self/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
    return (resident - shared) * os.sysconf("SC_PAGESIZE")
