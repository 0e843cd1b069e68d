"""Options that are not tensors give under `torch.compile` what they give in eager mode."""

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.support import assert_same_bits

ROWS, OFFSETS = torch.arange(20.0).view(5, 4).sin(), torch.tensor([0, 2, 5])
HEADS = ROWS.view(5, 2, 2)
CALLS = {
    "padding_value": lambda value: hr.jagged_to_padded_dense(ROWS, OFFSETS, 3, padding_value=value),
    "integer padding_value": lambda value: hr.jagged_to_padded_dense(ROWS.long(), OFFSETS, 3, padding_value=value),
    "layer_norm's eps": lambda value: hr.layer_norm(ROWS, eps=value),
    "rms_norm's eps": lambda value: hr.rms_norm(ROWS, eps=value),
    "scale": lambda value: hr.jagged_attention(HEADS, HEADS, HEADS, OFFSETS, scale=value),
    "causal": lambda value: hr.jagged_attention(HEADS, HEADS, HEADS, OFFSETS, causal=value),
}


def assert_as_in_eager_mode(call, values, fullgraph=True):
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=fullgraph, backend="aot_eager")
    for value in values:
        assert_same_bits(compiled(value), call(value))


@pytest.mark.parametrize("option", ["padding_value", "integer padding_value"])
def test_a_padding_of_minus_one(option):
    assert_as_in_eager_mode(CALLS[option], [-1])


@pytest.mark.parametrize("option", CALLS)
def test_numbers_that_change_between_calls(option):
    """The second of a kind makes its value a symbol."""
    assert_as_in_eager_mode(CALLS[option], [1, 0, 1.0, 2.0, np.int64(2), np.float64(0)])


@pytest.mark.parametrize("kind", [int, np.int64])
def test_max_length(kind):
    assert_as_in_eager_mode(lambda length: hr.jagged_to_padded_dense(ROWS, OFFSETS, length), map(kind, [2, 3, 4]))


@pytest.mark.parametrize("option", ["padding_value", "rms_norm's eps"])
def test_narrower_numpy_scalars_work_with_a_graph_break(option):
    """torch hides their values from the trace."""
    assert_as_in_eager_mode(CALLS[option], [np.float32(1), np.int32(2)], fullgraph=False)


@pytest.mark.parametrize("offsets", [[0, 2, 5], (0, 2, 5), range(0, 6, 5), np.array([0, 2, 5], np.int32)], ids=repr)
def test_offsets_that_are_not_tensors(offsets):
    assert_as_in_eager_mode(lambda offsets: hr.jagged_softmax(ROWS, offsets), [offsets])


def test_no_indices():
    assert_as_in_eager_mode(lambda indices: hr.jagged_index_select(ROWS, OFFSETS, indices), [[]])
