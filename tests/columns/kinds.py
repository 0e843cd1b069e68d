"""The same values as every kind of column. Under a null there is rubbish wherever the format allows it."""

from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

INTEGERS = [np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)]
TEXTS = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()]


class Capsule:
    """A column of some other library, which has only the PyCapsule protocol."""

    def __init__(self, array):
        self._array = array

    def __arrow_c_array__(self, requested_schema=None):
        return self._array.__arrow_c_array__(requested_schema)


def with_gaps(values, random, share):
    return [None if random.random() < share else value for value in values]


def numbers(dtype, count, random):
    """With repeats, runs, and the largest id that the dtype has."""
    top = min(np.iinfo(dtype).max, 2**63 - 2) if dtype.kind != "f" else 2 ** (np.finfo(dtype).nmant + 1) - 1
    pool = [0, top, *random.integers(0, top, 6).tolist()]
    return [pool[choice] for choice in random.integers(0, 8, count).repeat(2)[:count]]


def words(count, random):
    pool = ["", "\0", *("".join(random.choice(list("abc-é中😀"), size)) for size in random.integers(1, 14, 20))]
    return [pool[choice] for choice in random.integers(0, len(pool), count)]


def plain(values, kind, random):
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        dtype = np.dtype(kind.to_pandas_dtype())
        rubbish = 0.5 if dtype.kind == "f" else np.iinfo(dtype).max
        filled = np.array([rubbish if value is None else value for value in values], dtype)
        return pa.array(filled, mask=np.array([value is None for value in values], bool))
    return pa.array(values, kind)


def dictionary(values, kind, random):
    """Some nulls are in the codes, and some in the dictionary."""
    entries = [*dict.fromkeys([*values, None])]
    entries = [entries[position] for position in random.permutation(len(entries))]
    codes = [None if value is None and random.random() < 0.5 else entries.index(value) for value in values]
    codes = plain(codes, pa.from_numpy_dtype(INTEGERS[random.integers(8)]), random)
    return pa.DictionaryArray.from_arrays(codes, sliced(plain)(entries, kind, random))


def runs(values, kind, random):
    ends = [end for end in range(1, len(values) + 1) if end == len(values) or values[end] != values[end - 1]]
    kept = plain([values[end - 1] for end in ends], kind, random)
    return pa.RunEndEncodedArray.from_arrays(pa.array(ends, pa.int32()), kept)


def sliced(encode):
    def encoded(values, kind, random):
        before = (
            [values[choice] for choice in random.integers(0, len(values), random.integers(1, 12))] if values else []
        )
        return encode([*before, *values, *before], kind, random).slice(len(before), len(values))

    return encoded


def chunked(encode):
    def encoded(values, kind, random):
        cuts, seed = [0, *sorted(random.integers(0, len(values) + 1, 3)), len(values)], random.integers(1000)
        chunks = [encode(values[begin:end], kind, np.random.default_rng(seed)) for begin, end in pairwise(cuts)]
        return pa.chunked_array(chunks)

    return encoded


def lists(container, encode, rubbish):
    """A null list covers values too. Views lie in any order."""

    def encoded(bags, kind, random):
        is_view = container in (pa.ListViewArray, pa.LargeListViewArray)
        stored = [rubbish if bag is None else bag for bag in bags]
        order = random.permutation(len(bags)) if is_view else np.arange(len(bags))
        values = encode([value for position in order for value in stored[position]], kind, random)
        offsets = np.cumsum([0, *(len(stored[position]) for position in order)])
        mask = pa.array([bag is None for bag in bags], pa.bool_())
        if container is pa.FixedSizeListArray:
            return container.from_arrays(values, len(rubbish), mask=mask)
        if is_view:
            back = np.argsort(order)
            return container.from_arrays(offsets[back], np.diff(offsets)[back], values, mask=mask)
        return container.from_arrays(offsets, values, mask=mask)

    return encoded


def _in_arrow(values, kind, random, encodings):
    for name, encode in encodings.items():
        yield name, encode(values, kind, random)
        yield f"{name}, sliced", sliced(encode)(values, kind, random)
    for name, encode in encodings.items():
        if "dictionary" not in name:  # its codes would differ in type
            yield f"{name}, chunked", chunked(sliced(encode))(values, kind, random)


