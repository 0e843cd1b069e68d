"""An update whose gradient, or its square, is not finite for some row raises and changes nothing."""

from functools import partial

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.tables.gradient import Gradient
from hotrow.tables.storage.local import Access
from tests.cache.support import bags, singles
from tests.embeddings.reference import OPTIMIZERS, random_features
from tests.support import FLOAT_DTYPES, assert_same_bits

pytestmark = pytest.mark.kernels

RULES = pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__)


def contents(emb):
    records = [emb._storage.reader()(number, np.arange(table.rows)) for number, table in enumerate(emb.tables)]
    return [*records, emb._storage.steps.copy()]


def one_table(dim=1, pooling="sum"):
    return hr.Embeddings([hr.Table("w", 4, dim, pooling, init_range=0)], hr.SGD(1))


def floats(*rows):
    return np.array(rows, np.float32)


def assert_refused(emb, batch, grad, scale=1.0, table="w"):
    before, query = contents(emb), emb._resolver.query(batch)
    with pytest.raises(FloatingPointError, match=f"table '{table}' is"):
        emb._storage.backend.check_gradient(query, grad, scale)
    with pytest.raises(FloatingPointError, match=f"table '{table}' is"):
        emb._storage.update(Gradient(query, grad, scale))
    assert_same_bits(contents(emb), before)


def stepped(emb, batch, grad, scale=1.0):
    """The first table's rows afterwards."""
    before, query = contents(emb), emb._resolver.query(batch)
    emb._storage.backend.check_gradient(query, grad, scale)
    assert_same_bits(contents(emb), before)
    emb._storage.update(Gradient(query, grad, scale))
    return emb.read_rows(0, range(4))


@RULES
@pytest.mark.parametrize("options", [{}, {"cache_bytes": 300}], ids=["arrays", "cache"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e20])
def test_one_bad_value_changes_nothing_in_any_table(optimizer, options, value):
    tables = [hr.Table("a", 9, 3), hr.Table("w", 9, 21, dtype="bfloat16")]
    emb, twin = (hr.Embeddings(tables, optimizer, **options) for _ in range(2))
    batch, grad = hr.Batch.from_dict({"a": [1, 2, 3], "w": [4, 5, 4]}), np.ones((3, 24), np.float32)
    bad = grad.copy()
    bad[2, 23] = value
    emb.update(batch, grad)
    assert_refused(emb, batch, bad)
    emb.update(batch, grad)
    for _ in range(2):
        twin.update(batch, grad)
    assert_same_bits(contents(emb), contents(twin))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("joined", [True, False])
@pytest.mark.parametrize("pooling", ["sum", "mean", None])
def test_a_nan_is_found_wherever_it_lies(dtype, joined, pooling):
    emb = hr.Embeddings([hr.Table(name, 50, 147, pooling) for name in "vw"], hr.SGD(1))
    batch = hr.Batch.from_dict({name: np.arange(600) % 50 for name in "vw"})
    for table, row, column in (0, 0, 0), (0, 299, 127), (0, 599, 128), (1, 0, 17), (1, 300, 143), (1, 599, 146):
        parts = [torch.ones(600, 150, dtype=dtype)[:, :147] for _ in range(2)]
        parts[table][row, column] = np.nan
        assert_refused(emb, batch, torch.cat(parts, 1 if pooling else 0) if joined else parts, table="vw"[table])


def test_a_refused_update_leaves_nothing_to_store():
    emb = hr.Embeddings([hr.Table("w", 99, 1)], hr.SGD(1), cache_bytes=200)
    with pytest.raises(FloatingPointError):
        emb.update(singles(range(99)), np.full((99, 1), np.nan, np.float32))
    emb._storage.flush()
    assert (emb.stats().rows_stored, emb.stats().locked_lines) == (0, 0)


def test_the_first_of_several_tables_is_named():
    emb = hr.Embeddings([hr.Table(name, 4, 1) for name in "abc"], hr.SGD(1))
    with pytest.raises(FloatingPointError, match=r"table 'b' \(and of 1 more\)"):
        emb.update(hr.Batch.from_dict({name: [0] for name in "abc"}), floats([1, np.nan, np.inf]))


