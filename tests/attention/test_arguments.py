import pytest
import torch

import hotrow as hr
import hotrow.ops.library

HEADS, ROWS, DENSE, OFFSETS = torch.ones(5, 2, 4), torch.ones(5, 4), torch.ones(2, 4, 3), [0, 2, 5]
BOUNDS = torch.tensor(OFFSETS)


@pytest.mark.parametrize(
    "call",
    [
        lambda offsets: hr.jagged_attention(HEADS, HEADS, HEADS, offsets),
        lambda offsets: hr.jagged_dense_bmm(ROWS, offsets, DENSE),
        lambda offsets: hr.jagged_jagged_bmm(ROWS, ROWS, offsets),
    ],
)
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 2, 5], "start at 0"),
        ([0, 6, 5], "never decrease"),
        ([0, 2, 4], "end at 5"),
        ([0, 2, 2**40], "end at 5"),
        ([], "offsets"),
    ],
)
def test_bad_offsets_are_refused(call, offsets, message):
    with pytest.raises(ValueError, match=message):
        call(offsets)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": HEADS.double()}, TypeError, "q is float64"),
        ({"v": HEADS.half()}, TypeError, "v is float16"),
        ({"k": HEADS.numpy()}, TypeError, "mix NumPy"),
        ({"q": ROWS}, ValueError, r"\[total, heads, dim\]"),
        ({"k": HEADS[..., :3]}, ValueError, "k must have the shape of q"),
        ({"v": HEADS[:, :1]}, ValueError, "rows and heads of q"),
        ({"v": HEADS[:4]}, ValueError, "rows and heads of q"),
        ({"activation": "relu"}, ValueError, "'softmax' or 'silu'"),
        ({"scale": float("nan")}, ValueError, "finite"),
        ({"scale": 1e300}, ValueError, "finite"),
        ({"scale": torch.ones((), requires_grad=True)}, TypeError, "no gradient"),
    ],
)
def test_attention_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        hr.jagged_attention(**{"q": HEADS, "k": HEADS, "v": HEADS, "offsets": OFFSETS} | changes)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (hr.jagged_dense_bmm, (ROWS, OFFSETS, DENSE[:1]), ValueError, "must have 2 entries, not 3"),
        (hr.jagged_dense_bmm, (ROWS, OFFSETS, DENSE[:, :3]), ValueError, "cannot multiply"),
        (hr.jagged_dense_bmm, (ROWS, OFFSETS, DENSE[0]), ValueError, r"\[B, K, N\]"),
        (hr.jagged_dense_bmm, (ROWS, OFFSETS, DENSE.half()), TypeError, "dense is float16"),
        (hr.jagged_jagged_bmm, (ROWS, ROWS[:4], OFFSETS), ValueError, "same number of rows"),
        (hr.jagged_jagged_bmm, (ROWS, HEADS, OFFSETS), ValueError, r"\[total, N\]"),
        (hr.jagged_jagged_bmm, (ROWS, ROWS, torch.tensor([0.0, 5.0])), TypeError, "int32 or int64"),
    ],
)
def test_products_refuse(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


TIMES = {"time_bias": torch.ones(3), "query_times": [0] * 5, "key_times": [0] * 5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout": 1.5}, "dropout must be from 0 to 1"),
        ({"window": -1}, "window must be from 0"),
        ({"kv_offsets": [0, 5]}, "kv_offsets must have 3 entries"),
        ({"kv_offsets": [0, 2, 6]}, "kv_offsets must end at 5"),
        ({"num_targets": [3, 0]}, r"num_targets\[0\] is 3, but must be from 0 to 2"),
        ({"num_targets": [1]}, r"num_targets must have the shape \[2\]"),
        ({"position_bias": torch.ones(4)}, "odd number"),
        ({"position_bias": torch.ones(3, 5)}, r"\[entries\] or \[2, entries\]"),
        (TIMES | {"time_bias": torch.ones(0)}, r"\[entries\]"),
        (TIMES | {"key_times": [0] * 4}, r"key_times must have the shape \[5\]"),
        (TIMES | {"time_bias": None}, "go together"),
        (TIMES | {"query_times": None}, "go together"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hr.jagged_attention(HEADS, HEADS, HEADS, OFFSETS, **options)


def test_autocast_chooses_the_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        assert hr.jagged_attention(HEADS, HEADS.bfloat16(), HEADS, OFFSETS).dtype == torch.bfloat16
        assert hr.jagged_dense_bmm(ROWS, OFFSETS, DENSE).dtype == torch.bfloat16
        assert hr.jagged_jagged_bmm(ROWS, ROWS.half(), OFFSETS).dtype == torch.bfloat16


def test_second_derivatives_of_attention_are_refused():
    q = HEADS.clone().requires_grad_()
    (slope,) = torch.autograd.grad(hr.jagged_attention(q, q, q, OFFSETS).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives"):
        slope.sum().backward()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("jagged_attention", (HEADS, HEADS, HEADS, BOUNDS, False, "softmax", 1.0)),
        ("jagged_attention_backward", (*[HEADS] * 5, torch.ones(2, 2, 5), BOUNDS, False, "softmax", 1.0)),
        ("jagged_dense_bmm", (ROWS, BOUNDS, DENSE)),
        ("jagged_jagged_bmm", (ROWS, ROWS, BOUNDS)),
    ],
)
@pytest.mark.parametrize("spoil", [lambda x: x[:-1], lambda x: x[0], torch.Tensor.half, torch.Tensor.double])
def test_operators_check_what_a_traced_graph_passes_them(name, arguments, spoil):
    """Such a graph calls `torch.ops.hotrow` without the facade, on inputs that may differ from the traced ones."""
    call = getattr(torch.ops.hotrow, name)
    call(*arguments)
    for index, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            with pytest.raises((TypeError, ValueError)):
                call(*arguments[:index], spoil(argument), *arguments[index + 1 :])


def test_offsets_replaced_before_the_backward_pass_are_refused():
    offsets = BOUNDS.clone()
    out = hr.jagged_dense_bmm(ROWS.clone().requires_grad_(), offsets, DENSE)
    offsets.data = torch.arange(6)  # which autograd does not notice
    with pytest.raises(ValueError, match="one matrix for each sequence"):
        out.sum().backward()


@pytest.mark.parametrize("rows", [2**50, 2**64 // 56, 2**60])
def test_more_rows_than_memory_can_hold_are_refused(rows):
    q = torch.ones(1, 1, 1).expand(rows, 1, 1)
    with pytest.raises(MemoryError, match=r"cannot allocate [^-]"):
        hr.jagged_attention(q, q, q, [0, rows])
