import copy
import dataclasses
import pickle
import threading

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.embeddings.reference import all_rows, filled
from tests.embeddings.test_lookup import scramble
from tests.support import WITHOUT_QUARANTINE, assert_same_bits, assert_same_bits_on_any_thread_count, run_python

W = hr.Table("w", 4, 4)
ONE = hr.Batch([1], [0, 1])
GRAD = np.ones((1, 4), np.float32)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([0, 2], [1, 3]),
        (torch.tensor([0, 2], dtype=torch.int32), [1, 3]),
        ([[0, 1], []], [3, 0]),
        ([[], []], [0, 0]),
        ([np.array([0, 1]), np.array([3])], [3, 4]),
        (np.array([[0, 1], [3, -1]]), [3, 4]),
        (([0, 1, 3], [0, 2, 3]), [3, 4]),
        (([0, 1, 3], [0, 2, 3], [2.0, 1.0, 0.5]), [4, 2]),
    ],
)
def test_forms_of_a_feature(given, expected):
    assert filled(W).lookup(hr.Batch.from_dict({"w": given}))[:, 0].tolist() == expected


@pytest.mark.parametrize("seed", range(20))
def test_features_of_any_form_and_layout_are_joined(seed):
    random, features, bags = np.random.default_rng(seed), {}, []
    for name in "abcdef":
        grid = random.integers(-1, 1 << 31, (random.integers(4), random.integers(1, 4)))
        array = grid.astype(random.choice(["int32", "int64", ">i8"]), order=random.choice(["C", "F"]))
        array = torch.from_numpy(array) if array.dtype.isnative and random.integers(2) else array
        flat, cuts = array.reshape(-1), np.array([0, *sorted(random.integers(0, grid.size + 1, 3)), grid.size])
        ragged = [bag.tolist() for bag in np.split(grid.ravel(), cuts[1:-1])]
        features[name], its_bags = [
            (array, grid.tolist()),
            (grid[::-1, ::-1], grid[::-1, ::-1].tolist()),
            (array[:, 0], grid[:, :1].tolist()),
            (grid[:, 0].tolist(), grid[:, :1].tolist()),
            (ragged, ragged),
            ((flat, cuts.astype(np.int32).repeat(2)[::2]), ragged),
        ][random.integers(6)]
        bags += its_bags
    batch = hr.Batch.from_dict(features)
    assert batch.indices.tolist() == [id for bag in bags for id in bag]
    assert batch.offsets.tolist() == np.cumsum([0, *map(len, bags)]).tolist()


@pytest.mark.parametrize("offsets", [[1, 3], [0, 2], [0, 4], [0, 2, 1, 3], [0, -1, 3], []])
def test_a_feature_with_bad_offsets_is_named(offsets):
    with pytest.raises(ValueError, match="feature 'b': offsets must"):
        hr.Batch.from_dict({"a": [1], "b": (np.arange(3), np.array(offsets, np.int64))})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("dim", [1, 19])
def test_the_last_of_a_repeated_id_is_written_on_any_thread_count(dim, dtype):
    random = np.random.default_rng(0)
    ids, values = random.integers(-1, 5000, 20_000), random.integers(-99, 99, (20_000, dim)).astype(np.float32)

    def written():
        emb = hr.Embeddings([hr.Table("t", 5000, dim, dtype=dtype, init_range=0)])
        emb.write_rows("t", ids, values)
        return emb.export_weights("t")

    expected = np.zeros((5001, dim), np.float32)
    for id, row in zip(ids, values, strict=True):
        expected[id] = row
    assert (written() == expected[:-1]).all()
    assert_same_bits_on_any_thread_count(written)


@pytest.mark.parametrize("rows", [1, 2, 3, 1000, 2**32, 2**62 + 1, 2**63 - 1])
def test_hash_ids_takes_an_exact_remainder(rows):
    expected = [scramble((value + 1) * 0x9E3779B97F4A7C15 % 2**64) % rows for value in range(20_000)]
    assert hr.hash_ids(np.arange(20_000), rows).tolist() == expected


