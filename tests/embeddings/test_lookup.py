import hashlib

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.embeddings.reference import Reference, filled, random_features, values_of
from tests.support import assert_near, assert_same_bits, assert_same_bits_on_any_thread_count

pytestmark = pytest.mark.kernels
DIMS = [1, 3, 4, 8, 10, 13, 16, 24, 28, 32, 33, 48, 50, 64, 80, 90, 112, 120, 128, 129, 172, 201, 256, 300, 330, 803]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("weighted", [False, True])
def test_every_pooling_and_dim_matches_float64(dtype, weighted):
    tables = [
        hr.Table(
            f"t{dim}", 30, dim, features={f"{dim}{p}": p for p in ("sum", "mean", None)}, dtype=dtype, init_range=1
        )
        for dim in DIMS
    ]
    emb = hr.Embeddings(tables)
    features = random_features(np.random.default_rng(0), tables, 9, weighted=weighted)
    outputs = emb.lookup_features(hr.Batch.from_dict(features))
    for name, expected in Reference(emb).lookup(features).items():
        assert_near(values_of(outputs)[name], expected)
    assert outputs["3None"][1].tolist() == features["3None"][1].tolist()


@pytest.mark.parametrize("pooling", ["sum", None])
def test_lookup_joins_features_in_table_order(pooling):
    tables = [hr.Table("a", 9, 5, pooling, ["a1", "a2"]), hr.Table("b", 7, 20 if pooling else 5, pooling)]
    emb = hr.Embeddings(tables)
    features = random_features(np.random.default_rng(1), tables, 6)
    expected = np.concatenate(list(Reference(emb).lookup(features).values()), axis=1 if pooling else 0)
    backwards = hr.Batch.from_dict(dict(reversed(features.items())))
    assert_near(emb.lookup(backwards), expected)
    in_order = hr.Batch.from_dict(features)
    positional = hr.Batch(torch.from_numpy(in_order.indices).int(), torch.from_numpy(in_order.offsets).int())
    assert isinstance(emb.lookup(positional), torch.Tensor)
    assert_same_bits(emb.lookup(positional), emb.lookup(backwards))


def test_large_batch_matches_torch_on_any_thread_count():
    emb = hr.Embeddings([hr.Table("t", 5000, 40, "mean")])
    ids, offsets = random_features(np.random.default_rng(2), emb.tables, 3000, longest=20)["t"]
    batch = hr.Batch(abs(ids), offsets)
    weight = emb.read_rows("t", torch.arange(5000)).double()
    expected = torch.nn.functional.embedding_bag(torch.tensor(abs(ids)), weight, torch.tensor(offsets[:-1]))
    assert_near(emb.lookup(batch), expected)
    assert_same_bits_on_any_thread_count(lambda: emb.lookup(batch))


def test_narrow_features_are_shared_out_by_sample():
    emb = hr.Embeddings([hr.Table(f"t{dim}", 500, dim, "mean") for dim in (1, 5, 19)])
    features = random_features(np.random.default_rng(3), emb.tables, 1009, weighted=True)
    batch = hr.Batch.from_dict(features)
    assert_near(emb.lookup(batch), np.hstack(list(Reference(emb).lookup(features).values())))
    assert_same_bits_on_any_thread_count(lambda: emb.lookup(batch))


def test_empty_bags_give_zeros():
    emb = filled(hr.Table("w", 4, 4, "mean"), hr.Adam(0.1))
    batch = hr.Batch([0, 2], [0, 1, 1, 2, 2])
    assert emb.lookup(batch).tolist() == [[value] * 4 for value in (1, 0, 3, 0)]
    emb.update(batch, np.ones((4, 4), np.float32))
    assert emb.read_rows("w", range(4))[:, 0] == pytest.approx([0.9, 2, 2.9, 4])


def test_unpooled_lookup_gives_a_row_for_each_id():
    emb = filled(hr.Table("w", 4, 4, None))
    assert emb.lookup(hr.Batch([0, 1, 2], [0, 2, 3])).tolist() == [[value] * 4 for value in (1, 2, 3)]


def test_empty_batch():
    emb = hr.Embeddings([hr.Table("a", 4, 3), hr.Table("b", 4, 2)], hr.SGD(1))
    batch = hr.Batch([], [0])
    assert emb.lookup(batch).shape == (0, 5)
    emb.update(batch, np.zeros((0, 5), np.float32))
    assert emb.lookup_features(hr.Batch.from_dict({})) == {}


def scramble(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_first_values_are_the_documented_function_bit_for_bit():
    key = int.from_bytes(hashlib.sha256(b"5:items").digest()[:8], "little")

    def first_value(id, column):
        row = scramble((key + id * 0x9E3779B97F4A7C15) % 2**64)
        x = (column * 0x9E3779B9 + row) % 2**32
        x = ((x ^ x >> 16) * 0x85EBCA6B + (row >> 32)) % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        x = (x ^ x >> 16) & 0xFFFFFF00
        return np.float32((x - (x >> 31 << 32)) / 2**31) * np.float32(0.3)

    emb = hr.Embeddings([hr.Table("other", 3, 2), hr.Table("items", 50, 21, init_range=0.3)], seed=5)
    expected = np.array([[first_value(id, column) for column in range(21)] for id in (0, 1, 49)])
    assert_same_bits(emb.read_rows("items", [0, 1, 49]), expected)
    far = hr.cpu.initial_records(emb._layout, 1, [2**60]).view(np.float32)
    assert far[0].tolist() == [first_value(2**60, column) for column in range(21)]


def test_first_values_are_uniform_and_uncorrelated():
    rows = hr.Embeddings([hr.Table("t", 20000, 32, init_range=1)]).read_rows("t", np.arange(20000))
    counts = np.histogram(rows, 20, (-1, 1))[0]
    assert counts.sum() == rows.size and abs(counts / counts.mean() - 1).max() < 0.03
    assert abs(np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T) - np.eye(64)).max() < 0.04
