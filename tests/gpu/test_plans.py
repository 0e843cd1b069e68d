import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotrow.launch.launch_plans import plan_strips
from hotrow.launch.reduction_plan import plan_reduction
from tests.support import run_python


def sizes(most_bits):
    """Of every magnitude, and often next to a power of two."""
    near = st.builds(
        lambda bits, off: max(2**bits + off, 0), st.integers(0, most_bits - 1), st.sampled_from([-8, -1, 0, 1, 8])
    )
    return near | st.integers(0, most_bits).flatmap(lambda bits: st.integers(0, 2**bits))


@pytest.mark.parametrize("warp", [32, 64])
@settings(max_examples=400)
@given(
    shape=st.integers(4, 32).flatmap(lambda bits: st.tuples(sizes(bits), sizes(36 - bits))),
    dtype=st.sampled_from(["float32", "bfloat16", "float16"]),
    flags=st.fixed_dictionaries(dict.fromkeys(["backward", "with_parameters", "aligned"], st.booleans())),
    count=st.sampled_from([1, 14, 108, 132, 304]),
    threads=st.sampled_from([256, 512, 1024]),
    registers=st.sampled_from([32768, 65536, 131072]),
    cluster=st.sampled_from([1, 8]),
)
def test_a_plan_covers_the_rows_within_the_limits(warp, shape, dtype, flags, count, threads, registers, cluster):
    rows, cols = shape
    limits = {"multiprocessors": count, "warp_size": warp, "max_block_threads": threads, "registers": registers}
    plan = plan_reduction(rows, cols, dtype, **flags, **limits, max_cluster_blocks=cluster)
    (along, down), (slices, row_blocks) = plan.block, plan.grid
    itemsize, held = 4 if dtype == "float32" else 2, plan.vector_width * plan.persistent_batch

    possible = [
        size for size in (4, 16) if flags["aligned"] and cols * itemsize % size == 0 and (size == 16 or cols > 16)
    ]
    assert plan.vector_width * itemsize == max(possible, default=itemsize)
    assert 1 <= held <= (16 if flags["backward"] or plan.vector_width * itemsize < 16 else 32)
    assert plan.vector_width * itemsize == 16 or along in (1, 8) or along % warp == 0
    assert 0 < along * down <= threads
    assert along * down % warp == 0
    assert along % warp == 0 or warp % along == 0
    assert along * down * (128 if flags["backward"] else 64) <= min(registers, 65536)
    assert slices * row_blocks < 2**31
    assert (slices - 1) * held * along < max(cols, 1) <= slices * held * along
    assert bool(row_blocks) == bool(rows * cols)
    assert (row_blocks - 1) * down < rows
    if cols and not (flags["backward"] and flags["with_parameters"]):
        assert row_blocks * down >= rows
    assert plan.persistent or cols > 2048 * cluster
    assert plan.cluster == 1 or (plan.cluster == slices <= cluster and down == 1 and along % warp == 0)


@pytest.mark.parametrize("warp", [32, 64])
@given(sizes(36), sizes(20), sizes(30), st.sampled_from([2, 4]), st.booleans())
def test_a_jagged_softmax_team_divides_its_block(warp, total, cols, sequences, itemsize, aligned):
    width, lanes, team, slice_rows = plan_strips(total, cols, sequences, itemsize, aligned, warp)
    assert cols % width == warp % lanes == team % lanes == 256 % team == 0
    assert (slice_rows + 1) ** 2 > total


def test_plans_follow_the_shape():
    assert plan_reduction(1_000_000, 64).block == (4, 64)
    assert plan_reduction(100_000, 1024).block == (32, 8)
    assert plan_reduction(100, 1024).grid == (1, 100)
    assert plan_reduction(2048, 65_536).block == (256, 1)
    for backward, blocks, longest in (False, 1, 32_768), (False, 8, 262_144), (True, 1, 8192), (True, 8, 65_536):
        plans = [plan_reduction(8, longest + more, backward=backward, max_cluster_blocks=blocks) for more in (0, 4)]
        assert [plan.persistent for plan in plans] == [True, False]
    assert plan_reduction(2, 10_000_000).grid[0] > 132


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"rows": -1}, ValueError),
        ({"cols": 2**70}, ValueError),
        ({"cols": 1.5}, TypeError),
        ({"dtype": "float64"}, TypeError),
        ({"warp_size": 0}, ValueError),
        ({"multiprocessors": 0}, ValueError),
    ],
)
def test_bad_arguments(arguments, error):
    with pytest.raises(error):
        plan_reduction(**{"rows": 4, "cols": 4} | arguments)


def test_it_needs_no_torch():
    code = "import sys, hotrow.launch.reduction_plan as p; p.plan_reduction(8, 8); print('torch' in sys.modules)"
    assert run_python(code=code) == "False\n"
