import math
import sys

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.retrieval import reference
from tests.retrieval.reference import draw
from tests.support import FLOAT_DTYPES, WITHOUT_QUARANTINE, assert_near, assert_same_bits, run_python, to_numpy

pytestmark = pytest.mark.kernels

# Rows, items and dim. The last two are cut into slices, in the forward and in the backward pass.
SHAPES = [
    (1, 1, 1),
    (5, 3, 0),
    (7, 2, 3),
    (64, 96, 16),
    (65, 97, 17),
    (130, 301, 50),
    (9, 70, 259),
    (20, 6200, 9),
    (6200, 20, 9),
]


def check(x, weight, targets, bias=None, **options):
    leaves = [each.requires_grad_() for each in (x, weight, bias) if each is not None]
    wide = [each.detach().double().requires_grad_() for each in leaves]
    loss = hr.linear_cross_entropy(x, weight, targets, bias=bias, **options)
    expected = reference.cross_entropy(*wide[:2], targets.long(), *wide[2:], **options)
    scale = options.get("scale", 1.0)
    logits = (scale * wide[0] @ wide[1].T + sum(wide[2:])).detach().requires_grad_()
    assert loss.dtype is torch.float32
    assert_near(loss, expected, magnitude=expected.abs().max() + logits.nan_to_num(0, 0, 0).abs().max())

    grad = torch.linspace(-1, 2, loss.numel()).view(loss.shape)
    rest = {name: value for name, value in options.items() if name != "scale"}
    (of_logits,) = torch.autograd.grad(
        torch.nn.functional.cross_entropy(logits, targets.long(), **rest), logits, grad.double()
    )
    terms = of_logits.abs()
    magnitudes = abs(scale) * terms @ wide[1].abs(), abs(scale) * terms.T @ wide[0].abs(), terms.sum(0)
    found, wanted = torch.autograd.grad(loss, leaves, grad), torch.autograd.grad(expected, wide, grad.double())
    for leaf, ours, theirs, magnitude in zip(leaves, found, wanted, magnitudes, strict=False):
        assert ours.dtype is leaf.dtype
        # A logit's rounding error is a probability's relative one. 16-bit products round the probabilities too.
        assert_near(ours, theirs, magnitude=magnitude, roundings=2, float32_error=1e-5)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_seeded_options_match_float64(shape, dtype):
    rows, items, dim = shape
    random = np.random.default_rng([*shape, FLOAT_DTYPES.index(dtype)])
    for reduction in "mean", "sum", "none":
        targets = torch.from_numpy(random.integers(items, size=rows, dtype=random.choice(["int32", "int64"])))
        ignore_index = int(random.choice([-100, -1, items]))
        targets[1:][random.random(rows - 1) < random.choice([0, 0.3])] = ignore_index
        bias = draw(random, items, dtype=FLOAT_DTYPES[random.integers(3)]) if random.integers(2) else None
        x, weight = draw(random, rows, dim, dtype=dtype), draw(random, items, dim, dtype=dtype) / max(dim, 1) ** 0.5
        scale = float(random.choice([1, 0.3, -1.5]))
        check(x, weight, targets, bias, scale=scale, ignore_index=ignore_index, reduction=reduction)


@pytest.mark.parametrize(
    ("rows", "items", "dim", "dtype"),
    [(1, 2048, 1, torch.float32), *((131, 2101, 21, dtype) for dtype in FLOAT_DTYPES), (75, 33_000, 2, torch.bfloat16)],
    ids=str,
)
def test_the_gradient_that_the_forward_pass_finds(rows, items, dim, dtype):
    """The last shape takes its rows in two rounds."""
    random = np.random.default_rng(rows)
    x, weight = draw(random, rows, dim, dtype=dtype), draw(random, items, dim, dtype=dtype) / dim**0.5
    targets = torch.from_numpy(random.integers(items, size=rows))
    targets[3::20] = -100
    check(x, weight, targets, scale=0.7, reduction="sum" if rows == 131 else "mean")


def small(rows=9, items=200):
    random = np.random.default_rng(0)
    return draw(random, rows, 8), draw(random, items, 8) / 3, torch.arange(rows) * 7 % max(items, 1)


def test_an_item_may_be_the_ignored_one():
    check(*small(), ignore_index=0)


def test_a_bias_of_minus_infinity_removes_items():
    x, weight, targets = small(items=4500)
    bias = torch.zeros(4500).index_fill_(0, torch.arange(2400), -math.inf)
    check(x, weight, targets + 3000, bias)
    assert hr.linear_cross_entropy(x, weight, targets, bias=bias) == math.inf
    late = torch.autograd.grad(hr.linear_cross_entropy(x, weight, targets + 3000, bias=bias), weight)
    early = torch.autograd.grad(hr.linear_cross_entropy(x, weight, targets + 3000, bias=bias.detach()), weight)
    assert_near(*early, *late)


