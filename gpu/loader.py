"""Loads the precompiled kernels, through one binding that torch compiles on first use.

torch's own lock is a file that a killed process leaves behind for ever. So the binding is built in a fresh directory,
under a lock that the kernel releases, and then renamed into place: it is either whole or absent.
"""

import fcntl
import functools
import hashlib
import importlib.util
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from hotrow.launch import cuda_library
from hotrow.launch.cuda_library import CudaUnavailableError

_SOURCES = Path(__file__).parent / "csrc"
_MODULE = "hotrow_binding"


def _unavailable(reason: str) -> CudaUnavailableError:
    return CudaUnavailableError(f"hotrow cannot use CUDA: {reason}")


def _binding_directory() -> Path:
    from torch.utils import cpp_extension

    versions = (torch.__version__, torch.version.git_version, sysconfig.get_config_var("EXT_SUFFIX"))
    sources = [(_SOURCES / name).read_text() for name in ("binding.cpp", "interface.h")]
    digest = hashlib.sha256(repr((versions, sources)).encode()).hexdigest()[:16]
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root(), f"hotrow-{digest}")


def _build_binding(cache: Path) -> ModuleType:
    from torch.utils import cpp_extension

    for tool, remedy in (
        (os.environ.get("CXX", "c++"), "install g++, or set CXX"),
        ("ninja", "pip install ninja, and activate the environment that has it"),
    ):
        if not shutil.which(tool.split()[0]):
            raise _unavailable(f"its binding to torch is compiled on first use, and {tool} is not on PATH; {remedy}")
    for abandoned in cache.glob("build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="build-", dir=cache) as directory:
        try:
            module: Any = cpp_extension.load(
                _MODULE, [str(_SOURCES / "binding.cpp")], ["-O1"], extra_ldflags=["-ldl"], build_directory=directory
            )
        except RuntimeError as error:
            raise _unavailable(
                f"its binding to torch did not compile; it needs a C++20 compiler and Python's headers\n{error}"
            ) from None
        with open(module.__file__, "rb") as built:
            os.fsync(built.fileno())
        os.replace(module.__file__, cache / Path(module.__file__).name)
    return module


def _find_binding(cache: Path) -> Path | None:
    """torch adds a number to the name of a process's second attempt, and a module loads only by its own name."""
    return next(cache.glob(f"{_MODULE}*.so"), None)


@functools.cache
def binding() -> Any:
    cache = _binding_directory()
    if not (found := _find_binding(cache)):
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with open(cache / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not (found := _find_binding(cache)):
                    return _build_binding(cache)
        except OSError as error:
            raise _unavailable(f"{error}; set TORCH_EXTENSIONS_DIR to a directory that it can build in") from None
    specification: Any = importlib.util.spec_from_file_location(found.stem, found)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


class Kernels:
    """The functions that the .cu files export, as attributes, and their `device_type`. The first use loads them."""

    def load(self, path: Path) -> None:
        if not path.exists():
            remedy = "put nvcc on PATH, unset HOTROW_CUDA and CUDA_HOME, and install it again"
            raise _unavailable(f"it was installed without its kernels; {remedy}")
        device_type, problem, functions = binding().open_library(str(path))
        if problem:
            raise _unavailable(
                f"{problem}; it needs an NVIDIA GPU, and a driver at least as new as the nvcc that built hotrow"
            )
        if not torch.get_device_module(device_type).is_available():
            raise _unavailable(f"torch {torch.__version__} cannot use the GPU; install a CUDA build of torch")
        vars(self).update(functions, device_type=device_type)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and "device_type" not in vars(self):
            self.load(cuda_library.PATH)
        return object.__getattribute__(self, name)


kernels = Kernels()
