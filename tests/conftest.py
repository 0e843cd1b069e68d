import pytest
from hypothesis import HealthCheck, settings

import hotrow as hr

# `--hypothesis-profile thorough` searches longer, from fresh seeds.
_relaxed = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=40, derandomize=True, **_relaxed)
settings.register_profile("thorough", max_examples=1000, derandomize=False, **_relaxed)
settings.load_profile("quick")

pytest_plugins = ["tests.gpu.plugin"]


@pytest.fixture(autouse=True)
def default_thread_count():
    yield
    hr.set_num_threads(None)
