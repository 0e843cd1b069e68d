import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import hotrow as hr
from tests.dense.operands import depths, layouts, leaves, operand, sizes
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, assert_same_bits_on_any_thread_count, to_numpy

ACTIVATIONS = {None: lambda x: x, "relu": F.relu, "gelu": F.gelu, "silu": F.silu, "sigmoid": torch.sigmoid}
activations = st.sampled_from(list(ACTIVATIONS))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@given(
    m=sizes, n=sizes, k=depths, x_layout=layouts, weight_layout=layouts, activation=activations, biased=st.booleans()
)
def test_values_match_float64(dtype, m, n, k, x_layout, weight_layout, activation, biased):
    x, weight = operand((m, k), x_layout, dtype, 1), operand((n, k), weight_layout, dtype, 2)
    bias = operand((n,), weight_layout, dtype, 3) if biased else None
    expected = ACTIVATIONS[activation](x.double() @ weight.double().T + (bias.double() if biased else 0))
    magnitude = x.double().abs() @ weight.double().abs().T + 4
    result = hr.linear(x, weight, bias, activation)
    assert result.dtype == dtype
    # Equal terms round the same way at every step of the sum.
    equal_terms = x_layout == weight_layout == "broadcast"
    assert_near(result, expected, magnitude=magnitude * (16 if equal_terms else 1))
    from_numpy = hr.linear(to_numpy(x), to_numpy(weight), to_numpy(bias) if biased else None, activation)
    assert isinstance(from_numpy, np.ndarray)
    assert_same_bits(from_numpy, result)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@given(
    batch=st.lists(sizes, max_size=2).filter(lambda b: np.prod(b) < 3000),
    n=sizes,
    k=sizes,
    activation=activations,
    grad_layout=layouts,
)
def test_gradients_match_float64(dtype, batch, n, k, activation, grad_layout):
    ours, exact = leaves(
        operand((*batch, k), dtype=dtype, seed=1),
        operand((n, k), dtype=dtype, seed=2) / max(k, 1) ** 0.5,
        operand((n,), dtype=dtype, seed=3),
    )
    grad = operand((*batch, n), grad_layout, dtype, 4)
    hr.linear(*ours, activation).backward(grad)
    ACTIVATIONS[activation](F.linear(*exact)).backward(grad.double())
    _, positive = leaves(*(tensor.abs() for tensor in ours))
    F.linear(*positive).backward(grad.double().abs())
    for mine, reference, bound in zip(ours, exact, positive, strict=True):
        assert mine.grad.dtype == dtype
        assert_near(mine.grad, reference.grad, magnitude=bound.grad, roundings=4)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["relu", "gelu", "silu", "sigmoid"])
def test_activations_over_their_whole_range(name):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-3e38, -1e30, -200, -88.5, 88.5, 200, 1e30])])[:, None]
    (ours,), (exact,) = leaves(x)
    result, expected = hr.linear(ours, torch.ones(1, 1), None, name), ACTIVATIONS[name](exact)
    result.sum().backward()
    expected.sum().backward()
    assert_near(result, expected, magnitude=expected.abs().clamp(min=1), float32_error=5e-7)
    assert_near(ours.grad, exact.grad, magnitude=1.0, float32_error=1.5e-6)
    assert hr.linear(torch.full((1, 1), torch.nan), torch.ones(1, 1), None, name).isnan().all()


@pytest.mark.kernels
def test_relu_does_not_hide_a_nan_from_the_gradients():
    weight = torch.full((1, 1), torch.nan, requires_grad=True)
    hr.linear(torch.ones(1, 1), weight, None, "relu").square().backward()
    assert weight.grad.isnan().all()


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 700, 300), (2500, 70, 33), (40, 3, 5000), (5, 1100, 1100), (130, 330, 1300)])
def test_the_bits_do_not_depend_on_the_threads(shape, dtype):
    m, n, k = shape

    def layer():
        inputs, _ = leaves(operand((m, k), dtype=dtype), operand((n, k), dtype=dtype) / 30, operand((n,), dtype=dtype))
        result = hr.linear(*inputs, "gelu")
        result.backward(operand((m, n), dtype=dtype, seed=1))
        return [result, *(tensor.grad for tensor in inputs)]

    assert_same_bits_on_any_thread_count(layer)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_product_of_several_cache_blocks_on_every_axis(dtype):
    hr.set_num_threads(1)
    x, weight = operand((1200, 1100), dtype=dtype), operand((300, 1100), dtype=dtype, seed=1)
    assert_near(hr.linear(x, weight, None, "relu"), F.relu(x.double() @ weight.double().T))