@pytest.mark.parametrize(("weight", "value"), [(np.nan, 1), (np.inf, 0), (0, np.inf), (1e20, 1), (1e10, 1e10)])
def test_per_sample_weights_count(weight, value):
    assert_refused(one_table(), hr.Batch([0, 1], [0, 1, 2], floats(1, weight)), floats([1], [value]))


def test_a_weight_may_bring_a_gradient_down():
    batch = hr.Batch([0, 1], [0, 1, 2], floats(2.0**-100, 2.0**101))
    assert stepped(one_table(), batch, floats([2.0**100], [2.0**-100]))[:2].tolist() == [[-1], [-2]]


@pytest.mark.parametrize(("scale", "value"), [(1e20, 1), (-1e20, 1), (np.nan, 1), (np.inf, 0), (1e39, 0), (0, np.inf)])
def test_the_scale_counts(scale, value):
    assert_refused(one_table(), singles([0]), floats([value]), scale)


@pytest.mark.parametrize(("scale", "expected"), [(2.0**-126, -2), (0, 0)])
def test_a_huge_gradient_that_is_scaled_down_passes(scale, expected):
    assert stepped(one_table(), singles([0]), floats([2.0**127]), scale)[0] == expected


@pytest.mark.parametrize("count", [2, 128, 8192])
def test_entries_that_overflow_only_in_one_row(count):
    grad = np.full((count, 1), 2.0**64 / count, np.float32)
    assert_refused(one_table(), singles([0] * count), grad)
    assert stepped(one_table(), singles([0, 1] * (count // 2)), grad)[:2].tolist() == [[-(2.0**63)]] * 2


def test_a_sum_that_overflows_before_it_is_scaled():
    assert_refused(one_table(), singles([0, 0]), floats([2.0**127], [2.0**127]), 2.0**-126)


def test_entries_that_cancel_pass():
    assert stepped(one_table(), singles([0, 0, 1]), floats([1e30], [-1e30], [1]))[:2].tolist() == [[0], [-1]]


def test_a_mean_is_judged_after_its_division():
    assert_refused(one_table(), bags([0, 1]), floats([2.0**64]))
    assert stepped(one_table(pooling="mean"), bags([0, 1]), floats([2.0**64]))[0] == -(2.0**63)


def test_squares_that_overflow_only_in_their_sum():
    grad = np.full((1, 256), 2.0**60, np.float32)
    assert_refused(one_table(256), singles([0]), grad)
    assert (stepped(one_table(255), singles([0]), grad[:, :255])[0] == -(2.0**60)).all()


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_a_nan_that_reaches_no_row_is_harmless(pooling):
    tables = [hr.Table("w", 4, 1, pooling, init_range=0), hr.Table("frozen", 4, 1, init_range=0, trainable=False)]
    emb = hr.Embeddings(tables, hr.SGD(1))
    batch = hr.Batch([-1, 2, -1, 0, 1, 2], [0, 0, 1, 3, 4, 5, 6], floats(np.nan, 1, np.nan, np.nan, 1, 1))
    grad = floats([np.nan, np.nan], [np.nan, np.nan], [3, np.nan])
    assert stepped(emb, batch, grad).tolist() == [[0], [0], [-3], [0]]
    assert not emb.read_rows("frozen", range(4)).any()


@RULES
def test_the_check_by_row_changes_no_bits(optimizer):
    tables, rng = [hr.Table("w", 3, 19)], np.random.default_rng(0)
    ids, offsets, weights = random_features(rng, tables, 4000, weighted=True)["w"]
    grad, results = rng.normal(size=(4000, 19)).astype(np.float32), []
    for unused in 0, np.nan:
        grad[np.diff(offsets) == 0] = unused
        emb = hr.Embeddings(tables, optimizer)
        emb.update(hr.Batch(ids, offsets, weights), grad)
        results.append(contents(emb))
    assert_same_bits(*results)


def test_a_checked_gradient_is_not_checked_again():
    emb = one_table()
    query, storage = emb._resolver.query(singles([0])), emb._storage
    update = partial(
        storage.backend.update_rows, query, floats([2.0**70]), 1.0, storage.layout.rules(), storage.steps, True
    )
    storage.visit(query, Access.UPDATE, update)
    assert emb.read_rows("w", [0]) == -(2.0**70)
