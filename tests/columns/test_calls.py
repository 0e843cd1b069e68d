"""Columns and data frames in each call that takes ids."""

import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

import hotrow as hr
from hotrow.columns import reading
from tests.columns.kinds import Capsule
from tests.support import assert_same_bits

WEIGHT = np.random.default_rng(0).standard_normal((6, 3), np.float32)
FEATURES = {"user": [3, None, 1], "basket": [[1, 2], None, [None, 4, 5]]}
PLAIN = {"user": [3, -1, 1], "basket": [[1, 2], [], [-1, 4, 5]]}
LIBRARIES = {"Arrow": pa.array, "Polars": pl.Series, "pandas": lambda values: pa.array(values).to_pandas()}
each_library = pytest.mark.parametrize("column", LIBRARIES.values(), ids=LIBRARIES)


def contents(features):
    batch = hr.Batch.from_dict(features)
    return batch.indices.tolist(), batch.offsets.tolist(), None if batch.weights is None else batch.weights.tolist()


def tables(**options):
    emb = hr.Embeddings([hr.Table("t", 6, 3, features=list(FEATURES))], hr.SGD(1), **options)
    emb.write_rows("t", range(6), WEIGHT)
    return emb


def test_files_with_gaps(tmp_path):
    pq.write_table(pa.table({"a": pa.array(["a", None, "b"]).dictionary_encode()}), tmp_path / "log.parquet")
    (tmp_path / "log.csv").write_text("a,n\na,7\n,\nb,8\n")
    (a, b, seven, eight), frame = hr.hash_ids(["a", "b", 7, 8], 2**40).tolist(), pd.read_csv(tmp_path / "log.csv")
    for column in pq.read_table(tmp_path / "log.parquet")["a"], pd.read_parquet(tmp_path / "log.parquet").a, frame.a:
        assert hr.hash_ids(column, 2**40).tolist() == [a, -1, b]
    for each in frame, pa.table(frame), pl.DataFrame(frame):
        assert hr.hash_ids(each, 2**40).tolist() == [[a, seven], [-1, -1], [b, eight]]


def test_data_frames_are_features():
    table, emb = pa.table(FEATURES), tables()
    batch, frame = table.to_batches()[0], table.to_pandas().set_axis([9, 7, 8])
    arrow_backed = table.to_pandas(types_mapper=pd.ArrowDtype)
    for each in table, batch, Capsule(batch), table.to_reader(), pl.DataFrame(table), frame, arrow_backed:
        assert_same_bits(emb.lookup(hr.Batch.from_dict(each)), emb.lookup(hr.Batch.from_dict(PLAIN)))
    assert contents({"a": pd.DataFrame({"x": [1, 2], "y": [None, 4]})}) == ([1, -1, 2, 4], [0, 2, 4], None)


@each_library
def test_weights_beside_columns(column):
    ids, weights = column(FEATURES["basket"]), column([[0.5, 2.0], None, [None, 3.0, 4.0]])
    expected = [1, 2, -1, 4, 5], [0, 2, 2, 5], [0.5, 2, 1, 3, 4]
    flat = column([1, 2, None, 4, 5]), column([0, 2, 2, 5])
    for feature in (
        (ids, None, weights),
        (ids, None, np.asarray(weights)),
        (*flat, weights),
        (*flat, column([0.5, 2, None, 3, 4])),
    ):
        assert contents({"a": feature}) == expected
    assert hr.Batch(*flat, weights).weights.tolist() == expected[2]
    for feature in (*hr.hash_ids(ids, 9), weights), (hr.hash_ids(ids, 9), None, weights):
        assert contents({"a": feature})[1:] == expected[1:]
    assert contents({"a": (column([4, None]), None, column([2, None])), "b": [7]}) == (
        [4, -1, 7],
        [0, 1, 2, 3],
        [2, 1, 1],
    )


def test_weights_of_rows_of_ids_get_gradients():
    emb, weights = hr.nn.Embeddings([hr.Table("t", 6, 3)], hr.SGD(1)), torch.ones(2, 2, requires_grad=True)
    emb.write_rows("t", range(6), WEIGHT)
    emb(hr.Batch.from_dict({"t": (torch.tensor([[0, 1], [2, 3]], dtype=torch.int16), None, weights)})).sum().backward()
    torch.testing.assert_close(weights.grad, torch.from_numpy(WEIGHT[:4].sum(1)).view(2, 2))


@each_library
def test_rows_by_id(column):
    emb, ids = tables(cache_bytes=0), column([4, None, 2])
    expected = np.stack([WEIGHT[4], np.zeros(3, np.float32), WEIGHT[2]])
    assert_same_bits(emb.read_rows("t", ids), expected)
    emb.delete_rows("t", ids)
    assert emb.contains("t", column([1, 2, None, 4])).tolist() == [True, False, False, False]
    module = hr.nn.Embeddings([hr.Table("t", 6, 3)])
    module.write_rows("t", column([2, 4]), column(WEIGHT[[2, 4]].tolist()))
    assert_same_bits(module.rows("t", ids), expected)
    assert_same_bits(module.rows("t", pd.DataFrame({"a": [4, None, 2]})), expected[:, None])


