"""Every form of the kernels that use the tensor cores, on inputs small enough for compute-sanitizer."""

import pytest
import torch

import hotrow as hr
from hotrow.gpu import products
from tests.attention import reference, test_options, test_products
from tests.attention.reference import offsets_of
from tests.attention.test_attention import attend, check, every_kind, operands
from tests.dense.operands import operand
from tests.gpu.routing import operators_on
from tests.support import FLOAT_DTYPES, assert_near

pytestmark = pytest.mark.sanitized
each_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)


@pytest.fixture(scope="module", autouse=True)
def routed(gpu):
    with operators_on(gpu):
        yield


@each_dtype
@pytest.mark.parametrize(
    ("dims", "activation", "causal"),
    [
        ((32, 8), "softmax", True),
        ((50, 25), "silu", True),
        ((128, 128), "softmax", False),
        ((130, 8), "silu", False),
        ((16, 264), "softmax", True),
    ],
    ids=str,
)
def test_attention_at_every_head_size(dims, activation, causal, dtype):
    lengths = [3, 0, 70, *[1] * 40, 17]
    check(operands(sum(lengths), 2, *dims, dtype), offsets_of(lengths), activation, causal=causal)


@pytest.mark.parametrize(
    ("dim", "dtype", "activation"),
    [(70, torch.float32, "softmax"), (128, torch.bfloat16, "silu"), (130, torch.float16, "softmax")],
    ids=str,
)
def test_options_with_wide_heads(dim, dtype, activation):
    options = {"offsets": offsets_of([3, 0, 40]), "kv_offsets": offsets_of([9, 2, 70]), "window": 20}
    options |= {"num_targets": torch.tensor([1, 0, 30]), "position_bias": operand((2, 21))}
    options |= test_options.time_options((40,), 43, 81)
    test_options.check(test_options.operands(43, 81, 2, dim, dim, dtype), activation, 0.3, **options)


def test_a_block_that_starts_again_adds_to_a_bias_once():
    arrays, options = operands(12, 1, 8, 8), {"offsets": offsets_of([9, 3]), "position_bias": operand((17,))}
    expected = test_options.attend(arrays, **options)[4]
    arrays[2][10] = torch.nan
    by_position = test_options.attend(arrays, **options)[4]
    assert by_position[6:11].isnan().all()
    assert_near(by_position[:6], expected[:6])


@every_kind
@pytest.mark.parametrize("spoiled", range(4))
def test_a_sequence_that_is_not_finite_leaves_those_in_its_block_alone(options, spoiled):
    arrays, offsets = operands(12, 1, 8, 8), offsets_of([5, 3, 4])
    expected = attend([array.double() for array in arrays], offsets, reference.attention, **options)
    arrays[spoiled][5:8, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    others = [*range(5), *range(8, 12)]
    for ours, theirs in zip(attend(arrays, offsets, **options), expected, strict=True):
        assert_near(ours[others], theirs[others], float32_error=5e-6)


def test_attention_takes_long_jobs_first():
    check(operands(1030, 1, 8, 8, torch.bfloat16), offsets_of([1000, 30]), "softmax", causal=True)


def test_attention_over_thousands_of_empty_sequences():
    lengths = [*[0] * 1100, 2, *[0] * 33_000, 5, 1, *[0] * 40]
    arrays = operands(8, 1, 4, 4)
    expected = attend([array.double() for array in arrays], offsets_of([2, 5, 1]), reference.attention)
    for pair in zip(attend(arrays, offsets_of(lengths)), expected, strict=True):
        assert_near(*pair, float32_error=5e-6)


@each_dtype
@pytest.mark.parametrize(("k", "n"), [(1, 1), (7, 4), (16, 16), (25, 50), (72, 40), (136, 130)])
def test_products_of_every_form(k, n, dtype):
    test_products.check_dense_bmm([150, 0, 260, 3], k, n, dtype)


@pytest.mark.parametrize(("m", "n"), [(2, 3), (40, 70)])
def test_a_few_long_sequences_are_cut_into_parts(gpu, m, n):
    offsets, x, y = offsets_of([1201, 2]), operand((1203, m)), operand((1203, n), seed=1)
    assert products._parts(x.to(gpu), 2, m * n) > 1
    expected, magnitude = (
        reference.jagged_bmm(a.double(), b.double(), offsets) for a, b in [(x, y), (x.abs(), y.abs())]
    )
    assert_near(hr.jagged_jagged_bmm(x, y, offsets), expected, magnitude=magnitude)


@pytest.mark.parametrize("value", [torch.inf, torch.finfo(torch.float32).max])
def test_splitting_a_float_keeps_the_ends_of_its_range(value):
    dense = torch.ones(1, 40, 40)
    dense[0, 3, 5] = value
    out = hr.jagged_dense_bmm(torch.full((2, 40), -0.5), [0, 2], dense)
    torch.testing.assert_close(out.double(), -0.5 * dense.double().sum(1).expand(2, -1), rtol=2e-6, atol=0)


@each_dtype
@pytest.mark.parametrize(("features", "dim"), [(9, 3), (27, 16), (70, 70)])
def test_interaction_in_one_tile_and_in_many(features, dim, dtype):
    rows, cols = torch.tril_indices(features, features, -1)
    x, grad = operand((2, features, dim), dtype=dtype), operand((2, len(rows)), dtype=dtype, seed=1)
    test_products.check(hr.dot_interaction, lambda x: (x @ x.mT)[:, rows, cols], [x], grad)
