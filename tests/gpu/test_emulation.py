import pytest
import torch

from hotrow.gpu.loader import Kernels
from tests.gpu import emulation

pytestmark = pytest.mark.cpu_only

SOUND, EARLY_EXIT, TWO_BARRIERS, MISSING_LANE, MISALIGNED, MISSING_BARRIER, NEW_PTX, ABSENT_BLOCK = range(8)
REVERSED = [1000 * block + 63 - thread for block in range(3) for thread in range(64)]


@pytest.fixture(scope="module")
def kernels():
    kernels = Kernels()
    kernels.load(emulation.library())
    return kernels


def run(kernels, specimen, rows=1, threads=64):
    out = torch.zeros(3 * 64, 8, dtype=torch.int32)
    kernels.run_specimen(specimen, 3, rows, threads, out)
    return out


def test_barriers_warp_functions_and_atomics(kernels):
    for _ in range(2):  # in each order
        out = run(kernels, SOUND)
        assert out[:, 0].tolist() == REVERSED
        assert out[0, 7] == 3 * 64
        for t, row in enumerate(out[64:128, 1:7].tolist()):
            halves = t - t % 32 + 2 if t % 32 < 16 else t + (t % 32 < 31)
            assert row == [t ^ 5, t - 3 * (t % 8 >= 3), 0b111, 0b1111, halves, 22]


@pytest.mark.parametrize(
    ("specimen", "shape", "message"),
    [
        (EARLY_EXIT, {}, "never reach a __syncthreads"),
        (TWO_BARRIERS, {}, "different __syncthreads"),
        (MISSING_LANE, {}, "never reach a warp function"),
        (MISALIGNED, {}, "misaligned"),
        (NEW_PTX, {}, "the driver is too old to compile its PTX. Update the driver, or add this GPU"),
        (ABSENT_BLOCK, {}, "another block's memory is used while it does not run"),
        (SOUND, {"threads": 1025}, "block is beyond"),
        (SOUND, {"rows": 65536}, "grid is beyond"),
    ],
)
def test_faults_are_reported(kernels, specimen, shape, message):
    with pytest.raises(RuntimeError, match=message):
        run(kernels, specimen, **shape)
    assert run(kernels, SOUND)[:, 0].tolist() == REVERSED


def test_a_missing_barrier_gives_wrong_values(kernels):
    assert run(kernels, MISSING_BARRIER)[:, 0].tolist() != REVERSED


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 1, 1, 32), TypeError, "takes 5 arguments"),
        ((0.5, 1, 1, 32, None), TypeError, "integer"),
        ((0, 1, 1, 32, [1]), TypeError, "argument 4 of run_specimen must be a tensor"),
        ((0, 1, 1, 32, torch.empty(256, device="meta")), ValueError, "is on meta"),
    ],
)
def test_the_binding_refuses_what_a_function_does_not_take(kernels, arguments, error, message):
    with pytest.raises(error, match=message):
        kernels.run_specimen(*arguments)
