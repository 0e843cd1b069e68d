"""The twin rule: whatever is done to a model, our tables end up as torch's would, or the call says what to do."""

import pytest

from tests.twins.rule import compare
from tests.twins.scripts import SCRIPTS
from tests.twins.sides import Ours

FORMS = ["stand-ins", "module"]


@pytest.mark.parametrize("placement", ["memory", "cached", "disk"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", SCRIPTS)
def test_in_one_process(name, form, placement, tmp_path):
    compare(name, Ours(form, placement, tmp_path), False)


def on_a_rank(name, form, placement, directory):
    compare(name, Ours(form, placement, directory), True)


@pytest.mark.parametrize(("form", "placement"), [("stand-ins", "disk"), ("module", "memory")])
@pytest.mark.parametrize("name", SCRIPTS)
def test_sharded(name, form, placement, tmp_path, two_ranks):
    two_ranks(on_a_rank, name, form, placement, tmp_path)
