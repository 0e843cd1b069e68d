from tests.robustness.soak import SLACK, growing
from tests.support import WITHOUT_QUARANTINE, run_python


def test_a_short_soak_is_flat(tmp_path):
    settings = WITHOUT_QUARANTINE | {"OMP_WAIT_POLICY": "passive"}  # or a machine that became busy would park a team
    printed = run_python("-m", "tests.robustness.soak", "--steps", 8000, "--directory", tmp_path, **settings)
    assert printed.endswith("growing: nothing\n")


def test_growth_is_told_from_warming_up_and_from_rising_and_falling():
    def samples(threads):
        return [dict.fromkeys(SLACK, 0) | {"threads": threads(n)} for n in range(20)]

    assert growing(samples(lambda n: n // 10)) == ["threads"]
    assert growing(samples(lambda n: min(n, 4))) == growing(samples(lambda n: n % 3)) == []