@pytest.mark.parametrize("direction", [1, -1])
def test_logits_far_beyond_the_range_of_exp(direction):
    weight = direction * torch.arange(5000.0)[:, None]
    losses = hr.linear_cross_entropy(torch.ones(2, 1), weight, [0, 4999], reduction="none")
    assert_near(
        losses,
        reference.cross_entropy(torch.ones(2, 1).double(), weight.double(), torch.tensor([0, 4999]), reduction="none"),
    )


def test_a_confident_row_keeps_its_small_gradient():
    x, weight = torch.tensor([[20.0]], requires_grad=True), torch.tensor([[1.0], [0.0]], requires_grad=True)
    hr.linear_cross_entropy(x, weight, [0]).backward()
    assert_near(x.grad, torch.tensor([[-math.exp(-20)]]))
    assert_near(weight.grad, 20 * math.exp(-20) * torch.tensor([[-1.0], [1.0]]))


def test_a_long_tail_of_small_probabilities_is_not_lost():
    bias = torch.full((300_000,), -22.0).index_fill_(0, torch.tensor([0, 1]), 0)
    loss = hr.linear_cross_entropy(torch.zeros(1, 1), torch.zeros(300_000, 1), [0], bias=bias)
    assert_near(loss, bias.double().logsumexp(0))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_spoils_its_own_row_unless_that_is_ignored(value):
    x, weight, targets = small()
    clean = hr.linear_cross_entropy(x, weight, targets, reduction="none")
    x[3, 0] = value
    losses = hr.linear_cross_entropy(x, weight, targets, reduction="none")
    assert losses[3].isnan()
    assert_same_bits(losses[4:], clean[4:])
    targets[3] = -100
    hr.linear_cross_entropy(x.requires_grad_(), weight.requires_grad_(), targets).backward()
    assert x.grad.isfinite().all() and weight.grad.isfinite().all() and not x.grad[3].any()


@pytest.mark.parametrize(("rows", "items"), [(0, 5), (0, 0), (4, 5), (4, 0), (4, 3000)])
def test_with_no_row_that_counts_the_mean_is_nan_and_the_gradients_are_zero(rows, items):
    x, weight, bias = (torch.ones(shape, requires_grad=True) for shape in [(rows, 3), (items, 3), (items,)])
    for reduction, expected in ("mean", math.nan), ("sum", 0.0), ("none", [0.0] * rows):
        loss = hr.linear_cross_entropy(x, weight, [-100] * rows, bias=bias if items < 9 else None, reduction=reduction)
        torch.testing.assert_close(loss, torch.tensor(expected), equal_nan=True)
        assert not any(
            grad.any() for grad in torch.autograd.grad(loss.sum(), [x, weight, bias], materialize_grads=True)
        )


@pytest.mark.parametrize("wanted", range(3))
def test_each_gradient_alone_is_the_same(wanted):
    x, weight, targets = small()

    def gradient(tracked):
        given = [each.clone().requires_grad_(n in tracked) for n, each in enumerate([x, weight, weight[:, 0]])]
        return torch.autograd.grad(hr.linear_cross_entropy(*given[:2], targets, bias=given[2]), given[wanted])

    assert_same_bits(gradient([wanted]), gradient(range(3)))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_numpy_gives_the_same(dtype):
    x, weight, targets = small()
    given = x.to(dtype), weight.to(dtype), targets
    assert_same_bits(hr.linear_cross_entropy(*map(to_numpy, given)), hr.linear_cross_entropy(*given))


def test_a_target_that_is_no_item_is_refused():
    x, weight, _ = small(rows=2)
    for target in -1, 200:
        with pytest.raises(IndexError, match=f"targets holds {target}, but there are 200 items"):
            hr.linear_cross_entropy(x, weight, [0, target])


def test_a_learned_scale_is_refused():
    with pytest.raises(TypeError, match="would get no gradient"):
        hr.linear_cross_entropy(*small(), scale=torch.ones((), requires_grad=True))


def test_second_derivatives_are_refused():
    x, weight, targets = small()
    (slope,) = torch.autograd.grad(hr.linear_cross_entropy(x.requires_grad_(), weight, targets), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives"):
        slope.square().sum().backward()


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_beyond_the_gradients_is_small_at_a_million_items():
    code = """
        import re
        from pathlib import Path

        import numpy as np
        import hotrow as hr
        from hotrow import cpu

        def status(name):
            return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

        hr.set_num_threads(2)
        x, weight, targets = np.ones((64, 4), np.float32), np.ones((1_000_000, 4), np.float32), np.arange(64)
        before = status("VmRSS")
        statistics = cpu.linear_cross_entropy(x, weight, None, targets, 1.0, -100, "mean", True, False)[3]
        cpu.linear_cross_entropy_backward(statistics[3], x, weight, None, targets, statistics, 1.0, -100, True, False)
        print(status("VmHWM") - before - weight.nbytes)
    """
    assert int(run_python(code=code, **WITHOUT_QUARANTINE)) < 32e6  # the logits would take 256 MB
