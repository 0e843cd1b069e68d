"""Compiles gpu/csrc/*.cu with nvcc into one library that needs neither torch nor a CUDA toolkit to load.

Each object file lies in build/cuda beside a .log of what the compiler said, which holds every kernel's registers.
"""

import os
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

ROOT = Path(__file__).resolve().parent
OBJECTS = ROOT / "build/cuda"
SOURCES = sorted((ROOT / "gpu/csrc").glob("*.cu"))
LIBRARY = "hotrow.gpu.libkernels"

INCLUDES = [f"-I{ROOT / 'pyx'}"]  # for the headers that both back ends share
# As on the CPU, contraction is off so that the bits follow the source.
FLAGS = ["-std=c++17", "-O2", "-fmad=false", "-Xptxas=-v", "-Xcompiler=-fPIC,-fvisibility=hidden", *INCLUDES]
# For its tensor cores and asynchronous copies. The list is often shared with torch, so older entries are skipped.
OLDEST = 80
FAMILIES = {"Turing": "7.5+PTX", "Ampere": "8.0 8.6+PTX", "Ada": "8.9+PTX", "Hopper": "9.0+PTX"}


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return (
        shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )


def architectures(listed: str | None) -> list[str]:
    """nvcc's names for a value of TORCH_CUDA_ARCH_LIST, oldest first, and the PTX last.

    No kernel needs more than the oldest offers, so all are assembled from its PTX and the front end runs once.
    """
    listed = (listed or "").strip() or "8.0 9.0+PTX"
    numbers = set()
    for entry in " ".join(FAMILIES.get(name, name) for name in listed.replace(";", " ").split()).split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            raise OptionError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write it like '8.0;9.0+PTX'")
        numbers.add(int(match[1] + match[2]))
    numbers = {number for number in numbers if number >= OLDEST}
    if not numbers:
        raise OptionError(f"TORCH_CUDA_ARCH_LIST is {listed!r}, and hotrow needs 8.0 or later; or set HOTROW_CUDA=0")
    with_ptx = "+PTX" in listed or any(name in listed for name in FAMILIES)
    return [f"sm_{number}" for number in sorted(numbers)] + [f"compute_{min(numbers)}"] * with_ptx


def _make(command: list[str], target: Path, inputs: list[Path]) -> None:
    """Runs the command unless this very command made `target`, and later than every input changed."""
    log, heading = target.with_suffix(".log"), shlex.join(command) + "\n"
    if target.exists() and log.exists() and log.read_text().startswith(heading):
        made = target.stat().st_mtime_ns
        if all(path.exists() and path.stat().st_mtime_ns < made for path in inputs):
            return
    log.unlink(missing_ok=True)
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise CompileError(heading + done.stdout)
    log.write_text(heading + done.stdout)


def build_library(compilers: dict[Path, list[str]], linker: list[str], directory: Path) -> Path:
    """Brings a shared library in `directory` up to date, given each source's compiler. The emulation uses it too."""

    def compile_one(source: Path) -> Path:
        target, rule = directory / f"{source.stem}.o", directory / f"{source.stem}.d"
        headers = shlex.split(rule.read_text().replace("\\\n", " ").partition(":")[2]) if rule.exists() else []
        command = [*compilers[source], "-MMD", "-MF", str(rule), "-c", str(source), "-o", str(target)]
        _make(command, target, [source, *map(Path, headers)])
        return target

    directory.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, compilers))
    library = directory / "libkernels.so"
    _make([*linker, "-shared", *map(str, objects), "-o", str(library)], library, objects)
    return library


def build_kernels(nvcc: str) -> Path:
    names = architectures(os.environ.get("TORCH_CUDA_ARCH_LIST"))
    oldest = names[0].replace("sm", "compute")
    targets = [f"-gencode=arch={oldest},code={name}" for name in names]
    compiler = [nvcc, *FLAGS, *targets, f"-DHOTROW_ARCHITECTURES={'+'.join(names)}"]
    linker = [nvcc, f"-arch={names[0]}", "-Xlinker=--exclude-libs=ALL"]
    try:
        return build_library(dict.fromkeys(SOURCES, compiler), linker, OBJECTS)
    except CompileError as error:
        raise CompileError(f"{error}\nnvcc failed. HOTROW_CUDA=0 installs hotrow without its CUDA kernels.") from None


def extensions() -> list[Extension]:
    """The library, as an extension so that setuptools puts it wherever the compiled modules go."""
    return [Extension(LIBRARY, [])] if os.environ.get("HOTROW_CUDA") != "0" and find_nvcc() else []


class BuildExtensions(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if extension.name != LIBRARY:
            super().build_extension(extension)
            return
        target = Path(self.get_ext_fullpath(LIBRARY))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(build_kernels(find_nvcc()), target)
