"""Builds every module under pyx/, each kernel module once per instruction set, and the CUDA kernels."""

import gc
import os
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

sys.path.insert(0, str(Path(__file__).resolve().parent))  # pip leaves it out
import build_cuda

SOURCES = Path("pyx")
GENERATED = Path("build/cython")
JOBS = os.cpu_count() or 1

# Contraction is off so that the bits follow the source, where every fused multiply-add is spelled out.
FLAGS = ["-O3", "-g0", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fno-wrapv"]
FLAGS += ["-Wno-unused-function"]  # Cython emits helpers that it does not always call
LINK_FLAGS = ["-fopenmp"]
if os.environ.get("HOTROW_SANITIZE") == "1":  # see `make sanitize`
    LINK_FLAGS += ["-fsanitize=address,undefined,float-cast-overflow"]
    FLAGS += [*LINK_FLAGS, "-O1", "-g1", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]
# Kernels specialize by passing constants to inline functions, so inlining is not left to the optimizer.
KERNEL_FLAGS = ["-DCYTHON_INLINE=inline __attribute__((always_inline))"]

AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if sysconfig.get_platform().endswith("x86_64"):  # the target's, when cross-compiling
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16", "-mavx512vnni"]}
if os.environ.get("HOTROW_AVX512") == "0":  # see .ci/run
    INSTRUCTION_SETS = {name: flags for name, flags in INSTRUCTION_SETS.items() if not name.startswith("avx512")}
# The other kernel modules gain nothing from avx512_bf16, and run their avx512 build there.
DOT_PRODUCT_KERNELS = {"gemm"}

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
    # Plain built-in functions, or every module would compile its own copy of Cython's function type. `inspect`, and so
    # stubtest, reads their signatures from the docstrings.
    "binding": False,
    "embedsignature": True,
    "embedsignature.format": "clinic",
}


def extension(name: str, source: str, flags: list[str], depends: list[str]) -> Extension:
    return Extension(
        name,
        [source],
        depends=depends,
        include_dirs=[str(SOURCES), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=FLAGS + flags,
        extra_link_args=LINK_FLAGS,
    )


def per_instruction_set(module: Extension) -> list[Extension]:
    """One build of a kernel module's generated C for each instruction set, as `<family>_<set>`."""
    source = Path(module.sources[0])
    family = source.stem
    builds = []
    for name, flags in INSTRUCTION_SETS.items():
        if name == "avx512_bf16" and family not in DOT_PRODUCT_KERNELS:
            continue
        renamed = source.with_name(f"{family}_{name}.c")
        if not renamed.exists():
            renamed.write_text(f'#define PyInit_{family} PyInit_{family}_{name}\n#include "{source.name}"\n')
        depends = [str(source), *module.depends]
        builds.append(extension(f"{module.name}_{name}", str(renamed), KERNEL_FLAGS + flags, depends))
    return builds


def extensions() -> list[Extension]:
    modules = [
        extension(".".join(source.relative_to(SOURCES).with_suffix("").parts), str(source), [], [])
        for source in sorted(SOURCES.rglob("*.pyx"))
    ]
    built = []
    for module in cythonize(
        modules, build_dir=str(GENERATED), include_path=[str(SOURCES)], compiler_directives=DIRECTIVES, nthreads=JOBS
    ):
        built += per_instruction_set(module) if ".kernels." in module.name else [module]
    return built


if __name__ == "__main__":
    gc.set_threshold(100_000)  # Cython spends a sixth of its time in collections that free little
    # pip compiles an editable install afresh in a temporary directory. The Makefile compiles in place instead.
    compiles = os.environ.get("HOTROW_COMPILE") != "0"
    setup(
        package_dir={"": "python"},
        packages=find_packages("python"),
        package_data={"": ["py.typed", "*.pyi"], "hotrow.gpu": ["csrc/binding.cpp", "csrc/interface.h"]},
        include_package_data=False,  # or the wheel would hold the CUDA sources too
        ext_modules=build_cuda.extensions() + extensions() if compiles else [],
        cmdclass={"build_ext": build_cuda.BuildExtensions},
        options={"build_ext": {"parallel": JOBS}},
    )
