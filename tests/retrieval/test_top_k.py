import itertools
import math

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.cpu.retrieval.top_k import BestItems
from tests.retrieval.reference import best_of, draw, gather_dot
from tests.support import FLOAT_DTYPES, assert_near, assert_same_bits, to_numpy

pytestmark = pytest.mark.kernels

# Queries, items, dim and k.
SHAPES = [(0, 5, 3, 2), (3, 0, 3, 2), (3, 5, 0, 2), (3, 5, 4, 0), (7, 5, 0, 9), (1, 1, 1, 1), (2, 3, 70, 9)]
SHAPES += [(9, 65, 7, 70), (1, 9001, 33, 10), (3, 4500, 64, 100), (8, 2100, 130, 1), (20, 90, 1500, 4)]
SHAPES += [(400, 700, 9, 5), (37, 2500, 50, 17)]


def whole_numbers(random, *shape):
    """Every dtype holds them and their products exactly, and many scores tie."""
    return torch.from_numpy(random.integers(-2, 3, shape)).float()


def exclusions(random, scores):
    """Some of each query's best, and others, with repeats and -1."""
    bags = [
        np.concatenate([row.argsort()[-40:][random.random(min(len(row), 40)) < 0.3], random.integers(-1, len(row), 5)])[
            : random.choice([0, 99, 99])
        ]
        for row in scores.numpy()
    ]
    return np.concatenate([np.empty(0, int), *bags]), np.cumsum([0, *map(len, bags)])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_result_is_exact_in_every_dtype(shape):
    count, size, dim, k = shape
    random = np.random.default_rng(shape)
    queries, items = whole_numbers(random, count, dim), whole_numbers(random, size, dim)
    scores = queries.double() @ items.double().T
    pairs = [(queries.to(dtype), items.to(dtype)) for dtype in FLOAT_DTYPES]
    pairs += [(queries, items.half()), (queries.bfloat16(), items), (queries, items.T.contiguous().T)]
    pairs += [(to_numpy(queries), to_numpy(items.bfloat16()))]
    pairs += [(queries, hr.pack_weight(items, dtype)) for dtype in ("float32", "bfloat16")]
    hr.set_num_threads(3)
    for exclude in None, exclusions(random, scores):
        best, ids = best_of(scores, k, exclude)
        for pair in pairs:
            assert_same_bits(hr.top_k(*pair, k, exclude=exclude), (best.float(), ids))


@pytest.mark.parametrize("shape", SHAPES[::2], ids=str)
def test_int8_items_are_ranked_by_the_scores_that_linear_gives(shape):
    count, size, dim, k = shape
    random = np.random.default_rng(shape)
    queries, packed = draw(random, count, dim), hr.pack_weight(draw(random, size, dim), "int8")
    exclude = exclusions(random, scores := hr.linear(queries, packed))
    found, expected = hr.top_k(queries, packed, k, exclude=exclude), best_of(scores, k, exclude)
    assert all(map(torch.equal, found, expected))


@pytest.mark.cpu_only
@pytest.mark.parametrize("count", [1, 3, 20])
def test_items_that_do_not_fit_in_the_caches(count):
    random = np.random.default_rng(count)
    queries, items = draw(random, count, 70), draw(random, 1009, 70).repeat(61, 1)
    items[-1] = 9 * queries[0]
    scores, ids = hr.top_k(queries, items, 3)
    assert torch.equal(ids[:, :1], (queries.double() @ items.double().T).argmax(1, keepdim=True))
    assert_near(scores, gather_dot(queries.double(), items.double(), ids))
    assert torch.equal(ids[1:, 2] - ids[1:, 1], torch.full((count - 1,), 1009))  # equal items tie, wherever they lie


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("order", ["rising", "falling", "equal"])
def test_items_in_an_unlucky_order(order, count):
    items = torch.arange(5000.0)[:, None] * {"rising": 1, "falling": -1, "equal": 0}[order] + 1
    assert_same_bits(hr.top_k(torch.ones(count, 1), items, 300), best_of(items.T.expand(count, -1), 300))