@pytest.mark.kernels
def test_a_long_sum_does_not_drift():
    x = np.full((1, 4_000_000), 0.1, np.float32)
    assert_near(hr.linear(x, np.ones_like(x)), np.array([[4e6 * float(x[0, 0])]]), float32_error=2e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(("m", "n"), [(1, 1), (3, 70), (70, 3), (1, 3)])
@pytest.mark.parametrize("k", [8193, 70_001])
def test_thin_products_with_long_sums(dtype, m, n, k):
    x, weight = operand((m, k), dtype=dtype), operand((n, k), dtype=dtype, seed=1)
    expected, magnitude = x.double() @ weight.double().T, x.double().abs() @ weight.double().abs().T
    assert_near(hr.linear(x, weight), expected, magnitude=magnitude)
    assert_near(hr.matmul(x, weight.T.contiguous()), expected, magnitude=magnitude)
    assert_near(hr.linear(x, hr.pack_weight(weight.float())), expected, magnitude=magnitude)


def test_reversed_unaligned_swapped_and_read_only_arrays():
    x, weight = operand((9, 70)).numpy(), operand((40, 70), seed=1).numpy()
    expected = x.astype(np.float64) @ weight.T
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    assert_near(hr.linear(unaligned, weight.astype(">f4")), expected)
    assert_near(hr.linear(x[::-1, ::-1], weight[::-1, ::-1]), expected[::-1, ::-1])


def test_a_lazily_negated_tensor():
    x = torch.complex(operand((3, 4)), operand((3, 4), seed=1)).conj().imag
    assert x.is_neg()
    assert_near(hr.linear(x, torch.eye(4)), x.resolve_neg())


@pytest.mark.parametrize("name", [None, "relu", "gelu", "silu", "sigmoid"])
@pytest.mark.parametrize("power", [1, 2])  # with 1, the result itself gets no gradient in the second pass
def test_second_derivatives(name, power):
    ours, exact = leaves(operand((2, 5, 7)), operand((3, 7), seed=1), operand((3,), seed=2))
    activate = getattr(F, name) if name else torch.clone
    for result, inputs in (hr.linear(*ours, name), ours), (activate(F.linear(*exact)), exact):
        slopes = torch.autograd.grad(result.pow(power).sum(), inputs, create_graph=True)
        sum(each.square().sum() for each in (*slopes, inputs[2])).backward()
    for mine, reference in zip(ours, exact, strict=True):
        assert_near(mine.grad, reference.grad)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones((2, 3)), np.ones((4, 3))), TypeError, r"x is float64.*astype\(np.float32\)"),
        ((torch.ones(2, 3), torch.ones(4, 3).half()), TypeError, "x is float32 and weight is float16"),
        (([1.0], torch.ones(4, 1)), TypeError, "x must be a NumPy array or a torch tensor, not list"),
        ((torch.ones(2, 3), np.ones((4, 3), "f")), TypeError, "mix NumPy arrays and torch tensors"),
        ((np.ones((2, 3), "f"), torch.ones(4, 3, requires_grad=True)), TypeError, "mix NumPy arrays and torch tensors"),
        ((torch.ones(2, 3), torch.ones(4, 3, device="meta")), ValueError, "different devices: cpu and meta"),
        ((torch.ones(2, 3), torch.ones(4, 5)), ValueError, r"x must have the shape \[\.\.\., 5\]"),
        ((torch.ones(()), torch.ones(4, 1)), ValueError, "x must have the shape"),
        ((torch.ones(2, 3), torch.ones(3)), ValueError, r"weight must have the shape \[N, K\]"),
        ((torch.ones(2, 3), torch.ones(4, 3), torch.ones(3)), ValueError, r"bias must have the shape \[4\]"),
        ((torch.ones(2, 3), torch.ones(4, 3), None, "tanh"), ValueError, "activation must be one of"),
        ((torch.ones(2**40, 0), torch.ones(2**20, 0)), MemoryError, "cannot allocate"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        hr.linear(*arguments)


def test_the_module_stands_in_for_torchs():
    torch.manual_seed(0)
    ours = hr.nn.Linear(13, 5, activation="relu")
    torch.manual_seed(0)
    theirs = torch.nn.Linear(13, 5)
    assert_same_bits(list(ours.state_dict().values()), list(theirs.state_dict().values()))
    x = operand((4, 6, 13))
    ours(x).square().sum().backward()
    theirs(x).relu().square().sum().backward()
    assert_near(ours.weight.grad, theirs.weight.grad)
    assert_near(ours.bias.grad, theirs.bias.grad)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("n", [1, 2, 3, 8])
def test_narrow_results_whose_rows_share_vectors(dtype, n):
    for m, k in (16, 1), (37, 3), (4099, 19):
        ours, exact = leaves(
            *(operand(shape, dtype=dtype, seed=len(shape) + shape[0]) for shape in [(m, k), (n, k), (n,)])
        )
        result, expected = hr.linear(*ours, "silu"), torch.nn.functional.silu(torch.nn.functional.linear(*exact))
        assert_near(result, expected)
        grad = operand((m, n), dtype=dtype, seed=3).abs()
        result.backward(grad)
        expected.backward(grad.double())
        for mine, reference in zip(ours, exact, strict=True):
            assert_near(mine.grad, reference.grad, roundings=3)
