import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch.utils import cpp_extension

import build_cuda
from hotrow.backend import backend_on
from hotrow.gpu import loader
from hotrow.launch import cuda_library
from hotrow.launch.cuda_library import CudaUnavailableError
from tests.gpu import emulation
from tests.support import run_python

pytestmark = pytest.mark.cpu_only
needs_kernels = pytest.mark.skipif(not cuda_library.PATH.exists(), reason="the CUDA kernels are not built")


@needs_kernels
def test_the_real_library_has_the_functions_that_are_emulated():
    device_type, _, functions = loader.binding().open_library(str(cuda_library.PATH))
    assert device_type == "cuda"
    only_emulated = "run_specimen", "transfer", "set_idle", "count_launches", "nanoseconds_in_kernels"
    assert {*functions, *only_emulated} == set(loader.binding().open_library(str(emulation.library()))[2])
    with pytest.raises(ValueError, match="is on cpu"):
        functions["count_multiprocessors"](torch.ones(1))


@needs_kernels
def test_the_architectures_are_listed_without_torch():
    printed = run_python(code="import sys, hotrow.__main__ as m; m.main(); assert 'torch' not in sys.modules")
    known = build_cuda.known_architectures(build_cuda.find_nvcc())
    expected = build_cuda.architectures(os.environ.get("TORCH_CUDA_ARCH_LIST"), known)
    assert f"CUDA architectures: {', '.join(expected)}\n" in printed


@needs_kernels
@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="there is a driver")
def test_a_missing_driver():
    with pytest.raises(CudaUnavailableError, match="needs an NVIDIA GPU, and a driver"):
        loader.Kernels().softmax()


def test_missing_kernels(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda_library, "PATH", tmp_path / "absent.so")
    assert cuda_library.architectures() == []
    with pytest.raises(CudaUnavailableError, match="without its kernels; put nvcc on PATH"):
        loader.Kernels().softmax()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("CXX", "no-such-compiler", r"install g\+\+"), ("TORCH_EXTENSIONS_DIR", "/dev/null", "set TORCH_EXTENSIONS_DIR")],
)
def test_no_way_to_build_the_binding(monkeypatch, tmp_path, variable, value, message):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv(variable, value)
    with pytest.raises(CudaUnavailableError, match=message):
        loader.binding.__wrapped__()


def test_a_binding_built_at_the_second_attempt_loads_later(monkeypatch, tmp_path):
    """As after Ctrl-C in a notebook. The stand-in for the binding is an empty module, which compiles at once."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(loader, "_SOURCES", tmp_path)
    monkeypatch.setattr(loader, "_MODULE", "retried")
    (tmp_path / "binding.cpp").write_text("""#include "interface.h"
        #include <Python.h>
        #define JOIN(a, b) a##b
        #define INIT(name) JOIN(PyInit_, name)
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "retried", "whole"};
        PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModuleDef_Init(&definition); }""")
    (tmp_path / "interface.h").write_text("#error\n")
    with pytest.raises(CudaUnavailableError, match="did not compile"):
        loader.binding.__wrapped__()
    (tmp_path / "interface.h").write_text("")
    assert [loader.binding.__wrapped__().__doc__ for _ in range(2)] == ["whole", "whole"]


def test_ranks_share_one_build_after_a_load_was_killed(tmp_path):
    """The compiler hangs the first time, and after that hands over the binding that is already built."""
    compiler, runs = tmp_path / "g++", tmp_path / "runs"
    compiler.write_text(f"""#!/bin/sh
        case "$*" in
            *" -c "*) mkdir {tmp_path}/hung && {{ echo $$ > {tmp_path}/pid; touch {runs}; exec sleep 600; }}
                      sleep 1;;
            *-shared*) echo linked >> {runs}; cp {loader._binding_directory()}/hotrow_binding.so .;;
            *) exec g++ "$@";;
        esac""")
    compiler.chmod(0o755)
    loader.binding()
    environment = os.environ | {"CXX": str(compiler), "TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")}
    code = f"from hotrow.gpu.loader import binding; assert binding().open_library('{emulation.library()}')"

    def start():
        return subprocess.Popen([sys.executable, "-c", code], env=environment)

    killed = start()
    while not runs.exists():
        assert killed.poll() is None
        time.sleep(0.1)
    killed.kill()
    killed.wait()
    try:  # its compiler lives on, and torch's lock file is still there
        assert list(tmp_path.glob("cache/*/build-*/lock"))
        assert [rank.wait(600) for rank in [start(), start()]] == [0, 0]
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert runs.read_text() == "linked\n"


NVCC_12, NVCC_13 = [70, 75, 80, 86, 87, 89, 90], [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121]
DEFAULT = "sm_80 sm_90 sm_100 sm_120 compute_100"


@pytest.mark.parametrize(
    ("listed", "known", "expected"),
    [
        (None, NVCC_13, DEFAULT),
        (None, NVCC_12, "sm_80 sm_90 compute_90"),
        ("9.0", NVCC_13, "sm_90"),
        ("12.0+PTX;8.6 9.0a", NVCC_13, "sm_86 sm_90 sm_120 compute_120"),
        ("7.5 8.0+PTX", NVCC_13, "sm_80 compute_80"),
        ("Volta;Ampere", NVCC_13, "sm_80 sm_86 compute_86"),
        ("Blackwell", NVCC_13, "sm_100 sm_103 sm_120 sm_121 compute_121"),
        ("Blackwell", NVCC_12, "sm_90 compute_90"),
        ("Turing", NVCC_13, DEFAULT),
    ],
)
def test_architectures(listed, known, expected):
    assert build_cuda.architectures(listed, known) == expected.split()


@pytest.mark.parametrize("listed", [*[*build_cuda.FAMILIES][8:], "8.0;8.6+PTX 10.3+PTX", "Ada;Ampere+Tegra+PTX"])
def test_the_architectures_are_those_that_torch_builds(monkeypatch, listed):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    expected = {flag.rpartition("code=")[2] for flag in cpp_extension._get_cuda_arch_flags()}
    assert set(build_cuda.architectures(listed, NVCC_13)) == expected


@pytest.mark.parametrize(("printed", "expected"), [("12.0\n8.6\n8.6", "sm_86 sm_120 compute_120"), ("No GPU", DEFAULT)])
def test_native_architectures(monkeypatch, tmp_path, printed, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{printed}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert build_cuda.architectures("native", NVCC_13) == expected.split()


def test_an_unknown_architecture():
    with pytest.raises(Exception, match="TORCH_CUDA_ARCH_LIST has 'sm_90'"):
        build_cuda.architectures("sm_90", NVCC_13)


def test_the_kernels_can_be_left_out(monkeypatch):
    monkeypatch.setenv("HOTROW_CUDA", "0")
    assert build_cuda.extensions() == []
    monkeypatch.delenv("HOTROW_CUDA")
    monkeypatch.setattr(build_cuda.shutil, "which", lambda _: None)
    assert build_cuda.extensions() == []


def test_cuda_devices_get_the_gpu_back_end():
    assert backend_on("cuda").__name__ == backend_on("cuda:3").__name__ == "hotrow.gpu"
