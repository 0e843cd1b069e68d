"""The CUDA sources, compiled for the host against include/ and run by emulation.cpp. Their arrays are CPU tensors."""

import fcntl
import functools
import os
import platform
import shlex
from pathlib import Path

import build_cuda

HERE = Path(__file__).resolve().parent
OBJECTS = build_cuda.ROOT / "build/emulation"

COMPILER = [
    *shlex.split(os.environ.get("CXX", "g++")),
    *("-x", "c++", "-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off"),
    *("-fsanitize=alignment", "-fno-sanitize-recover=alignment"),  # checks that never return compile faster
    *(["-mf16c", "-mfma", "-fcf-protection=none"] if platform.machine() == "x86_64" else []),
    *(f"-I{HERE / 'include'}", f"-I{build_cuda.ROOT / 'gpu/csrc'}", *build_cuda.INCLUDES),
    *('-DHOTROW_DEVICE_TYPE="cpu"', "-DHOTROW_ARCHITECTURES=emulated"),
]


@functools.cache
def library():
    """Built or brought up to date. It also holds the faulty kernels that the emulation itself is tested with."""
    OBJECTS.mkdir(parents=True, exist_ok=True)
    with open(OBJECTS / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        compilers = dict.fromkeys([*build_cuda.SOURCES, *sorted(HERE.glob("*.cu"))], COMPILER)
        # The scheduler takes most of a kernel's time, and its own accesses need no check.
        compilers[HERE / "emulation.cpp"] = [*COMPILER, "-O2", "-fno-sanitize=alignment"]
        return build_cuda.build_library(compilers, COMPILER[: COMPILER.index("-x")], OBJECTS)


def install():
    """From now on, `hotrow.gpu` runs on the emulation."""
    from hotrow.gpu.loader import kernels  # not above: `make` builds the library before the package can be imported

    kernels.load(library())
