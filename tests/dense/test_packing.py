import copy
import pickle

import pytest
import torch
from hypothesis import given

import hotrow as hr
from hotrow.cpu.runtime.machine import instruction_sets
from tests.dense.operands import depths, layouts, operand, sizes
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, assert_same_bits_on_any_thread_count, to_numpy

PACKED_DTYPES = ["float32", "bfloat16", "int8"]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("packed_dtype", ["float32", "bfloat16"])
@given(m=sizes, n=sizes, k=depths, x_layout=layouts, weight_layout=layouts.filter(lambda name: name != "broadcast"))
def test_floating_weights_match_float64(packed_dtype, dtype, m, n, k, x_layout, weight_layout):
    x, weight, bias = operand((m, k), x_layout, dtype), operand((n, k), weight_layout, seed=1), operand((n,), seed=2)
    result = hr.linear(x, hr.pack_weight(weight, packed_dtype), bias, "relu")
    if packed_dtype == "bfloat16":
        weight = weight.bfloat16()
        kept_as_rows = n == 1 or (n <= 4 and k >= 16 * n)
        x = x.bfloat16() if instruction_sets[-1] == "avx512_bf16" and not kept_as_rows else x
    x, weight = x.double(), weight.double()
    assert result.dtype == dtype
    assert_near(result, (x @ weight.T + bias).relu(), magnitude=x.abs() @ weight.abs().T + 4)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@given(m=sizes, n=sizes, k=depths)
def test_int8_is_exact_on_values_that_it_can_hold(dtype, m, n, k):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(0, 256, (m, k), generator=generator).double()
    weight = torch.randint(-127, 128, (n, k), generator=generator).double()
    x[:, :1], x[:, 1:2], weight[:, -1:] = 0, 255, -127
    x = (x - torch.arange(m)[:, None] % 200) / 2 ** (6 + torch.arange(m)[:, None] % 3)
    weight /= 2 ** (7 + torch.arange(n)[:, None] % 4)
    bias = operand((n,))
    result = hr.linear(x.to(dtype), hr.pack_weight(weight.float(), "int8"), bias)
    assert_near(result, x @ weight.T + bias, magnitude=(x.abs() + 4) @ weight.abs().T + 4)


@pytest.mark.kernels
def test_int8_does_not_saturate_or_overflow():
    x = torch.full((2, 70_000), 255.0)
    x[:, 0] = 0
    weight = torch.tensor([[127.0], [-127.0]]).expand(2, 70_000)
    assert_near(hr.linear(x, hr.pack_weight(weight, "int8")), x.double() @ weight.double().T)


@pytest.mark.kernels
@pytest.mark.cpu_only
def test_int8_takes_rows_of_any_finite_range():
    x = torch.tensor([[-3e38, 3e38, 3e38, -3e38], [3e38] * 4, [-1e36, 2e36, 2e36, 2e36], [1e-39, 0, 0, 1e-39]])
    weight = torch.tensor([[1.0, 1, 1, 0], [0, -1, 1, 1]]) / 4
    expected = x.double() @ weight.double().T
    assert_near(hr.linear(x, hr.pack_weight(weight, "int8")), expected, magnitude=x.abs().amax(1, True) + 1e-30)


@pytest.mark.kernels
def test_int8_errs_by_no_more_than_its_steps():
    x, weight = operand((50, 300)).double(), operand((70, 300), seed=1).double()
    x_step, weight_step = (x.amax(1) - x.amin(1))[:, None] / 255, weight.abs().amax(1) / 127
    spread = ((x_step**2 * weight.square().sum(1) + x.square().sum(1)[:, None] * weight_step**2) / 12).sqrt()
    error = hr.linear(x.float(), hr.pack_weight(weight.float(), "int8")) - x @ weight.T
    assert (error / spread).std() == pytest.approx(1, abs=0.05)


@pytest.mark.kernels
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_int8_keeps_values_that_are_not_finite_visible(bad):
    x, weight = operand((3, 37)), operand((4, 37), seed=1)
    x[1, 20], weight[2, 5], weight[3], x[2] = bad, bad, 0, 0
    result = hr.linear(x, hr.pack_weight(weight, "int8"))
    assert result.isnan().tolist() == [[False, False, True, False], [True] * 4, [False, False, True, False]]
    assert result[0, 3] == result[2, 0] == 0


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", PACKED_DTYPES)
@pytest.mark.parametrize(
    ("n", "k"), [(1000, 1000), (1, 256), (1, 5), (2, 67), (20, 101), (3, 4100), (3, 16400), (70, 4100)]
)
def test_a_row_depends_on_neither_its_batch_nor_the_threads(dtype, n, k):
    packed, x = hr.pack_weight(operand((n, k)), dtype), operand((90, k), seed=1)
    whole = hr.linear(x, packed, None, "silu")
    for rows in (slice(0, 1), slice(40, 42), slice(77, 90)):
        assert_same_bits(hr.linear(x[rows], packed, None, "silu"), whole[rows])
    assert_same_bits_on_any_thread_count(lambda: hr.linear(x, packed))


@pytest.mark.parametrize("dtype", PACKED_DTYPES)
def test_it_is_a_snapshot_that_serves_both_kinds_of_array(dtype):
    weight, x = operand((20, 30)), operand((4, 30), seed=1)
    packed, from_numpy = hr.pack_weight(weight, dtype), hr.pack_weight(to_numpy(weight), dtype)
    expected = hr.linear(x, packed)
    weight.zero_()
    for other in (packed, from_numpy, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert_same_bits(hr.linear(x, other), expected)
        assert_same_bits(hr.linear(to_numpy(x), other), expected)


def test_narrow_dtypes_save_memory():
    nbytes = [hr.pack_weight(torch.ones(256, 1024), dtype).nbytes for dtype in PACKED_DTYPES]
    assert nbytes == [256 * 1024 * 4, 256 * 1024 * 2, 256 * (1024 + 8)]


def test_misuse_is_refused():
    packed = hr.pack_weight(torch.ones(4, 3))
    with pytest.raises(RuntimeError, match="packed weight is for inference"):
        hr.linear(torch.ones(3, requires_grad=True), packed).sum().backward()
    with pytest.raises(ValueError, match="dtype must be one of"):
        hr.pack_weight(torch.ones(4, 3), "int4")
    rebuild, arguments = packed.__reduce__()
    with pytest.raises(ValueError, match="another instruction set"):
        rebuild(*arguments[:-1], 3)
    packed.shape = (400, 3)
    with pytest.raises(ValueError, match="not a 400 x 3 weight"):
        hr.linear(torch.ones(3), packed)
