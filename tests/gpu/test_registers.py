import re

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


def test_the_bounds_check_has_at_most_32_registers_and_no_spills():
    found = [report for report in kernel_reports() if report.source == "bounds"]
    assert sum("bounds_check_kernel" in report.name for report in found) >= 4  # two modes of two dtypes
    assert not [report for report in found if report.registers > 32 or report.spilled_bytes or report.stack_bytes]


def test_the_tables_kernels_keep_their_jobs_out_of_local_memory(reports):
    found = [report for report in reports if re.fullmatch("row_cache|table_(?!sort).*", report.source)]
    assert found and not [report for report in found if report.stack_bytes or report.registers > 64]
