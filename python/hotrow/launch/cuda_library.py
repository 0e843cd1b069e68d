"""The library of CUDA kernels, as far as it can be known without torch."""

import ctypes
import sysconfig
from pathlib import Path

PATH = Path(__file__).parent.parent / "gpu" / f"libkernels{sysconfig.get_config_var('EXT_SUFFIX')}"


class CudaUnavailableError(RuntimeError):
    """The CUDA back end cannot run here. The message says what is missing, and how to get it."""


def architectures() -> list[str]:
    """Those that the kernels were compiled for, such as "sm_90"; "compute_80" is PTX. This does not start CUDA."""
    if not PATH.exists():
        return []
    describe = ctypes.CDLL(str(PATH)).hotrow_architectures
    describe.restype = ctypes.c_char_p
    return describe().decode().split("+")