@each_library
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_retrieval_and_selection(column, kind):
    x, weight = kind(WEIGHT[:3] + 1), kind(WEIGHT)
    expected = hr.gather_dot(x, weight, np.array([[1, -1], [-1, -1], [5, 0]]))
    for ids in [[1, None], None, [5, 0]], column([[1, None], None, [5, 0]]):
        assert_same_bits(hr.gather_dot(x, weight, ids), expected)
    expected = hr.top_k(x, weight, 6, exclude=([1, 2, 4, 5], [0, 2, 2, 4]))
    assert_same_bits(hr.top_k(x, weight, 6, exclude=column(FEATURES["basket"])), expected)
    assert_same_bits(tables().top_k("t", x, 6, exclude=column(FEATURES["basket"]))[1], expected[1])
    expected = hr.linear_cross_entropy(x, weight, [3, -100, 1])
    assert_same_bits(hr.linear_cross_entropy(x, weight, column(FEATURES["user"])), expected)
    expected = hr.jagged_index_select(weight, [0, 1, 6], [1, 0])
    assert_same_bits(hr.jagged_index_select(weight, column([0, 1, 6]), column([1, 0])), expected)
    expected = hr.jagged_to_padded_dense(weight, [[0, 2], [0, 1, 6]], [2, 5])
    assert_same_bits(hr.jagged_to_padded_dense(weight, [column([0, 2]), column([0, 1, 6])], [2, 5]), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint32, torch.uint64])
def test_tensors_of_other_integer_types(dtype):
    x, weight, ids = torch.from_numpy(WEIGHT[:2]), torch.from_numpy(WEIGHT), torch.tensor([[1, 5], [0, 2]])
    traced = torch.compile(hr.gather_dot, backend="eager", fullgraph=True)
    for gather_dot in [hr.gather_dot, traced] if dtype == torch.uint64 else [hr.gather_dot]:
        assert_same_bits(gather_dot(x, weight, ids.to(dtype)), gather_dot(x, weight, ids))
    pair = torch.tensor([1, 2]), torch.tensor([0, 1, 2])
    assert_same_bits(
        hr.top_k(x, weight, 6, exclude=[part.to(dtype) for part in pair]), hr.top_k(x, weight, 6, exclude=pair)
    )
    model = hr.optimize(torch.nn.Sequential(torch.nn.EmbeddingBag(6, 3)), tables=hr.SGD(1))
    assert_same_bits(model(ids.to(dtype)), model(ids))
    if dtype == torch.uint64:  # all ones, which must not pass for "no item"
        with pytest.raises(IndexError):
            traced(x, weight, torch.full((2, 2), -1).view(dtype))


def loaded(features):
    return next(iter(DataLoader([features], batch_size=None)))


def test_tuples_that_a_data_loader_made_into_lists():
    values, offsets, weights = np.array([5, 6, 7]), np.array([0, 1, 1, 3]), np.array([1, 2, 3], np.float32)
    for features in [
        {"a": (values, offsets), "b": values},
        {"a": (values, offsets), "b": (values, offsets, weights)},
        {"a": (values, offsets, weights)},
        {"a": (values, None, weights)},
        {"a": hr.hash_ids(pa.array([["a"], ["b", "c"]]), 9)},
    ]:
        assert contents(loaded(features)) == contents(features)
    for features in {"a": (values, offsets)}, {"a": (values, np.array([0, 1, 3])), "b": values[:2]}:
        with pytest.raises(ValueError, match="feature 'a' is a list of two arrays"):
            hr.Batch.from_dict(loaded(features))
    assert contents({"a": [values, offsets], "b": [8, 9]})[1] == [0, 3, 7, 8, 9]
    assert contents({"a": [values, values]})[1] == [0, 3, 6]


@pytest.mark.parametrize("column", LIBRARIES.values(), ids=LIBRARIES)
def test_tuples_of_columns_that_a_data_loader_made_into_lists(column):
    values, offsets, weights = column([5, None, 7, 8]), column([0, 1, 1, 3, 4]), column([1, 2, 3, 4])
    for feature in (values, offsets), (values, offsets, weights), (values, None, weights):
        assert contents(loaded(features := {"a": feature, "b": [1, 2, 3, 4]})) == contents(features)
        with pytest.raises(ValueError, match="DataLoader"):
            hr.Batch.from_dict(loaded({"a": feature}))
    assert contents({"a": [values, None, weights], "b": [1, 2, 3]})[1][:4] == [0, 4, 4, 8]


def test_masks_count_in_a_list_of_rows():
    rows = [np.ma.array([1, 2], mask=[0, 1]), np.array([3, 4])]
    assert_same_bits(hr.hash_ids(rows, 99), hr.hash_ids([[1, None], [3, 4]], 99))


def test_pandas_and_polars_need_no_pyarrow(monkeypatch):
    columns = pd.Series([3, None], dtype="UInt8"), pd.Series([3, None], dtype="category"), pl.Series([3, None])
    capsule = Capsule(pa.array([3]))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setattr(reading, "_arrow", reading._arrow.__wrapped__)
    assert [contents({"a": column})[0] for column in columns] == [[3, -1]] * 3
    assert contents(pl.DataFrame(FEATURES)) == contents(PLAIN)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        hr.hash_ids(capsule, 9)
