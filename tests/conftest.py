import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import hotrow as hr

# `--hypothesis-profile thorough` searches longer, from fresh seeds.
_relaxed = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=40, derandomize=True, **_relaxed)
settings.register_profile("thorough", max_examples=1000, derandomize=False, **_relaxed)
settings.load_profile("quick")

# What torch compiles for the tests stays in the checkout.
_BUILD = Path(__file__).resolve().parents[1] / "build"
os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(_BUILD / "torch_extensions"))
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(_BUILD / "torchinductor"))
# Inductor compiles a few tiny loops here. Its probes for vector instructions would take longer than they do.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

# These commit thousands of times to small files, and would mostly wait for the disk. It has tests of its own.
FILES_IN_MEMORY = "tests/publishing/", "tests/sharded/", "tests/twins/test_twins", "tests/robustness/test_arguments"

pytest_plugins = ["tests.gpu.plugin"]


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through all of torch


@pytest.fixture(autouse=True)
def default_thread_count():
    yield
    hr.set_num_threads(None)


@pytest.fixture(scope="session")
def folder_in_memory():
    with tempfile.TemporaryDirectory(prefix="tests-", dir="/dev/shm", ignore_cleanup_errors=True) as folder:
        yield folder


@pytest.fixture
def tmp_path(tmp_path, request):
    if not request.node.nodeid.startswith(FILES_IN_MEMORY):
        return tmp_path
    return Path(tempfile.mkdtemp(dir=request.getfixturevalue("folder_in_memory")))
