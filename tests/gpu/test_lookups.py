"""The lookup kernel's wide loads and long bags, and an update of rows that await admission."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow import gpu as backend
from hotrow.backend import groups_of
from hotrow.spec import Rows
from tests.support import assert_same_bits

pytestmark = [pytest.mark.unrouted, pytest.mark.sanitized]

# Around the length of a piece, and so placed that long bags begin and end anywhere in a stretch.
LENGTHS = [3, 257, 0, 256, 512, 1, 255, 513, 1100, 258, 2]


def bags(rng, lengths, rows):
    ids = rng.integers(-1, rows, sum(lengths))
    return ids, np.cumsum([0, *lengths]), rng.uniform(-1, 1, len(ids)).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "dim", "pooling"),
    [
        ("float32", 5, "mean"),
        ("bfloat16", 16, "sum"),
        ("float16", 13, "mean"),
        ("int8", 20, "mean"),
        ("int4", 9, "sum"),
    ],
)
def test_long_bags_match_float64_whatever_their_neighbours(gpu, dtype, dim, pooling):
    emb = hr.Embeddings([hr.Table(name, 50, dim, pooling, dtype=dtype, init_range=1) for name in "ab"], device="cuda")
    rng = np.random.default_rng(dim)
    features = {"a": bags(rng, LENGTHS, 50), "b": bags(rng, LENGTHS[::-1], 50)}
    found = emb.lookup_features(hr.Batch.from_dict(features))
    largest = 3 if dtype.startswith("int") else 1  # codes, scaled to at most 2, and biases are summed apart
    for name, (ids, offsets, weights) in features.items():
        terms = emb.read_rows(name, ids).astype(np.float64) * weights[:, None]
        for bag, (begin, end) in enumerate(pairwise(offsets)):
            items = max((ids[begin:end] >= 0).sum(), 1) if pooling == "mean" else 1
            error = abs(found[name][bag] - terms[begin:end].sum(0) / items).max()
            assert error <= 2**-22 * largest * np.abs(weights[begin:end]).sum() / items
    # By itself, and described by the device.
    ids, offsets, weights = features["a"]
    alone = hr.Batch.from_dict({"a": (ids[offsets[8] : offsets[9]], [0, 1100], weights[offsets[8] : offsets[9]])})
    alone._indices, alone._offsets = (torch.tensor(each, device=gpu) for each in (alone._indices, alone._offsets))
    assert_same_bits(emb.lookup_features(alone)["a"][0], found["a"][8])


@pytest.mark.parametrize("longest", [256, 257])
def test_the_host_and_the_device_see_the_same_long_bags(gpu, longest):
    layout = (emb := hr.Embeddings([hr.Table("w", 9, 4)], device="cuda"))._layout
    offsets = np.cumsum([0, *[5] * 127, longest, *[200] * 3])
    for moved in np.array, lambda array: torch.tensor(array, device=gpu):
        batch = hr.Batch(np.zeros(offsets[-1], np.int64), offsets)
        batch._indices, batch._offsets = moved(batch._indices), moved(offsets)
        emb.lookup(batch)
        assert batch._queries[layout].on_device.long_bags == (longest > 256)


def test_an_update_passes_over_the_rows_that_were_not_admitted(gpu):
    emb = hr.Embeddings([hr.Table("w", 4, 2, init_range=0)], hr.SGD(1), device="cuda")
    storage, query = emb._storage, emb._resolver.query(hr.Batch([3, 1, 1, 2], range(5)))
    places = torch.tensor([3, 1, 1, 2], device=gpu)
    assert groups_of(query).starts.occurrences(0, 3).tolist() == [2, 1, 1]
    rows = Rows(storage._rows.addressing, id_places=places, admit=lambda: places[3:].fill_(-1))
    backend.update_rows(query, -np.ones((4, 2), np.float32), 1.0, emb._layout.rules(), storage.steps, False, rows)
    assert emb.read_rows("w", range(4))[:, 0].tolist() == [0, 2, 0, 1]
