import pytest
import torch

import hotrow as hr

HEADS, ROWS, DENSE, OFFSETS = torch.ones(5, 2, 4), torch.ones(5, 4), torch.ones(2, 4, 3), [0, 2, 5]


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
