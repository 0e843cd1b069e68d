import ml_dtypes
import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.arrays import LARGEST_FLOATS
from hotrow.backend import groups_of
from hotrow.spec import Layout
from hotrow.tables.resolver import Resolver
from tests.embeddings.reference import OPTIMIZERS, Reference, all_rows, filled, random_features, values_of
from tests.support import assert_near, assert_same_bits, assert_same_bits_on_any_thread_count

pytestmark = pytest.mark.kernels


def random_grads(rng, outputs):
    return {name: rng.normal(size=output.shape).astype(np.float32) for name, output in values_of(outputs).items()}


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__)
@pytest.mark.parametrize("weighted", [False, True])
def test_steps_match_float64(optimizer, weighted):
    tables = [
        hr.Table(f"t{dim}", 25, dim, features={f"{dim}{p}": p for p in ("sum", "mean", None)}, init_range=1)
        for dim in (1, 4, 7, 8, 11, 16, 19, 32, 44, 64, 77, 90, 100, 128, 250, 300)
    ]
    tables.insert(2, hr.Table("frozen", 5, 4, trainable=False))
    emb, rng = hr.Embeddings(tables, optimizer), np.random.default_rng(0)
    reference = Reference(emb, optimizer)
    for step in range(3):
        features = random_features(rng, tables[step % 2 :], 4, weighted=weighted)
        batch = hr.Batch.from_dict(features)
        grads = random_grads(rng, emb.lookup_features(batch))
        del grads["16mean"]
        emb.update(batch, grads)
        reference.update(features, grads)
    for rows, expected in zip(all_rows(emb), reference.rows, strict=True):
        assert_near(rows, expected)


@pytest.mark.parametrize("longest", [2, 12])
@pytest.mark.parametrize("form", ["plain", "transposed", "reversed", "bfloat16", "float16"])
def test_gradient_of_any_layout_and_dtype(form, longest):
    tables = [hr.Table("a", 40, 18), hr.Table("b", 40, 5)]
    emb, rng = hr.Embeddings(tables, OPTIMIZERS[0]), np.random.default_rng(1)
    reference, features = Reference(emb, OPTIMIZERS[0]), random_features(rng, tables, 30, longest)
    grad = rng.integers(-8, 8, (30, 23)).astype(np.float32)
    given = {
        "plain": grad,
        "transposed": np.asfortranarray(grad),
        "reversed": grad[::-1].copy()[::-1],
        "bfloat16": torch.tensor(grad).bfloat16(),
        "float16": grad.astype(np.float16),
    }[form]
    emb.update(hr.Batch.from_dict(features), given)
    reference.update(features, {"a": grad[:, :18], "b": grad[:, 18:]})
    for rows, expected in zip(all_rows(emb), reference.rows, strict=True):
        assert_near(rows, expected)


def test_a_shared_row_takes_one_update():
    emb = filled(hr.Table("w", 4, 4, features=["x", "y"]), hr.RowwiseAdagrad(0.1))
    emb.update(hr.Batch([0, 0], [0, 1, 2]), np.ones((1, 8), np.float32))
    assert emb.read_rows("w", range(4)) == pytest.approx(np.array([[0.9], [2], [3], [4]]).repeat(4, 1))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_heavy_rows_and_large_batches_on_any_thread_count(dtype):
    rng = np.random.default_rng(2)
    ids = np.concatenate([rng.integers(-1, 200_000, 60_000), *map(np.full, (30_000, 2048, 2049, 4096), range(4))])
    ids = rng.permutation(ids)
    batch = hr.Batch(ids, np.arange(len(ids) + 1))
    grad = rng.normal(size=(len(ids), 3)).astype(np.float32)

    def train():
        emb = hr.Embeddings([hr.Table("t", 200_000, 3, dtype=dtype, init_range=0)], hr.SGD(1))
        emb.update(batch, grad)
        return all_rows(emb)[0]

    assert_same_bits_on_any_thread_count(train)
    expected, terms = np.zeros((2, 200_001, 3))
    np.subtract.at(expected, ids, grad)
    np.add.at(terms, ids, abs(grad))
    one_rounding = 2**-7 * abs(expected) * (dtype == "bfloat16")
    assert (abs(train() - expected[:-1]) <= (2e-7 * terms + one_rounding)[:-1]).all()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [0, 1, 700, 65_000, 150_000])
