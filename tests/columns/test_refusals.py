"""What no reading would get right is refused, with its cause."""

import struct

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import hotrow as hr

X = np.ones((2, 3), np.float32)


def feature(given):
    return hr.Batch.from_dict({"a": given})


def hashed(values):
    return hr.hash_ids(values, 9)


@pytest.mark.parametrize(
    ("error", "message", "values"),
    [
        (TypeError, "1.5, which is not whole", pd.Series([None, 1.5])),
        (TypeError, "inf, which is not whole", pa.array([np.inf])),
        (TypeError, "1.5, which is not whole", [1, 1.5]),
        (ValueError, "float64, which may have rounded", pd.Series([2**53 + 1, None])),
        (ValueError, "float64, which may have rounded", [-(2.0**53)]),
        (ValueError, "float32, which may have rounded", pl.Series([2.0**24], dtype=pl.Float32)),
        (ValueError, "float16, which may have rounded", np.array([2048], np.float16)),
        (ValueError, str(2**64), pl.Series([1, 2**64], dtype=pl.Int128)),
        (ValueError, "decimals", pa.array([2**64], pa.decimal128(38, 0))),
        (TypeError, "lists of lists", pa.array([[[1]]])),
        (TypeError, "date32", pa.array([1], pa.date32())),
        (TypeError, "both lists and single values", pd.Series([[1], 2])),
        (TypeError, "data frame with lists", pa.table({"a": [[1]]})),
        (MemoryError, "cannot allocate", pa.RunEndEncodedArray.from_arrays([2**50], [1])),
    ],
)
@pytest.mark.parametrize("call", [feature, hashed])
def test_values_that_are_no_ids(call, error, message, values):
    with pytest.raises(error, match=message):
        call(values)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "int64 cannot hold", lambda: feature(np.array([2**64 - 1], np.uint64))),
        (ValueError, "int64 cannot hold", lambda: feature(torch.tensor([-1]).view(torch.uint64))),
        (ValueError, "int64 cannot hold", lambda: feature(pa.array([2**63, None], pa.uint64()))),
        (ValueError, "int64 cannot hold", lambda: feature([2**63, None])),
        (TypeError, "not bool", lambda: feature(pa.array([True, None]))),
        (TypeError, "not bool", lambda: feature([True, None])),
        (TypeError, "not float32", lambda: feature(torch.ones(2))),
        (TypeError, "feature 'a'.*hash_ids", lambda: feature(pd.Series(["x"], dtype="category"))),
        (TypeError, "feature 'b'.*hash_ids", lambda: hr.Batch.from_dict(pl.DataFrame({"a": [1], "b": ["x"]}))),
        (ValueError, "two columns named 'a'", lambda: hr.Batch.from_dict(pd.DataFrame([[1, 2]], columns=["a", "a"]))),
        (TypeError, "or a data frame, not Series", lambda: hr.Batch.from_dict(pd.Series([1]))),
        (ValueError, "offsets must have no missing", lambda: hr.Batch([1], pa.array([0, None, 1]))),
        (ValueError, "lengths must have no missing", lambda: hr.lengths_to_offsets(np.ma.array([1, 2], mask=[0, 1]))),
        (ValueError, "holds lists", lambda: hr.Batch(pa.array([[1]]), [0, 1])),
        (ValueError, r"weights\[1\] is missing", lambda: feature(([1, 2], None, pd.Series([1, None])))),
        (ValueError, "lengths of the bags", lambda: feature(([[1], [2, 3]], None, pa.array([[1.0, 2.0], [3.0]])))),
        (ValueError, r"\(ids, None, weights\)", lambda: feature((pa.array([[1]]), pa.array([[0.5]])))),
        (ValueError, "different lengths", lambda: hr.gather_dot(X, X, pa.array([[0], [0, 1]]))),
        (TypeError, "must hold lists", lambda: hr.top_k(X, X, 1, exclude=pa.array([0, 1]))),
        (TypeError, "k must be an integer, not float", lambda: hr.top_k(X, X, 1.0)),
        (ValueError, "surrogate", lambda: hashed(np.array(["\ud800"]))),
        (TypeError, "uint8", lambda: hr.bounds_check_indices([1], np.array([5], np.uint8), np.arange(2), "ignore")),
        (TypeError, "in place", lambda: hr.bounds_check_indices([1], pd.Series([5]), np.arange(2), "ignore")),
    ],
)
def test_bad_arguments_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_unused_categories_are_not_refused():
    for unused in pa.array([1.5, 7]), pa.array([2**64 - 1, 7], pa.uint64()):
        column = pa.DictionaryArray.from_arrays([1, 1, 1], unused)
        assert feature(column).indices.tolist() == feature(column.to_pandas()).indices.tolist() == [7, 7, 7]


def overwritten(array, buffer, offset, layout, number):
    """pyarrow checks an array when it is made, so the damage comes afterwards."""
    struct.pack_into(layout, memoryview(array.buffers()[buffer]).cast("B"), offset, number)
    return array


@pytest.mark.parametrize("number", [-2, 1000, 2**31 - 1])
def test_damaged_arrays_are_not_read_out_of_bounds(number):
    texts, bags = ["a text of 18 bytes"] * 3, [[1, 2]] * 3
    for array in [
        overwritten(pa.array(texts), 1, 4, "i", number),
        overwritten(pa.array(texts, pa.large_string()), 1, 24, "q", number << 32),
        *(overwritten(pa.array(texts, pa.string_view()), 1, field, "i", number) for field in (0, 8, 12)),
        *(overwritten(pa.array(texts[:size]).dictionary_encode(), 1, 0, "i", number) for size in (1, 3)),
        *(overwritten(pa.array(bags), 1, offset, "i", number) for offset in (0, 4, 12)),
        *(overwritten(pa.array(bags, pa.list_view(pa.int8())), buffer, 4, "i", number) for buffer in (1, 2)),
    ]:
        with pytest.raises(ValueError, match="values is damaged"):
            hashed(array)
