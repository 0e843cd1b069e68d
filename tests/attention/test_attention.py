from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hotrow as hr
from tests.attention import reference
from tests.attention.reference import offsets_of, with_gradients
from tests.dense.operands import layouts, operand
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, assert_same_bits_on_any_thread_count, to_numpy

pytestmark = pytest.mark.kernels

head_sizes = st.sampled_from([1, 3, 8, 16, 25, 32, 50, 64, 81])
every_kind = pytest.mark.parametrize(
    "options",
    [{"causal": causal, "activation": activation} for causal in (False, True) for activation in ("softmax", "silu")],
    ids=lambda options: f"{options['activation']}-{'causal' if options['causal'] else 'full'}",
)


def operands(total, heads, dim, value_dim, dtype=torch.float32, layout="contiguous"):
    """q, k, v and the result's gradient."""
    dims = (dim, dim, value_dim, value_dim)
    return [operand((total, heads, size), layout, dtype, seed) for seed, size in enumerate(dims)]


def attend(arrays, offsets, function=hr.jagged_attention, **options):
    return with_gradients(partial(function, offsets=offsets, **options), arrays[:3], arrays[3])


def check(arrays, offsets, activation, **options):
    dtype, exact = arrays[0].dtype, [array.double() for array in arrays]
    results = attend(arrays, offsets, activation=activation, **options)
    out, grad_q, grad_k, grad_v = attend(exact, offsets, reference.attention, activation=activation, **options)
    if activation == "softmax" and dtype != torch.float32:
        # The backward pass starts from the result as it was returned, so the reference does too.
        excess = ((results[0] - out) * exact[3]).sum(2)
        _, by_q, by_k = with_gradients(partial(reference.log_sum_exp, offsets=offsets, **options), exact[:2], excess)
        grad_q, grad_k = grad_q - by_q, grad_k - by_k
    for ours, theirs in zip(results, (out, grad_q, grad_k, grad_v), strict=True):
        assert ours.dtype == dtype
        # A softmax's gradients are differences of terms of size 1 or more, which may cancel.
        magnitude = max(theirs.abs().max(), 1) if theirs.numel() else 1
        # bfloat16 instructions round the weights, and the scores' gradients, as well as what is returned.
        assert_near(
            ours, theirs, magnitude=magnitude, roundings=3 if dtype == torch.bfloat16 else 1, float32_error=5e-6
        )