@pytest.mark.parametrize(("dominant", "fraction"), [(0, 0), (5, 0.6), (-1, 0.6), (5, 1)])
def test_groups_hold_each_row_once_with_its_positions_in_order(count, threads, dominant, fraction):
    hr.set_num_threads(threads)
    tables = [hr.Table("a", 2**63 - 1, 1), hr.Table("unused", 1, 1), hr.Table("b", 50, 1, features=["x", "y"])]
    rng = np.random.default_rng(count)
    ids = {"a": rng.integers(0, 4 * count + 1, count) << 43, "x": rng.integers(-1, 50, count // 9), "y": np.arange(9)}
    for values in ids.values():
        values[rng.random(len(values)) < fraction] = dominant
    query = Resolver(Layout(tables, None, 0), "fatal").query(hr.Batch.from_dict(ids))
    groups = groups_of(query)
    assert np.diff(groups.table_starts).tolist() == [len({*ids["a"]} - {-1}), 0, len({*ids["x"], *ids["y"]} - {-1})]
    assert np.array_equal(np.sort(groups.positions), np.flatnonzero(query.indices >= 0))
    assert np.array_equal(query.indices[groups.positions], groups.ids.repeat(np.diff(groups.starts)))
    assert np.isin(np.flatnonzero(np.diff(groups.positions) < 0) + 1, groups.starts).all()


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"), [("bfloat16", -1.5, 2**-7), ("float16", 1.5, 2**-10), ("float16", 2**-20, 2**-24)]
)
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, start, spacing):
    emb = hr.Embeddings([hr.Table("t", 2000, 21, None, dtype=dtype)], hr.SGD(1))
    ids = np.arange(2000)
    emb.write_rows("t", ids, np.full((2000, 21), start, np.float32))
    moves = []
    for _ in range(2):
        before = emb.read_rows("t", ids)
        emb.update(hr.Batch(ids, [0, 2000]), np.full((2000, 21), -spacing / 4, np.float32))
        moves.append((emb.read_rows("t", ids) - before) / spacing)
        assert set(moves[-1].ravel()) == {0, 1}
        assert moves[-1].mean() == pytest.approx(0.25, abs=0.01)
    for one, other in (moves[0], moves[1]), (moves[0][1:], moves[0][:-1]), (moves[0][:, 1:], moves[0][:, :-1]):
        assert (one * other).mean() == pytest.approx(1 / 16, abs=0.01)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_sixteen_bit_rows_keep_special_values(dtype):
    values = np.array([[np.inf, -np.inf, np.nan, 0, 1 / 3, 1e-6, 65504]], np.float32)
    emb = hr.Embeddings([hr.Table("t", 1, 7, dtype=dtype)], hr.SGD(1))
    emb.write_rows("t", [0], values)
    emb.update(hr.Batch([0], [0, 1]), np.zeros((1, 7), np.float32))
    saturated = values.clip(-(most := LARGEST_FLOATS[emb.tables[0].dtype]), most)
    np.testing.assert_array_equal(emb.read_rows("t", [0]), saturated.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__)
@pytest.mark.parametrize(("dtype", "spacing"), [("bfloat16", 2**-7), ("float16", 2**-10)])
def test_sixteen_bit_step_is_within_one_rounding(optimizer, dtype, spacing):
    emb, rng = hr.Embeddings([hr.Table("t", 20, 19, dtype=dtype, init_range=1)], optimizer), np.random.default_rng(3)
    reference, features = Reference(emb, optimizer), random_features(rng, emb.tables, 10)
    grads = {"t": rng.normal(size=(10, 19)).astype(np.float32)}
    emb.update(hr.Batch.from_dict(features), grads)
    reference.update(features, grads)
    assert all_rows(emb)[0] == pytest.approx(reference.rows[0], rel=spacing, abs=1e-6)


def test_write_rows_keeps_the_last_of_a_repeated_id():
    emb = filled(hr.Table("w", 4, 2))
    emb.write_rows("w", [1, -1, 1], np.array([[5, 6], [7, 8], [9, 10]], np.float32))
    assert_same_bits(emb.read_rows("w", [0, 1, -1]), np.array([[1, 1], [9, 10], [0, 0]], np.float32))


@pytest.mark.parametrize("rule", [hr.Adagrad, hr.RowwiseAdagrad, hr.Adam])
def test_without_eps_no_gradient_is_no_step(rule):
    emb = hr.Embeddings([hr.Table("t", 3, 2, init_range=0)], rule(0.5, eps=0))
    emb.update(hr.Batch([0, 1, 2], [0, 1, 2, 3]), np.float32([[0, 0], [1e-30, 1e-30], [1e-9, -1e-9]]))
    rows = emb.export_weights("t")
    assert rows[0].tolist() == [0, 0] and (abs(rows[1]) <= 0.5).all()
    assert rows[2] == pytest.approx([-0.5, 0.5])