def columns_of(values, kind, random):
    """Yields a label and a column of `values`, which are of the Arrow type `kind` or None."""
    yield from _in_arrow(values, kind, random, {"plain": plain, "dictionary": dictionary, "runs": runs})
    array, half = sliced(plain)(values, kind, random), len(values) // 2
    parts = [pa.array(part, kind) for part in (values[:half], values[half:])]
    yield "dictionary, chunked", pa.chunked_array([part.dictionary_encode() for part in parts])
    yield "a capsule", Capsule(array)
    yield "objects", np.array(values, object)
    yield "pandas, objects", pd.Series([pd.NA if value is None else value for value in values], dtype=object)
    yield "pandas, Arrow", pd.Series(pd.arrays.ArrowExtensionArray(array), index=range(len(values), 0, -1))
    yield "pandas, categorical", pd.Series(values, dtype=object).astype("category")
    yield "Polars", pl.concat([pl.Series(part) for part in parts], rechunk=False)
    yield "Polars, objects", pl.Series(values, dtype=pl.Object)
    absent = np.array([value is None for value in values], bool)
    if kind in TEXTS[:3]:
        yield "pandas, str", pd.Series(values, dtype="str")
        yield "pandas, Python's str", pd.Series(values, dtype=pd.StringDtype("python"))
        yield "pandas, categorical of str", pd.Index(values, dtype="str").astype("category")
        yield "Polars, categorical", pl.Series(["unused", *values], dtype=pl.Categorical)[1:]
        yield "Polars, enum", pl.Series(values, dtype=pl.Enum(sorted(set(values) - {None})))
    if kind not in TEXTS:
        dtype = np.dtype(kind.to_pandas_dtype())
        filled = np.frombuffer(plain(values, kind, random).buffers()[1], dtype, len(values))
        yield "masked", np.ma.array(filled, mask=absent)
        yield "masked, byte-swapped", np.ma.array(filled.astype(dtype.newbyteorder()), mask=absent)
        masked = pd.arrays.FloatingArray if dtype.kind == "f" else pd.arrays.IntegerArray
        yield "pandas, nullable", pd.Series(masked(filled, absent))
        yield "pandas, categorical of numbers", pd.Categorical(masked(filled, absent))
        if dtype.kind == "f" or not absent.any():
            with_nan = np.array([np.nan if value is None else value for value in values], dtype)
            yield from {"NumPy": with_nan, "pandas": pd.Series(with_nan), "Polars, NaN": pl.Series(with_nan)}.items()
        if dtype.kind != "f":
            yield "Polars, 128 bits", pl.Series(values, dtype=pl.Int128)
            yield "decimals", pa.array(values, pa.decimal128(38, 0))
            yield "pandas, decimals", pa.array(values, pa.decimal128(38, 2)).to_pandas()


def list_columns_of(bags, kind, random):
    rubbish = next((bag for bag in bags if bag), [])
    containers = [pa.ListArray, pa.LargeListArray, pa.ListViewArray, pa.LargeListViewArray]
    if len({len(bag) for bag in bags if bag is not None}) == 1 and any(bags):
        containers.append(pa.FixedSizeListArray)
    for container in containers:
        inner = {"plain": plain, "sliced": sliced(plain), "dictionary": dictionary, "runs": runs}
        encodings = {
            f"{container.__name__} of {name}": lists(container, encode, rubbish) for name, encode in inner.items()
        }
        yield from _in_arrow(bags, kind, random, encodings)
    array = pa.array(bags, pa.list_(kind))
    yield "a capsule", Capsule(array)
    yield "pandas, lists", pd.Series(bags, dtype=object)
    yield "pandas, Arrow", pd.Series(pd.arrays.ArrowExtensionArray(array))
    yield "Polars", pl.Series(array)
    if kind == pa.string():
        yield "Polars, categorical", pl.Series(array).cast(pl.List(pl.Categorical))
    if kind in (pa.string(), pa.int32()):
        yield "pandas, ndarrays", array.to_pandas()
        yield "runs of lists", pa.RunEndEncodedArray.from_arrays(pa.array(range(1, len(bags) + 1), pa.int16()), array)
