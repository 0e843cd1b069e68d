import re

import pytest

from tests.gpu.reports import kernel_reports


@pytest.fixture(scope="module")
def reports():
    return [report for report in kernel_reports() if report.architecture == "sm_90"] or pytest.skip("not for sm_90")


def test_every_source_with_kernels_is_reported(reports):
    assert {report.source for report in reports} >= {"attention_float32", "jagged", "norms", "products", "table_update"}


def test_no_array_or_job_lands_in_local_memory(reports):
    """A few words may spill, and more of attention on floats, which holds every operand in two parts."""
    assert not [each for each in reports if each.stack_bytes > (160 if each.source == "attention_float32" else 32)]


@pytest.mark.parametrize(("name", "most"), [("norm_kernel", 64), ("softmax_", 64), ("norm_backward", 128)])
def test_registers_are_within_what_the_plans_count_on(reports, name, most):
    assert (
        max(report.registers for report in reports if name in report.name and report.source != "jagged_softmax") <= most
    )


def test_the_bounds_check_has_at_most_32_registers_and_no_spills():
    found = [report for report in kernel_reports() if report.source == "bounds"]
    assert sum("bounds_check_kernel" in report.name for report in found) >= 4  # two modes of two dtypes
    assert not [report for report in found if report.spilled_bytes or report.stack_bytes]
    # The others hold at most 1,536 threads, and so are as full at 40 registers.
    of_2048_threads = "sm_80", "sm_90", "sm_100", "sm_103"
    assert not [each for each in found if each.registers > (32 if each.architecture in of_2048_threads else 40)]


def test_the_tables_kernels_leave_room_for_many_warps(reports):
    found = [report for report in reports if re.fullmatch("row_cache|table_(?!sort).*", report.source)]
    assert found and not [report for report in found if report.registers > 80]