@given(
    lengths=reference.lengths,
    heads=st.integers(1, 3),
    dim=head_sizes,
    value_dim=head_sizes,
    dtype=st.sampled_from(FLOAT_DTYPES),
    layout=st.sampled_from(["contiguous", "transposed", "padded", "stepped"]),
    causal=st.booleans(),
    activation=st.sampled_from(["softmax", "silu"]),
    scale=st.sampled_from([None, 0.1, -0.2]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_matches_float64(lengths, heads, dim, value_dim, dtype, layout, causal, activation, scale, index_dtype):
    arrays = operands(sum(lengths), heads, dim, value_dim, dtype, layout)
    check(arrays, offsets_of(lengths, index_dtype), causal=causal, activation=activation, scale=scale)


@every_kind
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_cut_sequences_are_right_and_keep_their_bits(options, dtype):
    lengths = [3, 421, 0, 130]
    arrays, offsets = operands(sum(lengths), 2, 25, 18, dtype), offsets_of(lengths)
    assert_same_bits_on_any_thread_count(lambda: attend(arrays, offsets, **options), counts=(1, 2, 7))
    check(arrays, offsets, **options)


@every_kind
def test_a_sequence_does_not_depend_on_its_neighbours(options):
    arrays = operands(200, 2, 25, 50)
    alone = attend([array[7:190] for array in arrays], offsets_of([183]), **options)
    for array in arrays:
        array[:7] = array[190:] = torch.nan
    assert_same_bits([result[7:190] for result in attend(arrays, offsets_of([7, 183, 10]), **options)], alone)


@given(layout=layouts, dtype=st.sampled_from(FLOAT_DTYPES))
def test_layout_and_kind_of_array_do_not_change_the_bits(layout, dtype):
    arrays, offsets = operands(90, 2, 25, 7, dtype, layout), offsets_of([70, 20])
    expected = attend([array.contiguous() for array in arrays], offsets, causal=True)
    assert_same_bits(attend(arrays, offsets, causal=True), expected)
    backwards = [to_numpy(array.flip(0, 1))[::-1, ::-1] for array in arrays[:3]]
    assert_same_bits(hr.jagged_attention(*backwards, offsets.tolist(), causal=True), expected[0])


def test_slices_of_one_projection():
    projection, offsets = operand((100, 2 * (25 + 25 + 50))), offsets_of([30, 70])
    q, k, v = (part.unflatten(1, (2, -1)) for part in projection.split([50, 50, 100], 1))
    check([q, k, v, operand(v.shape, seed=1)], offsets, causal=True, activation="silu")


def test_huge_scores_pick_one_value():
    k = torch.arange(150.0).reshape(150, 1, 1)
    q, v, offsets = torch.full_like(k, 1e30), operand((150, 1, 5)), offsets_of([150])
    out, _, _, grad_v = attend([q, k, v, v], offsets, causal=True)
    assert_same_bits((out, grad_v), (v, v))
    assert_same_bits(hr.jagged_attention(q, k, v, offsets, scale=-1.0), v[:1].expand_as(v))


def test_keys_of_minus_infinity_weigh_nothing():
    q, v = torch.ones(100, 1, 1), operand((100, 1, 3))
    k = torch.zeros_like(q)
    k[:70] = -torch.inf
    assert_near(hr.jagged_attention(q, k, v, [0, 100]), v[70:].double().mean(0).expand_as(v))


@pytest.mark.parametrize("score", [-100.0, -1e36, torch.finfo(torch.float32).min])
def test_silu_of_a_very_negative_score_is_zero(score):
    ones = torch.ones(3, 1, 1)
    for result in attend([ones, score * ones, ones, ones], offsets_of([3]), activation="silu"):
        assert not result.any()


@pytest.mark.parametrize("activation", ["softmax", "silu"])
def test_a_nan_key_spoils_the_rows_that_see_it(activation):
    q, k, v, _ = operands(80, 1, 4, 4)
    k[37] = torch.nan
    out = hr.jagged_attention(q, k, v, [0, 80], causal=True, activation=activation)
    assert out[:37].isfinite().all()
    assert out[37:].isnan().all()


@every_kind
@pytest.mark.parametrize(
    ("lengths", "shape"), [([], (2, 4, 4)), ([0, 0], (2, 4, 4)), ([5], (0, 4, 4)), ([70], (2, 0, 4)), ([70], (2, 4, 0))]
)
def test_empty_axes(options, lengths, shape):
    check(operands(sum(lengths), *shape), offsets_of(lengths), scale=1.0, **options)


@pytest.mark.parametrize("activation", ["softmax", "silu"])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(("row", "bad"), [(1, torch.nan), (31, torch.inf), (50, -torch.inf), (98, torch.nan)])
def test_a_value_that_is_not_finite_does_not_cross_the_mask(activation, dtype, row, bad):
    offsets = offsets_of([100])
    options = {"causal": True, "activation": activation}
    exact = [array.double() for array in operands(100, 2, 19, 21, dtype)]
    expected = attend(exact, offsets, reference.attention, **options)
    # Results are the output and the gradients of q, k and v. The last operand is the output's gradient.
    earlier, later = slice(row), slice(row + 1, None)
    for spoiled, kept, rows in (0, (2, 3), later), (1, (0, 1), earlier), (2, (0, 1), earlier), (3, (2, 3), later):
        arrays = operands(100, 2, 19, 21, dtype)
        arrays[spoiled][row, :, 17] = bad
        results = attend(arrays, offsets, **options)
        for index in kept:
            magnitude = expected[index].abs().max()
            assert_near(results[index][rows], expected[index][rows], magnitude=magnitude, roundings=3)
        if spoiled == 2:
            assert not results[0][row:, :, 17].isfinite().any()
