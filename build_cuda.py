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
# A newer GPU of the same major version runs these too. The PTX serves 11.0, and whatever comes later.
DEFAULT = "8.0 9.0 10.0+PTX 12.0"
FAMILIES = {
    **{"Kepler+Tesla": "3.7", "Kepler": "3.5", "Maxwell+Tegra": "5.3", "Maxwell": "5.0", "Pascal": "6.0"},
    **{"Volta+Tegra": "7.2", "Volta": "7.0", "Turing": "7.5", "Ampere+Tegra": "8.7", "Ampere": "8.0 8.6+PTX"},
    **{"Ada": "8.9+PTX", "Hopper": "9.0+PTX", "Blackwell+Tegra": "11.0", "Blackwell": "10.0 10.3 12.0 12.1+PTX"},
}


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def _printed(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def known_architectures(nvcc: str) -> list[int]:
    return [int(number) for number in re.findall(r"sm_(\d+)", _printed(nvcc, "--list-gpu-code"))]


def _native() -> str:
    """This machine's GPUs. An image is often built where there are none."""
    printed = shutil.which("nvidia-smi") and _printed("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    found = sorted(re.findall(r"^\d+\.\d$", printed or "", re.MULTILINE), key=float)
    return " ".join(found) + "+PTX" if found else DEFAULT


def architectures(listed: str | None, known: list[int]) -> list[str]:
    """nvcc's names for a value of TORCH_CUDA_ARCH_LIST: the native code, oldest first, and then the PTX.

    One that is not `known` to this nvcc gets the PTX of the newest older one.
    """
    text = _native() if (listed or "").strip() == "native" else listed or ""
    for family, members in FAMILIES.items():
        text = text.replace(family, members)
    native, portable = set(), set()
    for entry in text.replace(";", " ").split():
        if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
            raise OptionError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write it like '8.0;9.0+PTX'")
        if (wanted := int(match[1] + match[2])) >= OLDEST:
            native.add(number := max([OLDEST, *(each for each in known if each <= wanted)]))
            if match[3] or number != wanted:
                portable.add(number)
    if not native:
        return architectures(DEFAULT, known)
    return [f"sm_{number}" for number in sorted(native)] + [f"compute_{number}" for number in sorted(portable)]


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
    names = architectures(os.environ.get("TORCH_CUDA_ARCH_LIST"), known_architectures(nvcc))
    # Each from its own PTX: clusters need that of sm_90, and on Hopper some releases of CUB's scan race without it.
    targets = [f"-gencode=arch={name.replace('sm', 'compute')},code={name}" for name in names]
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
