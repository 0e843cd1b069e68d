"""The operators that run on torch's kernels, where they differ from the CPU's."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hotrow as hr
from hotrow.cpu import pack_weight
from hotrow.functional.attention import fused
from hotrow.gpu import attention, flash
from hotrow.gpu.buckets import Buckets
from hotrow.gpu.packing import packed_linear
from tests.attention import reference
from tests.attention.reference import offsets_of
from tests.attention.test_attention import attend, check, every_kind, operands
from tests.attention.test_products import check_dense_bmm
from tests.dense.operands import operand
from tests.gpu.routing import operators_on
from tests.support import FLOAT_DTYPES, assert_near

aten = torch.ops.aten


@pytest.fixture(scope="module", autouse=True)
def routed(gpu):
    with operators_on(gpu):
        yield


@every_kind
@pytest.mark.parametrize("scores", [60, 3000])
def test_attention_in_many_tiles(monkeypatch, options, scores):
    monkeypatch.setattr(attention, "TILE_SCORES", scores)
    lengths = [3, 70, 0, 2, 9, 1]
    check(operands(sum(lengths), 2, 5, 3), offsets_of(lengths), **options)


def inside_attention(monkeypatch, mode):
    """Turns a dispatch mode on below the facade, which would otherwise take the call for a trace."""
    for operator in (fused.JAGGED_ATTENTION, fused.JAGGED_ATTENTION_BACKWARD):

        def call(*arguments, function=operator._on_cpu):
            with mode:
                return function(*arguments)

        monkeypatch.setattr(operator, "_on_cpu", call)
    return mode


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


@every_kind
def test_attention_holds_no_square_of_scores(monkeypatch, options):
    monkeypatch.setattr(attention, "TILE_SCORES", 40_000)
    lengths = [1000, *[1] * 1000]
    largest = inside_attention(monkeypatch, LargestTensor())
    attend(operands(2000, 1, 4, 4), offsets_of(lengths), **options)
    assert 20_000 < largest.elements <= 40_000


@pytest.mark.parametrize("lengths", [[5000, *[1] * 999], list(range(300)), [0, 0], []], ids=lambda each: str(len(each)))
def test_buckets_at_most_double_the_rows(gpu, lengths):
    buckets = list(Buckets(np.cumsum([0, *lengths]), gpu))
    assert sum(lengths) <= sum(len(bucket.bounds) * bucket.length for bucket in buckets) <= 2 * sum(lengths)
    check_dense_bmm(lengths, 3, 2, torch.float32)


class FlashOnTheCpu(TorchDispatchMode):
    """Stands in for torch's CUDA kernels behind their real schemas, and demands what they do."""

    calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function not in (aten._flash_attention_forward.default, aten._flash_attention_backward.default):
            return function(*args, **kwargs or {})
        self.calls += 1
        given = dict(zip((each.name for each in function._schema.arguments), args, strict=False)) | kwargs
        q, k, v, offsets = (given[name] for name in ("query", "key", "value", "cum_seq_q"))
        assert q.shape == k.shape == v.shape
        assert q.shape[2] % 8 == 0
        assert offsets.dtype == torch.int32
        assert given["max_q"] == given["max_k"] == offsets.diff().max()
        sequence = torch.repeat_interleave(offsets.diff())
        seen = sequence[:, None] == sequence
        q, k, v = (each.double().transpose(0, 1) for each in (q, k, v))
        scores = (q @ k.mT * given["scale"]).masked_fill(~(seen.tril() if given["is_causal"] else seen), -torch.inf)

        def by_row(array):
            return array.transpose(0, 1).to(given["query"].dtype)

        if "grad_out" not in given:
            return by_row(scores.softmax(2) @ v), scores.logsumexp(2).float(), *[torch.empty(0)] * 3
        grad, out = (given[name].double().transpose(0, 1) for name in ("grad_out", "out"))
        weights = (scores - given["logsumexp"][..., None]).exp()
        slopes = weights * (grad @ v.mT - (grad * out).sum(2, keepdim=True)) * given["scale"]
        return by_row(slopes @ k), by_row(slopes.mT @ q), by_row(weights.mT @ grad)


@pytest.mark.cpu_only
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dims", [(16, 16), (25, 50), (8, 3)])
def test_flash_attention_is_called_as_its_schema_says(monkeypatch, causal, dims):
    monkeypatch.setattr(flash, "available", lambda q: True)
    stand_in = inside_attention(monkeypatch, FlashOnTheCpu())
    check(operands(40, 2, *dims, torch.bfloat16), offsets_of([9, 0, 31]), "softmax", causal=causal)
    assert stand_in.calls == 2


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[1:])
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_matches_float64(gpu, monkeypatch, causal, dtype):
    if gpu.type != "cuda":
        pytest.skip("torch has it on CUDA only")
    monkeypatch.setattr(flash, "available", lambda q: True)
    arrays, offsets = operands(340, 2, 25, 50, dtype), offsets_of([9, 0, 331])
    expected = attend([array.double() for array in arrays], offsets, reference.attention, causal=causal)
    for pair in zip(attend(arrays, offsets, causal=causal), expected, strict=True):
        assert_near(*pair, roundings=3)


def test_autocast_does_not_reach_into_the_back_end(gpu):
    (q, k, v, _), offsets = operands(20, 1, 8, 8), offsets_of([20])
    with torch.autocast(gpu.type, torch.bfloat16):
        out, _ = attention.jagged_attention(*(each.to(gpu) for each in (q, k, v, offsets)), False, "softmax", 8**-0.5)
    assert_near(out, reference.attention(q.double(), k.double(), v.double(), offsets))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_a_bfloat16_weight_meets_a_bfloat16_input(dtype):
    x, weight, bias = operand((7, 65), dtype=dtype), operand((9, 65), seed=1), operand((9,), seed=2)
    expected = (x.bfloat16().double() @ weight.bfloat16().double().T + bias).relu()
    assert_near(hr.linear(x, hr.pack_weight(weight, "bfloat16"), bias, "relu"), expected)


def test_a_weight_packed_for_the_cpu_is_refused(gpu):
    words = pack_weight(torch.ones(4, 3), "float32")
    with pytest.raises(ValueError, match="packed as float32 on the GPU"):
        packed_linear(torch.ones(3, device=gpu), words.to(gpu), 4, "float32", None, None)