@pytest.mark.parametrize("count", [1, 20, 130])
@pytest.mark.parametrize("spread", ["normal", "heavy tails", "subnormal", "half equal", "infinite"])
def test_scores_of_any_spread(spread, count):
    """With one feature and queries of 1 and -1, the scores are exact."""
    random = np.random.default_rng(count)
    items = draw(random, 3001, 1)
    items = {
        "normal": items,
        "heavy tails": (items * 25).clamp(max=88.5).exp() * draw(random, 3001, 1).sign(),
        "subnormal": items * 1e-43,
        "half equal": items.clamp(max=0),
        "infinite": items.where(items.abs() < 2.5, items * math.inf),
    }[spread]
    queries = draw(random, count, 1).sign()
    exclude = exclusions(random, scores := queries * items.T)
    for k in 1, 17, 100, 700:
        assert all(map(torch.equal, hr.top_k(queries, items, k, exclude=exclude), best_of(scores, k, exclude)))


@pytest.mark.parametrize("count", [1, 20])
def test_nan_is_never_chosen_but_infinities_are(count):
    items = torch.tensor([[math.nan], [-math.inf], [1], [math.inf], [math.nan], [-math.inf]])
    scores, ids = hr.top_k(torch.ones(count, 1), items, 5)
    assert ids.tolist() == [[3, 2, 1, 5, -1]] * count
    assert scores.tolist() == [[math.inf, 1, -math.inf, -math.inf, -math.inf]] * count
    assert (hr.top_k(torch.full((count, 1), math.nan), items, 2)[1] == -1).all()


def test_scores_and_their_gradients_match_float64():
    random = np.random.default_rng(0)
    leaves = draw(random, 30, 20).requires_grad_(), draw(random, 40, 20, dtype=torch.float16).requires_grad_()
    wide, grad = [leaf.detach().double().requires_grad_() for leaf in leaves], draw(random, 30, 45)
    scores, ids = hr.top_k(*leaves, 45)
    assert torch.equal(ids, best_of(wide[0] @ wide[1].T, 45)[1])
    expected = gather_dot(*wide, ids)
    assert_near(scores[:, :40], expected[:, :40])
    for pair in zip(
        torch.autograd.grad(scores, leaves, grad), torch.autograd.grad(expected, wide, grad.double()), strict=True
    ):
        assert_near(*pair)


@pytest.mark.cpu_only
@pytest.mark.parametrize("count", [1, 4, 20, 150])
def test_chunks_with_ids_of_their_own_give_the_bits_of_the_whole(count):
    random = np.random.default_rng(count)
    queries, items = draw(random, count, 70), draw(random, 60, 70).repeat(100, 1)
    ids, order = torch.arange(6000) * 2**40 + 5, torch.from_numpy(random.permutation(6000))
    positions, offsets = exclusions(random, queries @ items.T)
    scores, places = hr.top_k(queries, items, 150, exclude=(positions, offsets))
    best = BestItems(queries, 150, torch.where(torch.tensor(positions) < 0, 7, ids[positions]), offsets)
    best.add(items[:9] * 100, np.full(9, -1))
    for start, stop in itertools.pairwise([0, 1, 1, 4, 90, 5000, 6000]):
        best.add(items[order[start:stop]], ids[order[start:stop]])
        found = best.results()
    assert_same_bits(found, (scores, ids[places]))


@pytest.mark.parametrize(
    ("exclude", "error"),
    [
        (([5], [0, 1, 1]), IndexError),
        (([-2], [0, 1, 1]), IndexError),
        (([1], [0, 1]), ValueError),
        (([1], [0, 2, 1]), ValueError),
        (([1], [0, 1, 2]), ValueError),
        (([1.5], [0, 1, 1]), TypeError),
        (torch.ones(2, 3, dtype=torch.int64), TypeError),
    ],
)
def test_bad_exclusions_are_refused(exclude, error):
    with pytest.raises(error):
        hr.top_k(torch.ones(2, 3), torch.ones(5, 3), 2, exclude=exclude)
