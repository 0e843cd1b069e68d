import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hotrow as hr
from tests.jagged import reference
from tests.jagged.reference import LAYOUTS, ROW_SHAPES, nested_levels, offsets_of, random_array, with_gradients
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, assert_same_bits_on_any_thread_count, to_numpy

pytestmark = pytest.mark.kernels

ANY_DTYPE = st.sampled_from([*FLOAT_DTYPES, torch.bool, torch.uint8, torch.int64, torch.float64, torch.complex128])


@given(nested_levels(), ROW_SHAPES, ANY_DTYPE, LAYOUTS, st.sampled_from([0, 1]))
def test_to_and_from_padded_form(nesting, row, dtype, layout, padding):
    levels, lengths = nesting
    values = random_array((int(levels[-1][-1]), *row), dtype, layout)
    expected = reference.to_padded(values, levels, lengths, padding)
    assert_same_bits(hr.jagged_to_padded_dense(values, levels, lengths, padding), expected)
    as_numpy = [level.numpy() for level in levels]
    assert_same_bits(hr.jagged_to_padded_dense(to_numpy(values), as_numpy, lengths, padding), expected)
    dense = random_array(expected.shape, dtype, layout)
    assert_same_bits(hr.dense_to_jagged(dense, levels), reference.to_jagged(dense, levels))


@given(nested_levels(), ROW_SHAPES, st.sampled_from(FLOAT_DTYPES), LAYOUTS)
def test_values_and_gradients(nesting, row, dtype, layout):
    levels, lengths = nesting
    values = random_array((int(levels[-1][-1]), *row), dtype, layout)
    dense = random_array((len(levels[0]) - 1, *lengths, *row), dtype, layout, seed=2)
    for ours, theirs, *arguments in [
        (
            lambda x: hr.jagged_to_padded_dense(x, levels, lengths),
            lambda x: reference.to_padded(x, levels, lengths),
            values,
        ),
        (lambda y: hr.dense_to_jagged(y, levels), lambda y: reference.to_jagged(y, levels), dense),
        (
            lambda x, y: hr.jagged_dense_add(x, levels, y),
            lambda x, y: x + reference.to_jagged(y, levels),
            values,
            dense,
        ),
        (
            lambda x, y: hr.jagged_dense_mul(x, levels, y),
            lambda x, y: x * reference.to_jagged(y, levels),
            values,
            dense,
        ),
    ]:
        expected = with_gradients(theirs, *arguments, dtype=torch.float64)
        for pair in zip(with_gradients(ours, *arguments), expected, strict=True):
            assert_near(*pair)


@pytest.mark.parametrize(
    ("lengths", "length", "row"),
    [([3, 0, 9000, 1], 8000, (13,)), ([i % 23 for i in range(4000)], 19, ()), ([i % 7 for i in range(3000)], 8, (3,))],
    ids=["one long", "one value a row", "short"],
)
def test_threads_meet_inside_sequences(lengths, length, row):
    offsets = offsets_of(lengths)
    values, dense = random_array((sum(lengths), *row)), random_array((len(lengths), length, *row), seed=2)
    unpadded = reference.to_jagged(dense, [offsets])
    expected = [reference.to_padded(values, [offsets], [length], -2.5), unpadded, values + unpadded]

    def compute():
        padded = hr.jagged_to_padded_dense(values, offsets, length, -2.5)
        return [padded, hr.dense_to_jagged(dense, offsets), hr.jagged_dense_add(values, offsets, dense)]

    assert_same_bits(compute(), expected)
    assert_same_bits_on_any_thread_count(compute, counts=(1, 3, 7))


@pytest.mark.parametrize("cols", [1024, 1001])
def test_outputs_that_bypass_the_caches(cols):
    offsets = offsets_of([3000, 0, 1, 3700])
    values = random_array((1, cols)) + torch.arange(6701)[:, None]
    padded = hr.jagged_to_padded_dense(values, offsets, 3700, 7)
    for sequence, rows in zip(padded, values.split(offsets.diff().tolist()), strict=True):
        assert torch.equal(sequence[: len(rows)], rows)
        assert (sequence[len(rows) :] == 7).all()
    assert torch.equal(hr.dense_to_jagged(padded, offsets), values)
    assert torch.equal(hr.jagged_dense_mul(values, offsets, padded), values * values)