def test_batches_by_name_may_change_their_layout():
    emb = filled(W, others=[hr.Table("v", 1, 1, init_range=0)])
    for features in [{"w": [0, 1], "v": [0, 0]}, {"w": [2, 3], "v": [0, 0]}, {"v": [0, 0], "w": [3, 1]}] * 2:
        assert emb.lookup(hr.Batch.from_dict(features))[:, 0].tolist() == [id + 1 for id in features["w"]]
    for _ in range(2):
        with pytest.raises(ValueError, match="batch size"):
            emb.lookup(hr.Batch.from_dict({"v": [0], "w": [3, 1]}))


def test_a_batch_is_a_snapshot_and_pickles():
    ids, offsets, weights = torch.tensor([0, 1]), torch.tensor([0, 2]), torch.tensor([1.0, 2.0])
    batch, emb = hr.Batch(ids, offsets, weights), filled(W)
    for array in ids, offsets, weights, batch.indices, batch.offsets, batch.weights:
        array.fill_(99)
    assert emb.lookup(batch).tolist() == emb.lookup(pickle.loads(pickle.dumps(batch))).tolist() == [[5] * 4]


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "rows of table 't'", lambda: hr.Table("t", 0, 1)),
        (TypeError, "dim of table 't'", lambda: hr.Table("t", 1, 2.0)),
        (ValueError, "pooling", lambda: hr.Table("t", 1, 1, "min")),
        (TypeError, "list of names", lambda: hr.Table("t", 1, 1, features="ab")),
        (TypeError, "float64", lambda: hr.Table("t", 1, 1, dtype="float64")),
        (ValueError, "lr", lambda: hr.SGD(float("nan"))),
        (ValueError, "lr", lambda: hr.SGD(1e39)),
        (TypeError, "lr must be a number", lambda: hr.SGD("0.1")),
        (TypeError, "pair", lambda: hr.Adam(0.1, 0.9)),
        (TypeError, "list of names", lambda: hr.Table("t", 1, 1, features={"a", "b"})),
        (ValueError, "init_range", lambda: hr.Table("t", 1, 1, dtype="float16", init_range=1e5)),
        (ValueError, "betas", lambda: hr.Adam(0.1, betas=(0.9, 1))),
        (ValueError, "2 tables are named 'w'", lambda: hr.Embeddings([W, W])),
        (ValueError, "2 features", lambda: hr.Embeddings([W, hr.Table("v", 1, 1, features=["w"])])),
        (TypeError, "optimizer", lambda: hr.Embeddings([W], torch.optim.SGD)),
        (ValueError, "bounds_check", lambda: hr.Embeddings([W], bounds_check="none")),
        (MemoryError, "path", lambda: hr.Embeddings([hr.Table("t", 2**62, 8)])),
        (TypeError, "int32 or int64", lambda: hr.Batch([0.5], [0, 1])),
        (TypeError, "feature 'w'", lambda: hr.Batch.from_dict({"w": ["a"]})),
        (ValueError, "weights", lambda: hr.Batch([0], [0, 1], [1.0, 2.0])),
        (TypeError, "cast", lambda: hr.Batch([0], [0, 1], np.ones(1))),
        (TypeError, "Batch", lambda: filled(W).lookup([1])),
        (ValueError, "2 features", lambda: filled(W, others=[hr.Table("v", 1, 1)]).lookup(ONE)),
        (ValueError, r"features \['x'\]", lambda: filled(W).lookup_features(hr.Batch.from_dict({"x": [1]}))),
        (ValueError, "lacks", lambda: filled(W).lookup(hr.Batch.from_dict({}))),
        (
            ValueError,
            "batch size",
            lambda: filled(W, others=[hr.Table("v", 1, 1)]).lookup(hr.Batch.from_dict({"w": [0], "v": [0, 0]})),
        ),
        (
            ValueError,
            "lookup_features",
            lambda: filled(W, others=[hr.Table("v", 1, 4, None)]).lookup(hr.Batch([], [0])),
        ),
        (RuntimeError, "no optimizer", lambda: filled(W).update(ONE, GRAD)),
        (ValueError, r"\[1, 4\], not \[4, 1\]", lambda: filled(W, hr.SGD(1)).update(ONE, GRAD.T)),
        (ValueError, r"grad\['w'\]", lambda: filled(W, hr.SGD(1)).update(ONE, {"w": GRAD.T})),
        (TypeError, "float64", lambda: filled(W, hr.SGD(1)).update(ONE, np.ones((1, 4)))),
        (ValueError, "no table named 'v'", lambda: filled(W).read_rows("v", [0])),
        (ValueError, "values", lambda: filled(W).write_rows("w", [0, 1], GRAD)),
        (TypeError, "float", lambda: hr.hash_ids([1.5], 10)),
        (ValueError, "rows", lambda: hr.hash_ids([1], 0)),
        (ValueError, "read-only", lambda: hr.bounds_check_indices([1], np.broadcast_to(5, 2), np.arange(3), "ignore")),
    ],
)
def test_bad_arguments_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_hash_ids_is_the_documented_function():
    def expected(value):
        if isinstance(value, str):
            text, value = value.encode(), 0xCBF29CE484222325
            for byte in text:
                value = (value ^ byte) * 0x100000001B3 % 2**64
        return scramble((value + 1) * 0x9E3779B97F4A7C15 % 2**64) % (2**48 + 1)

    words, numbers = ["", "a", "größe", "user 1234567"], [0, 7, -3, 2**31 - 1]
    for values in words, np.array(words), np.array(words, object), [word.encode() for word in words]:
        assert hr.hash_ids(values, 2**48 + 1).tolist() == list(map(expected, words))
    for values in numbers, np.array(numbers, np.int32), torch.tensor(numbers):
        assert hr.hash_ids(values, 2**48 + 1).tolist() == list(map(expected, numbers))
    assert hr.hash_ids([["a", 7], [None, 2**64 - 3]], 2**48 + 1).tolist() == [
        [expected("a"), expected(7)],
        [-1, expected(-3)],
    ]
    assert hr.hash_ids(np.ma.array([7, 7], mask=[0, 1]), 2**48 + 1).tolist() == [expected(7), -1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda emb: pickle.loads(pickle.dumps(emb))])
