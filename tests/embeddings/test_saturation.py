"""Finite rows and state stay finite, and `write_rows` heals those that are not."""

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.arrays import LARGEST_FLOATS
from hotrow.store import Chunk
from tests.cache.support import singles
from tests.embeddings.reference import OPTIMIZERS
from tests.support import assert_same_bits

pytestmark = pytest.mark.kernels

LARGEST = LARGEST_FLOATS["float32"]
PLACEMENTS = pytest.mark.parametrize("options", [{}, {"cache_bytes": 900}], ids=["arrays", "cache"])


def row_of(values, times=7):
    """Long enough for whole vectors and a tail."""
    return np.tile(np.array(values, np.float32), (1, times))


def state_of(emb, ids):
    return emb._storage.reader()(0, np.array(ids))[:, emb._layout.weight_bytes[0] :].view(np.float32)


@PLACEMENTS
@pytest.mark.parametrize("write", ["write_rows", "import_weights"])
@pytest.mark.parametrize(("dtype", "large"), [("float16", 70_000), ("float16", 65_520), ("bfloat16", LARGEST)])
def test_written_values_saturate(options, write, dtype, large):
    emb, most = hr.Embeddings([hr.Table("w", 1, 49, dtype=dtype)], **options), LARGEST_FLOATS[dtype]
    getattr(emb, write)("w", *[[0]][: write == "write_rows"], row_of([large, -large, np.inf, -np.inf, np.nan, 1.5, 0]))
    np.testing.assert_array_equal(emb.read_rows("w", [0]), row_of([most, -most, most, -most, np.nan, 1.5, 0]))


def test_float32_holds_what_is_written():
    emb, values = hr.Embeddings([hr.Table("w", 1, 21)]), row_of([np.inf, -np.inf, np.nan])
    emb.write_rows("w", [0], values)
    assert_same_bits(emb.read_rows("w", [0]), values)


def test_an_update_of_70000_gives_the_largest_float16():
    emb = hr.Embeddings([hr.Table("w", 1, 21, dtype="float16", init_range=0)], hr.SGD(1))
    emb.update(singles([0]), row_of([-70_000, 70_000, -65_535]))
    assert_same_bits(emb.read_rows("w", [0]), row_of([65_504, -65_504, 65_504]))


@pytest.mark.parametrize("dtype", LARGEST_FLOATS)
@pytest.mark.parametrize("rule", [hr.SGD, hr.Adagrad, hr.RowwiseAdagrad, hr.Adam])
def test_a_step_past_the_largest_number_saturates(dtype, rule):
    emb, most = hr.Embeddings([hr.Table("w", 1, 28, dtype=dtype)], rule(1e38)), LARGEST_FLOATS[dtype]
    emb.write_rows("w", [0], values := row_of([most, -most, 2, np.nan]))
    emb.update(singles([0]), row_of([-1, 1, 0, 1]) / 1024)
    np.testing.assert_array_equal(emb.read_rows("w", [0]), values)


@pytest.mark.parametrize("rule", [hr.Adagrad, hr.RowwiseAdagrad])
def test_a_sum_of_squares_saturates_and_the_row_still_moves(rule):
    emb = hr.Embeddings([hr.Table("w", 1, 1)], rule(1))
    for _ in range(6):
        emb.update(singles([0]), row_of([2.0**63], 1))
    assert state_of(emb, [0]) == LARGEST
    before = emb.read_rows("w", [0])
    emb.update(singles([0]), row_of([2.0**63], 1))
    assert emb.read_rows("w", [0]) == pytest.approx(before - 0.5)


@PLACEMENTS
@pytest.mark.parametrize("optimizer", OPTIMIZERS[1:], ids=lambda optimizer: type(optimizer).__name__)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("ruin", [np.nan, np.inf, -np.inf, LARGEST])
def test_writing_a_row_heals_its_state(options, optimizer, dtype, ruin):
    emb = hr.Embeddings([hr.Table("w", 3, 37, dtype=dtype)], optimizer, **options)
    ids, ones = np.arange(3), np.ones((3, 37), np.float32)
    emb.update(singles(ids), ones)
    records = emb._storage.reader()(0, ids)
    records.view(np.float32)[1:, -1] = ruin
    with emb._storage.exclusive():
        emb._storage.overwrite(0, [Chunk(0, ids, records)], None)
    expected = state_of(emb, ids)
    assert_same_bits(expected[1:, -1], np.full(2, ruin, np.float32))
    emb.write_rows("w", [0, 1], ones[:2])
    expected[1] = 0
    assert_same_bits(state_of(emb, ids), expected)
    emb.update(singles([1]), ones[:1])
    assert (emb.read_rows("w", [1]) < 0.97).all()


def test_a_state_dict_saturates_too():
    emb = hr.nn.Embeddings([hr.Table("w", 1, 2, dtype="float16")])
    emb.load_state_dict(emb.state_dict() | {"w.weight": torch.tensor([[7e4, -7e4]])})
    assert emb.read_rows("w", [0]).tolist() == [[65504, -65504]]
