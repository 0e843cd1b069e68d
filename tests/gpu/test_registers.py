import pytest

from tests.gpu.reports import kernel_reports

OPERATORS = ("jagged", "jagged_softmax", "norms", "offsets", "softmax")


@pytest.fixture(scope="module")
def reports():
    return [report for report in kernel_reports() if report.architecture == "sm_90"] or pytest.skip("not for sm_90")


def test_every_source_is_reported(reports):
    assert {report.source for report in reports} >= set(OPERATORS)


def test_spills(reports):
    """Only the row kernels that go element by element, and so hold many addresses, may spill a few."""
    for report in reports:
        by_element = report.source in ("norms", "softmax") and "Li1E" in report.name
        assert report.source not in OPERATORS or report.stack_bytes <= 32 * by_element, report


@pytest.mark.parametrize(("name", "most"), [("norm_kernel", 64), ("softmax_", 64), ("norm_backward", 128)])
def test_registers_are_within_what_the_plans_count_on(reports, name, most):
    assert (
        max(report.registers for report in reports if name in report.name and report.source != "jagged_softmax") <= most
    )
