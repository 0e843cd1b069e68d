"""Every kind of column gives the result of the same values as a plain list."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import hotrow as hr
from tests.columns.kinds import INTEGERS, TEXTS, columns_of, list_columns_of, numbers, with_gaps, words
from tests.embeddings.test_lookup import scramble

ROWS = 2**48 + 1
NUMBERS = [*INTEGERS, np.dtype("f4"), np.dtype("f8")]
SIZES_AND_GAPS = [(0, 0), (1, 0), (3, 1), (37, 0), (70, 0.3)]


def hashed(value):
    """The documented function, in Python."""
    if value is None:
        return -1
    if isinstance(value, str):
        text, value = value.encode(), 0xCBF29CE484222325
        for byte in text:
            value = (value ^ byte) * 0x100000001B3 % 2**64
    return scramble((value + 1) * 0x9E3779B97F4A7C15 % 2**64) % ROWS


def as_ids(values):
    return [-1 if value is None else value for value in values]


def contents(feature):
    batch = hr.Batch.from_dict({"a": feature})
    return batch.indices.tolist(), batch.offsets.tolist()


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_numbers(dtype):
    random = np.random.default_rng(dtype.num)
    for count, gaps in SIZES_AND_GAPS:
        values = with_gaps(numbers(dtype, count, random), random, gaps)
        expected = list(map(hashed, values))
        for label, column in [("a list", values), *columns_of(values, pa.from_numpy_dtype(dtype), random)]:
            assert hr.hash_ids(column, ROWS).tolist() == expected, label
            assert contents(column) == (as_ids(values), list(range(count + 1))), label
            assert hr.Batch(column, [0, count]).indices.tolist() == as_ids(values), label


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_tensors(dtype):
    values = numbers(dtype, 20, np.random.default_rng(0))
    tensor = torch.from_numpy(np.array(values, dtype))
    assert torch.equal(hr.hash_ids(tensor, ROWS), torch.tensor(list(map(hashed, values))))
    assert torch.equal(hr.Batch.from_dict({"a": tensor.view(10, 2)}).indices, torch.tensor(values))
    assert torch.equal(hr.Batch(tensor, torch.tensor([0, 20]).to(tensor.dtype)).indices, torch.tensor(values))


@pytest.mark.parametrize("kind", TEXTS, ids=str)
def test_text(kind):
    random = np.random.default_rng(kind.id)
    for count, gaps in SIZES_AND_GAPS:
        values = with_gaps(words(count, random), random, gaps)
        expected = list(map(hashed, values))
        for label, column in [("a list", values), *columns_of(values, kind, random)]:
            assert hr.hash_ids(column, ROWS).tolist() == expected, label


@pytest.mark.parametrize("dtype", ["U", ">U", "U100", "S", "S300"])
def test_numpys_text(dtype):
    """Its arrays drop the zeros at the end of a text."""
    values = [
        word.rstrip("\0") for word in [*words(1500, np.random.default_rng(0)), "a\0b", "\x7f\x80\u07ff\u0800\uffff"]
    ]
    array, expected = (
        np.array([word.encode() for word in values] if "S" in dtype else values, dtype),
        [*map(hashed, values)],
    )
    assert hr.hash_ids(array, ROWS).tolist() == expected
    assert hr.hash_ids(array.reshape(-1, 2)[:, ::-1], ROWS).tolist() == np.reshape(expected, (-1, 2))[:, ::-1].tolist()
    assert hr.hash_ids(np.ma.array(array[:3], mask=[0, 1, 0]), ROWS).tolist() == [expected[0], -1, expected[2]]


@pytest.mark.parametrize("kind", [pa.uint8(), pa.int32(), pa.uint64(), pa.string(), pa.string_view()], ids=str)
@pytest.mark.parametrize(("count", "width", "gaps"), [(2, 0, 0), (9, None, 0), (21, None, 0.3), (11, 3, 0.3)])
def test_lists(kind, count, width, gaps):
    random = np.random.default_rng([kind.id, count])
    sizes = random.integers(0, 4, count) if width is None else [width] * count
    bags = [words(n, random) if kind in TEXTS else numbers(np.dtype(kind.to_pandas_dtype()), n, random) for n in sizes]
    bags = with_gaps([with_gaps(bag, random, gaps) for bag in bags], random, gaps)
    values = [value for bag in bags for value in bag or []]
    offsets, expected = np.cumsum([0, *(len(bag or []) for bag in bags)]).tolist(), list(map(hashed, values))
    for label, column in list_columns_of(bags, kind, random):
        pair = hr.hash_ids(column, ROWS)
        assert (pair[0].tolist(), pair[1].tolist()) == contents(pair) == (expected, offsets), label
        assert kind in TEXTS or contents(column) == (as_ids(values), offsets), label
    assert contents(hr.hash_ids(bags, ROWS)) == (expected, offsets)
    assert kind in TEXTS or contents(bags) == (as_ids(values), offsets)


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view()], ids=str)
def test_long_columns_on_any_number_of_threads(kind):
    random = np.random.default_rng(0)
    pool = [None, *("x" * size + str(size) for size in range(0, 150, 2))]
    codes = random.integers(0, len(pool), 40_003)
    array, expected = pa.array([pool[code] for code in codes], kind), np.array(list(map(hashed, pool)))[codes]
    encoded = pa.DictionaryArray.from_arrays(codes, pa.array(pool, kind))
    for threads in 1, 2, 7:
        hr.set_num_threads(threads)
        for column in array, encoded:
            assert np.array_equal(hr.hash_ids(column, ROWS), expected)
            assert np.array_equal(hr.hash_ids(column[5:30], ROWS), expected[5:30])


def test_other_types_hash_as_their_python_values():
    uuid = b"sixteen letters!"
    for values, kind in [
        ([True, None, False], pa.bool_()),
        ([2**64 - 1, None, 2**63], pa.uint64()),
        ([2**64 - 1, None], pa.decimal128(20, 0)),
        ([-1, None, -128], pa.int8()),
        ([None, uuid, uuid[::-1]], pa.binary(16)),
        ([None, uuid], pa.uuid()),
        ([None, None], pa.null()),
    ]:
        expected = [hashed(value.decode() if isinstance(value, bytes) else value) for value in values]
        assert hr.hash_ids(values, ROWS).tolist() == expected
        assert hr.hash_ids(pa.array(values[:1] + values, kind)[1:], ROWS).tolist() == expected, kind
