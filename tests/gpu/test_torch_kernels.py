"""The operators that run on torch's kernels, where they differ from the CPU's."""

import pytest
import torch

import hotrow as hr
from hotrow.cpu import pack_weight
from hotrow.gpu import dense
from hotrow.gpu.packing import packed_linear
from tests.dense.operands import operand
from tests.gpu.routing import operators_on
from tests.support import FLOAT_DTYPES, assert_near


@pytest.fixture(scope="module", autouse=True)
def routed(gpu):
    with operators_on(gpu):
        yield


def test_autocast_does_not_reach_into_the_back_end(gpu):
    x, weight = operand((7, 65)), operand((9, 65), seed=1)
    with torch.autocast(gpu.type, torch.bfloat16):
        out = dense.linear(x.to(gpu), weight.to(gpu), None, None)
    assert_near(out, x.double() @ weight.double().T)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_a_bfloat16_weight_meets_a_bfloat16_input(dtype):
    x, weight, bias = operand((7, 65), dtype=dtype), operand((9, 65), seed=1), operand((9,), seed=2)
    expected = (x.bfloat16().double() @ weight.bfloat16().double().T + bias).relu()
    assert_near(hr.linear(x, hr.pack_weight(weight, "bfloat16"), bias, "relu"), expected)


def test_a_weight_packed_for_the_cpu_is_refused(gpu):
    words = pack_weight(torch.ones(4, 3), "float32")
    with pytest.raises(ValueError, match="packed as float32 on the GPU"):
        packed_linear(torch.ones(3, device=gpu), words.to(gpu), 4, "float32", None, None)
