"""What describes tables, optimizers and ids, each with good arguments and a reference."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import torch

import hotrow as hr
from tests.robustness.function_entries import checked, count, integers, number, require
from tests.robustness.judge import Entry, exact
from tests.robustness.tables import (
    IDS,
)
from tests.robustness.variants import BAD_TYPE, BAD_VALUE, Variant


def described(**arguments):
    table = hr.Table(**arguments)
    return dataclasses.astuple(table)[:3], table.poolings, table.dtype, table.init_range


def description(name, rows, dim, pooling, features, dtype, init_range, trainable, optimizer, expire_after, **counts):
    require(isinstance(optimizer, hr.SGD | None) and (expire_after is None or 0 <= number(expire_after) < 1e38))
    for option, value in counts.items():
        require((value is None and option != "max_waiting") or count(value))
    features = [name] if features is None else features
    features = dict(features) if isinstance(features, Mapping) else dict.fromkeys(features, pooling)
    require(all(isinstance(each, str) for each in (name, *features)) and dtype == "float16")
    require({pooling, *features.values()} <= {"sum", "mean", "max", None} and math.isfinite(init_range))
    return (name, count(rows), count(dim)), features, dtype, number(init_range)


def optimizer_entry(kind, **good):
    def settings(betas=None, **numbers):
        require(all(map(math.isfinite, numbers.values())) and (betas is None or (len(betas) == 2 and max(betas) < 1)))
        return {name: tuple(map(number, betas)) if name == "betas" else number(numbers[name]) for name in good}

    betas = [Variant(repr(pair), pair, BAD_TYPE + BAD_VALUE) for pair in ((1, 0.5), (0.5, math.nan), (0.5, "a"))]
    return Entry(kind.__name__, lambda **given: vars(kind(**given)), settings, good, {"betas": betas})


def ids_by_name(features):
    batch = hr.Batch.from_dict(features)
    return batch.indices, batch.offsets


def bags_by_name(features):
    bags = []
    for name, given in features.items():
        require(isinstance(name, str))
        if isinstance(given, tuple):
            ids, offsets = exact(given[0]), checked(exact(given[1]), len(given[0]))
            bags += integers(ids).split(offsets.diff().tolist()) if len(offsets) > 1 else []
        else:
            bags += [integers([] if bag is None else np.ravel(bag).tolist()) for bag in given]
    return torch.cat([integers([]), *bags]), torch.tensor([0, *map(len, bags)]).cumsum(0)


def hashed(values, rows):
    """tests/embeddings holds the hash of one value to its definition."""
    values = np.array(values.numpy() if isinstance(values, torch.Tensor) else values, object)
    ids = [int(hr.hash_ids([value], count(rows))[0]) for value in values.flat]
    return torch.tensor(ids, dtype=int).reshape(values.shape)


def bounds_checked(rows_per_table, indices, offsets, mode):
    require(mode == "fatal")
    indices, offsets = integers(indices), checked(offsets, len(indices))
    samples = (len(offsets) - 1) // len(rows_per_table)
    rows = integers(rows_per_table).repeat_interleave(samples).repeat_interleave(offsets.diff())
    return require(((indices >= -1) & (indices < rows)).all()) or 0


def repaired(rows_per_table, indices, offsets):
    hr.bounds_check_indices(rows_per_table, indices, offsets, "ignore")
    return bounds_checked(*map(exact, (rows_per_table, indices, offsets)), "fatal")


BOUNDS = {"rows_per_table": np.array([7, 5]), "indices": IDS["indices"], "offsets": IDS["offsets"]}
MIXED_BAGS = [[[1], 2], [1, [2]], [[1], None], [[[1]]], [[1], "ab"], [[2**70]], [np.ones((1, 1), int)], [b"ab"]]

DESCRIPTIONS = [
    Entry(
        "Table",
        described,
        description,
        {"name": "t", "rows": 9, "dim": 4, "pooling": "mean", "features": ["x", "y"], "dtype": "float16"}
        | {"init_range": 0.5, "trainable": True, "optimizer": hr.SGD(1)}
        | {"admit_after": 2, "max_waiting": 8, "expire_after": 1.5, "max_rows": 3},
    ),
    optimizer_entry(hr.SGD, lr=0.5, weight_decay=0.25),
    optimizer_entry(hr.Adagrad, lr=0.5, eps=0.125, weight_decay=0.25, initial_accumulator_value=0.75),
    optimizer_entry(hr.RowwiseAdagrad, lr=0.5, eps=0.125, weight_decay=0.25, initial_accumulator_value=0.75),
    optimizer_entry(hr.Adam, lr=0.5, betas=(0.5, 0.75), eps=0.125, weight_decay=0.25),
    optimizer_entry(hr.Ftrl, lr=0.5, l1=0.125, l2=0.25, beta=0.75),
    Entry("Batch.from_dict", ids_by_name, bags_by_name, {"features": {"a": [[1, 2], []], "b": [3, 4]}}),
    Entry(
        "Batch.from_dict",
        lambda ids: ids_by_name({"a": ids}),
        lambda ids: bags_by_name({"a": ids}),
        {"ids": np.array([[1, 2], [3, 4], [5, 6]])},
        {"ids": [Variant(repr(bags), bags, BAD_TYPE + BAD_VALUE) for bags in MIXED_BAGS]},
    ),
    Entry(
        "Batch.from_dict",
        lambda **pair: ids_by_name({"a": tuple(pair.values())}),
        lambda **pair: bags_by_name({"a": tuple(pair.values())}),
        {"indices": IDS["indices"], "offsets": IDS["offsets"]},
    ),
    Entry("hash_ids", hr.hash_ids, hashed, {"values": np.array([[7, 0], [2**30, 5]]), "rows": 1000}),
    Entry("bounds_check_indices", hr.bounds_check_indices, bounds_checked, BOUNDS | {"mode": "fatal"}),
    Entry("bounds_check_indices", repaired, lambda **_: 0, BOUNDS, written=("indices", "offsets")),
]
