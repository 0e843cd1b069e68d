"""`--backend emulated` and `--backend cuda` run the operators' tests on the GPU back end, and the `gpu` fixture."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--backend", choices=["cpu", "emulated", "cuda"], default="cpu", help="where the operators run")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: tests what only the CPU back end has or promises")


def pytest_collection_modifyitems(config, items):
    if config.getoption("backend") != "cpu":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cpu_only")])
        items[:] = [item for item in items if not item.get_closest_marker("cpu_only")]


@pytest.fixture(scope="session")
def gpu(request):
    """The device of the GPU back end's tensors: the CPU, under emulation, unless `--backend cuda` is given."""
    from hotrow.gpu import device
    from tests.gpu import emulation

    if request.config.getoption("backend") != "cuda":
        emulation.install()
    return device.resolve("cuda")


@pytest.fixture(scope="session", autouse=True)
def _chosen_backend(request):
    if request.config.getoption("backend") == "cpu":
        yield
        return
    from tests.gpu.routing import operators_on

    with operators_on(request.getfixturevalue("gpu")):
        yield