def test_a_copy_trains_on_by_itself(clone):
    emb = filled(W, hr.Adam(0.1))
    emb.update(ONE, GRAD)
    twin, before = clone(emb), all_rows(emb)
    twin.update(ONE, -GRAD)
    assert_same_bits(all_rows(emb), before)
    emb.update(ONE, -GRAD)
    assert_same_bits(all_rows(twin), all_rows(emb))


def test_threads_lose_no_update_and_see_none_half_done():
    emb = hr.Embeddings([hr.Table("t", 3000, 16, None, init_range=0)], hr.SGD(1))
    batch, grad, torn = hr.Batch(np.arange(3000), [0, 3000]), -np.ones((3000, 16), np.float32), []

    def work():
        for _ in range(40):
            emb.update(batch, grad)
            torn.append(np.ptp(emb.lookup(batch)))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torn == [0] * 120
    assert (emb.lookup(batch) == 120).all()


def test_memory_is_the_rows_and_state_and_needs_no_torch():
    code = """
        import sys, numpy as np, hotrow as hr
        def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096
        ids, grad = np.arange(0, 100_000, 50), np.ones((2000, 30 * 9), np.float32)
        batch = hr.Batch(np.tile(ids, 30), np.arange(60_001))
        hr.Embeddings  # imports its modules
        before = resident()
        emb = hr.Embeddings([hr.Table(str(t), 100_000, 9) for t in range(30)], hr.Adagrad(0.1))
        emb.update(batch, grad)
        assert "torch" not in sys.modules
        print((resident() - before) / (30 * 100_000 * 9 * 8), emb.stats().bytes_held)
    """
    ratio, held = run_python(code=code, **WITHOUT_QUARANTINE).split()
    assert float(ratio) < 1.05
    assert int(held) == 30 * 100_000 * 9 * 8


@pytest.mark.parametrize("reopened", [False, True])
def test_replacing_a_field_of_a_table_is_like_making_it_anew(reopened, tmp_path):
    given = {"a": None, "b": ["x", "y"], "c": {"z": None, "w": "sum"}}
    tables = [hr.Table(name, 4, 4, features=features) for name, features in given.items()]
    if reopened:
        hr.Embeddings(tables).save(tmp_path)
        with hr.Embeddings.open(tmp_path) as emb:
            assert list(emb.tables) == tables
            tables = emb.tables
    replaced = [dataclasses.replace(table, name="new", pooling="mean").poolings for table in tables]
    assert replaced == [{"new": "mean"}, {"x": "mean", "y": "mean"}, given["c"]]
