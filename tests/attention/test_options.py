"""Dropout, separate keys, windows, targets and biases."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hotrow as hr
from tests.attention import reference
from tests.attention.reference import offsets_of, with_gradients
from tests.dense.operands import operand
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, assert_same_bits_on_any_thread_count, to_numpy

pytestmark = pytest.mark.kernels

BIASES = ("position_bias", "time_bias")
lengths = st.one_of(st.integers(0, 9), st.sampled_from([16, 17, 31, 33, 63, 64, 65, 97, 129, 200]))


def operands(queries, keys, heads, dim, value_dim, dtype=torch.float32):
    """q, k, v and the result's gradient."""
    shapes = (queries, heads, dim), (keys, heads, dim), (keys, heads, value_dim), (queries, heads, value_dim)
    return [operand(shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def times(count, bits, seed):
    return torch.from_numpy(np.random.default_rng(seed).integers(-(2**bits), 2**bits, count))


def time_options(shape, queries, keys, bits=20):
    bias = operand(shape, seed=5)
    return {"time_bias": bias, "query_times": times(queries, bits, 0), "key_times": times(keys, bits, 1)}


def attend(arrays, function=hr.jagged_attention, **options):
    """The result, and the gradients of all but the last of `arrays` and then of the biases."""
    *operands, grad = arrays
    names = [name for name in BIASES if name in options]

    def call(*leaves):
        return function(*leaves[: len(operands)], **options | dict(zip(names, leaves[len(operands) :], strict=True)))

    return with_gradients(call, [*operands, *map(options.get, names)], grad)


def check(arrays, activation="softmax", dropout=0.0, **options):
    dtype, exact = arrays[0].dtype, [array.double() for array in arrays]
    weighting = {"activation": activation, "dropout": dropout, "seed": 11}
    results = attend(arrays, **weighting, **options)
    options |= {name: options[name].double() for name in BIASES if name in options}
    expected = list(attend(exact, reference.attention, **weighting, **options))
    if activation == "softmax" and dtype != torch.float32:
        # The backward pass starts from the result as it was returned, so the reference does too.
        excess = ((results[0] - expected[0]) * exact[3]).sum(2)
        for index, change in zip(
            (1, 2, 4, 5), attend([*exact[:2], excess], reference.log_sum_exp, **options)[1:], strict=False
        ):
            expected[index] = expected[index] - change
    # A bias's gradient sums a term for each element of the result's, and with silu for each key as well.
    terms = exact[3].numel() * (len(exact[1]) if activation == "silu" else 1)
    for index, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        # Terms of size 1 or more may cancel.
        magnitude = max(theirs.abs().max(), 1 if index < 4 else math.sqrt(terms)) if theirs.numel() else 1
        assert_near(
            ours, theirs, magnitude=magnitude, roundings=3 if dtype == torch.bfloat16 else 1, float32_error=5e-6
        )


@settings(max_examples=settings().max_examples * 2)
@given(data=st.data(), queries=st.lists(lengths, max_size=3), heads=st.integers(1, 2))
def test_combinations_match_float64(data, queries, heads):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    keys, options = queries, {"offsets": offsets_of(queries), "causal": one_of(False, True)}
    if one_of(False, True):
        keys = [data.draw(lengths) for _ in queries]
        options["kv_offsets"] = offsets_of(keys, one_of(torch.int32, torch.int64))
    if one_of(False, True):
        options["num_targets"] = torch.tensor([data.draw(st.integers(0, count)) for count in keys], dtype=torch.int64)
    if entries := one_of(0, 1, 7, 101, 601):
        options["position_bias"] = operand(
            one_of((entries,), (heads, entries)), one_of("contiguous", "stepped"), seed=4
        )
    if entries := one_of(0, 1, 20, 129, 200):
        shape = one_of((entries,), (heads, entries))
        options |= time_options(shape, sum(queries), sum(keys), one_of(0, 6, 30, 63))
        options["query_times"] *= one_of(1, 1, 0)
    arrays = operands(sum(queries), sum(keys), heads, one_of(3, 16, 25), one_of(5, 32), one_of(*FLOAT_DTYPES))
    options |= {"window": one_of(None, None, 0, 1, 20, 70, 2**63 - 1), "scale": one_of(None, -0.2)}
    check(arrays, one_of("softmax", "silu"), one_of(0.0, 0.0, 0.3), **options)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(("activation", "dropout", "dim"), [("softmax", 0.3, 25), ("silu", 0.0, 32)])
def test_targets_that_start_anywhere_in_a_block_match_float64(activation, dropout, dim, dtype):
    queries, keys = [150, 70, 5, 90, 19], [187, 70, 40, 30, 19]
    options = {"offsets": offsets_of(queries), "kv_offsets": offsets_of(keys), "position_bias": operand((2, 41))}
    options |= {"num_targets": torch.tensor([150, 33, 20, 29, 19]), **time_options((2, 60), sum(queries), sum(keys))}
    options["query_times"][:150] = 7
    check(operands(sum(queries), sum(keys), 2, dim, 21, dtype), activation, dropout, causal=True, **options)


LONG = [3, 421, 0, 130]
KEYS = [300, 140, 5, 0]
CUT = {
    "biases": {"causal": True, "position_bias": operand((2, 301)), **time_options((129,), sum(LONG), sum(LONG))},
    "window": {"window": 40, "num_targets": torch.tensor([1, 150, 0, 0]), "position_bias": operand((9,))},
    "keys": {"causal": True, "kv_offsets": offsets_of(KEYS), **time_options((2, 40), sum(LONG), sum(KEYS))},
}


@pytest.mark.parametrize(("name", "activation"), [("biases", "silu"), ("window", "softmax"), ("keys", "softmax")])
def test_cut_sequences_are_right_and_keep_their_bits(name, activation):
    options = CUT[name] | {"offsets": offsets_of(LONG), "activation": activation, "dropout": 0.2}
    arrays = operands(sum(LONG), sum(KEYS if name == "keys" else LONG), 2, 25, 18)
    check(arrays, **options)
    assert_same_bits_on_any_thread_count(lambda: attend(arrays, seed=3, **options), counts=(1, 2, 7))
    as_numpy = {name: to_numpy(value) if torch.is_tensor(value) else value for name, value in options.items()}
    from_numpy = hr.jagged_attention(*map(to_numpy, arrays[:3]), seed=3, **as_numpy)
    assert_same_bits(from_numpy, hr.jagged_attention(*arrays[:3], seed=3, **options))


@pytest.mark.parametrize("origin", [0, 1_700_000_000_123_456_789, -(2**63)])
def test_gaps_on_either_side_of_each_edge_read_their_own_bucket(origin):
    edges = [math.ceil(math.exp(0.301 * bucket)) for bucket in range(100)]
    gaps = [0, *(edge + step for edge in edges for step in (-1, 0)), *(2**bits - 1 for bits in range(45, 65))]
    query_times = torch.tensor([origin + gap for gap in gaps if origin + gap < 2**63])
    q, ones, key_times = torch.zeros(len(query_times), 1, 1), torch.ones(1, 1, 1), torch.tensor([origin])
    # silu leaves a number as large as these as it is.
    biases = {"time_bias": torch.arange(100.0, 250), "query_times": query_times, "key_times": key_times}
    out = hr.jagged_attention(q, ones, ones, [0, len(q)], kv_offsets=[0, 1], activation="silu", **biases)
    assert (out.flatten() - 100).tolist() == reference.time_buckets(query_times, key_times).flatten().tolist()


def test_candidates_score_as_each_would_alone_after_the_history():
    q, k, v, _ = operands(90, 90, 2, 8, 8)
    options = {"causal": True, "position_bias": operand((31,)), "window": 45}
    together = hr.jagged_attention(q[50:], k, v, [0, 40], kv_offsets=[0, 90], num_targets=[40], **options)
    for candidate in 50, 71, 89:
        rows = [*range(50), candidate]
        assert_near(together[candidate - 50], hr.jagged_attention(q[rows], k[rows], v[rows], [0, 51], **options)[-1])


@pytest.mark.parametrize("activation", ["softmax", "silu"])
@pytest.mark.parametrize(("row", "targets", "window"), [(37, 0, 10), (70, 45, None), (3, 20, 50)])
def test_a_nan_does_not_cross_a_window_or_reach_another_target(activation, row, targets, window):
    options = {"offsets": [0, 100], "activation": activation, "num_targets": [targets], "window": window}
    masked, _ = reference.mask_and_distances(100, 100, targets, False, window)
    expected = attend(operands(100, 100, 1, 9, 5), **options)
    # Results are the output and the gradients of q, k and v. The last operand is the output's gradient.
    for spoiled, kept in (0, (2, 3)), (1, (0, 1)), (2, (0, 1)), (3, (2, 3)):
        arrays, apart = operands(100, 100, 1, 9, 5), masked[:, row] if 0 in kept else masked[row]
        arrays[spoiled][row] = torch.nan
        results = attend(arrays, **options)
        for index in kept:
            assert_near(results[index][apart], expected[index][apart], magnitude=expected[index].abs().max())
        assert results[kept[0]][~apart].isnan().all()


@pytest.mark.parametrize("activation", ["softmax", "silu"])
def test_queries_that_see_nothing_give_and_get_zeros(activation):
    arrays = operands(80, 5, 2, 4, 4)
    arrays[0][:75] = arrays[3][:75] = torch.nan
    options = {"kv_offsets": [0, 0, 5], "causal": True, "activation": activation, "position_bias": operand((5,))}
    results = attend(arrays, offsets=[0, 10, 80], **options)
    assert not results[0][:75].any() and not results[1][:75].any()
    assert all(result.isfinite().all() for result in results)


def test_a_bias_of_minus_infinity_masks_for_a_softmax():
    arrays, bias = operands(70, 70, 1, 4, 4), torch.tensor([0, 0, -torch.inf])
    *results, by_position = attend(arrays, offsets=[0, 70], position_bias=bias)
    for pair in zip(results, attend(arrays, offsets=[0, 70], causal=True), strict=True):
        assert_near(*pair)
    assert by_position[2] == 0


@pytest.mark.parametrize("size", [1e-41, 2**-133, 1e-25, 1e25, torch.inf, torch.nan])
def test_a_bias_gets_a_gradient_of_any_size(size):
    """silu's slope at 0 is a half."""
    zeros, ones = torch.zeros(4, 1, 1), torch.ones(4, 1, 1)
    grad = torch.tensor([2, -4, 8, 2]).view(4, 1, 1) * torch.tensor(size)
    options = {"offsets": [0, 1, 2, 3, 4], "activation": "silu", "position_bias": torch.zeros(1)}
    by_position = attend([zeros, zeros, ones, grad], **options)[4]
    torch.testing.assert_close(by_position, grad.sum((0, 1)) / 2, rtol=0, atol=0, equal_nan=True)


def test_dropout_follows_torchs_generator_and_keeps_the_mean():
    ones = torch.ones(300, 2, 1)
    dropped = partial(hr.jagged_attention, ones, ones, ones, [0, 300], dropout=0.25)
    torch.manual_seed(0)
    first, second = dropped(), dropped()
    torch.manual_seed(0)
    assert_same_bits(dropped(), first)
    assert not torch.equal(first, second) and not torch.equal(first[:, 0], first[:, 1])
    assert abs(first.mean() - 1) < 0.005 and 0.9 < first.std() / math.sqrt(0.25 / 0.75 / 300) < 1.1
    assert not dropped(dropout=1).any()


def test_under_autocast_a_bias_keeps_its_dtype():
    arrays = operands(40, 40, 2, 8, 8)
    options = {"offsets": [0, 40], "position_bias": operand((9,)), **time_options((30,), 40, 40)}
    options["time_bias"] = options["time_bias"].half()
    with torch.autocast("cpu", torch.bfloat16):
        out, *_, by_position, by_time = attend(arrays, **options)
    assert (out.dtype, by_position.dtype, by_time.dtype) == (torch.bfloat16, torch.float32, torch.float16)
    expected = attend([array.bfloat16() for array in arrays], **options | {"time_bias": options["time_bias"].float()})
    assert_same_bits((out, by_position, by_time), (expected[0], expected[4], expected[5].half()))
