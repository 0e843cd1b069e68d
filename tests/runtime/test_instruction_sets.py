import pytest

from hotrow.cpu.runtime.machine import instruction_sets
from tests.support import run_python


@pytest.mark.parametrize("name", instruction_sets)
def test_the_variable_caps_the_set(name):
    assert f"instruction set: {name}\n" in run_python("-m", "hotrow", HOTROW_ISA=name)


def test_an_unknown_set_is_refused():
    with pytest.raises(AssertionError, match="HOTROW_ISA is 'sse9'; it must be one of portable, avx2"):
        run_python("-m", "hotrow", HOTROW_ISA="sse9")
