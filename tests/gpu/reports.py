"""What ptxas said of each kernel when the library was built."""

import re
from typing import NamedTuple

import pytest

import build_cuda

_ENTRY = re.compile(
    r"Compiling entry function '(\S+)' for '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?"
    r"Used (\d+) registers",
    re.DOTALL,
)


class KernelReport(NamedTuple):
    source: str
    name: str  # mangled, so it holds the plain name
    architecture: str
    stack_bytes: int
    spilled_bytes: int
    registers: int


def kernel_reports():
    """Of the sources as they are now. Skips the test where there is no nvcc, or HOTROW_CUDA is 0."""
    if not build_cuda.extensions():
        pytest.skip("the CUDA kernels are not built here")
    build_cuda.build_kernels(build_cuda.find_nvcc())
    return [
        KernelReport(source.stem, name, architecture, *map(int, numbers))
        for source in build_cuda.SOURCES
        for name, architecture, *numbers in _ENTRY.findall((build_cuda.OBJECTS / f"{source.stem}.log").read_text())
    ]
