import itertools
import math

import pytest

import hotrow as hr
from hotrow.cpu.runtime.machine import cache_sizes

SHAPES = [
    (0, 5, 5),
    (5, 0, 5),
    (1, 1, 1),
    (1, 1024, 1024),
    (37, 1000, 479),
    (4096, 1, 64),
    (13, 64, 100_000),
    (2048, 1024, 1024),
    (100, 130, 5000),
]


@pytest.mark.kernels
@pytest.mark.parametrize("shape", SHAPES)
def test_every_tile_is_covered_exactly_once(shape):
    for threads in range(1, 257):
        plan = hr.plan_gemm(*shape, threads)
        assert math.prod(plan.threads) == len(plan.shares) == threads
        busy = [portion for portion in plan.shares if all(portion)]
        if not all(shape):
            assert not busy
            continue
        # The portions are the cells of a grid, whose runs lie end to end along each axis.
        axes = [sorted({portion[axis] for portion in busy}, key=lambda run: run.start) for axis in range(3)]
        for runs, length in zip(axes, shape, strict=True):
            assert [run.start for run in runs] + [length] == [0] + [run.stop for run in runs]
        assert len(busy) == len(set(busy)) and set(busy) == set(itertools.product(*axes))
        assert all(run.start % plan.tile[1] == 0 for run in axes[1])


@pytest.mark.parametrize("threads", [2, 7, 12, 61, 64, 251, 256])
def test_a_large_product_is_shared_evenly(threads):
    plan = hr.plan_gemm(8192, 4096, 1024, threads)
    assert max(math.prod(map(len, portion)) for portion in plan.shares) * threads <= 1.05 * 8192 * 4096 * 1024


def test_k_is_sliced_by_shape_alone_and_only_where_needed():
    plans = [hr.plan_gemm(4, 16, 100_000, threads) for threads in (1, 2, 7, 64)]
    assert len({(plan.k_slices, plan.cache_blocks[2]) for plan in plans}) == 1
    assert all(all(map(all, plan.shares)) for plan in plans)
    assert plans[-1].threads == (1, 1, 64)
    assert hr.plan_gemm(2048, 1024, 100_000, 64).k_slices == 1


@pytest.mark.kernels
def test_blocks_fit_this_machines_caches():
    l1, l2 = cache_sizes()
    plan = hr.plan_gemm(10_000, 10_000, 10_000)
    _, cols, depth = plan.cache_blocks
    assert l1 // 8 < 4 * plan.tile[0] * depth <= l1
    assert l2 // 8 < 4 * cols * depth <= l2


@pytest.mark.parametrize("arguments", [(-1, 1, 1), (1, 1, 2**70), (1, 1, 1, 0), (1, 1, 1, 5000)])
def test_impossible_plans_are_refused(arguments):
    with pytest.raises(ValueError, match="must be from"):
        hr.plan_gemm(*arguments)