def test_dense_operands_that_are_views():
    offsets, values = offsets_of([2, 5, 0, 4]), random_array((11, 3))
    wide = random_array((4, 9, 3), seed=2)
    for dense in (wide[:, 2:6], wide[0].expand(4, 9, 3), wide[:, :1].expand(4, 9, 3)):
        assert_same_bits(hr.jagged_dense_add(values, offsets, dense), values + reference.to_jagged(dense, [offsets]))
        assert_same_bits(hr.dense_to_jagged(dense, offsets), reference.to_jagged(dense, [offsets]))
    assert_same_bits(hr.dense_to_jagged(wide.numpy()[::-1], offsets.numpy()), hr.dense_to_jagged(wide.flip(0), offsets))


def test_truncated_rows_get_no_gradient():
    values = torch.tensor([1.0, 2, 3, 4], requires_grad=True)
    out = hr.jagged_to_padded_dense(values, hr.lengths_to_offsets([3, 1]), 2)
    out.sum().backward()
    assert out.tolist() == [[1, 2], [4, 0]]
    assert values.grad.tolist() == [1, 1, 0, 1]


def test_every_sequence_empty():
    assert_same_bits(hr.jagged_to_padded_dense(torch.empty(0, 2), [0, 0, 0], 3, -1), torch.full((2, 3, 2), -1.0))


def test_a_product_past_the_dense_length_is_zero_whatever_the_row():
    assert hr.jagged_dense_mul(torch.tensor([2, torch.inf]), [0, 2], torch.tensor([[3.0]])).tolist() == [6, 0]


@pytest.mark.parametrize(
    ("dtype", "padding"),
    [
        (torch.int64, 2**63 - 1),
        (torch.int64, -(2**53) - 1),
        (torch.uint64, 2**64 - 1),
        (torch.int32, -1.0),
        (torch.int16, -300),
        (torch.bool, True),
        (torch.bfloat16, -float("inf")),
        (torch.float64, 0.1),
        (torch.complex128, 1 + 2j),
    ],
)
def test_padding_is_exact(dtype, padding):
    values = torch.ones(1, dtype=dtype)
    for each in (values, to_numpy(values)):
        assert hr.jagged_to_padded_dense(each, [0, 1], 70, padding).tolist() == [[1] + [padding] * 69]


def test_strings():
    words = np.array(["one", "two", "six"])
    padded = hr.jagged_to_padded_dense(words, [0, 1, 3], 30, "-")
    assert padded.tolist() == [["one"] + ["-"] * 29, ["two", "six"] + ["-"] * 28]
    assert hr.dense_to_jagged(padded[:, :1], [0, 1, 3]).tolist() == ["one", "two", ""]


@pytest.mark.parametrize("size", [1, 3, 16, 24, 32, 64, 128])
def test_padding_of_every_element_size(size):
    padding = bytes(range(1, size + 1))
    padded = hr.jagged_to_padded_dense(np.array([b"a"], f"S{size}"), [0, 1], 30, padding)
    assert padded.tolist() == [[b"a"] + [padding] * 29]


def test_second_derivatives():
    offsets = offsets_of([2, 4, 0])
    values, dense = random_array((6, 3)), random_array((3, 3, 3), seed=2)

    def penalty(multiply):
        def gradients(x, y):
            for_x, for_y = torch.autograd.grad(multiply(x, y).square().sum(), (x, y), create_graph=True)
            return torch.cat([for_x.flatten(), for_y.flatten()])

        return gradients

    ours = with_gradients(penalty(lambda x, y: hr.jagged_dense_mul(x, offsets, y)), values, dense)
    exact = with_gradients(
        penalty(lambda x, y: x * reference.to_jagged(y, [offsets])), values, dense, dtype=torch.double
    )
    for pair in zip(ours, exact, strict=True):
        assert_near(*pair)
