import numpy as np
import pytest
import torch

import hotrow as hr
from tests.embeddings.reference import all_rows, filled
from tests.support import assert_same_bits

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([0, 1, 0, 3], [0, 2, 3], r"end at the number of ids, 4, but offsets\[2\] is 3"),
        ([], [0, 2, 0], r"offsets\[2\] is 0, after 2"),
        ([1], [1, 1], "start at 0"),
        ([1], [0, -(2**63), 1], r"offsets\[1\]"),
        ([], [], "offsets"),
    ],
)
def test_bad_offsets_always_raise(ids, offsets, message):
    with pytest.raises(ValueError, match=message):
        hr.Batch(ids, offsets)
    with pytest.raises(ValueError, match=message):
        hr.bounds_check_indices([4], ids, offsets)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("position", [1, 4095, 4096, 4097, 49_999])
def test_one_fault_is_found_anywhere(dtype, position):
    ids, offsets = np.zeros(50_000, dtype), np.arange(50_001, dtype=dtype)
    for value in 9, -2, np.iinfo(dtype).max, np.iinfo(dtype).min:
        ids[position] = value
        with pytest.raises(
            IndexError, match=f"id {value} .* table {position // 25_000}, .* sample {position % 25_000}$"
        ):
            hr.bounds_check_indices([9, 9], ids, offsets)
        assert hr.bounds_check_indices([9, 9], ids, offsets, "ignore") == 1
        assert not ids.any()
    offsets[position] -= 2
    for check in hr.Batch, lambda *arrays: hr.bounds_check_indices([9], *arrays):
        with pytest.raises(ValueError, match=rf"offsets\[{position}\]"):
            check(ids, offsets)


def test_ids_at_the_limits_are_good():
    assert hr.bounds_check_indices([2**40], np.array([2**31 - 1, -1], np.int32), [0, 2]) == 0
    assert hr.bounds_check_indices([2**63 - 1, 0], [2**63 - 2, -1, -1], [0, 2, 3]) == 0
    assert hr.bounds_check_indices([], [], [0]) == 0


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_repair_is_in_place_for_any_strides(kind):
    ids, offsets = kind([5, 0, -1, 0, 3, 0, -7, 0]), kind([0, 0, 9, 0, 1, 0, 3, 0, 3, 0])
    with pytest.warns(RuntimeWarning, match="4 offsets .* id 5 "):
        assert hr.bounds_check_indices([4, 4], ids[::2], offsets[::2], "warning") == 6
    assert ids[::2].tolist() == [0, -1, 3, 0]
    assert offsets[::2].tolist() == [0, 4, 4, 4, 4]


def test_repair_agrees_with_fbgemm():
    pytest.importorskip("fbgemm_gpu")
    torch.manual_seed(0)
    rows, ids, offsets = torch.tensor([10, 20, 5]), torch.randint(-3, 22, (600,)), torch.arange(0, 601, 20)
    offsets[[4, 11, 30]] = torch.tensor([3, 260, 590])
    theirs, count = (ids.clone(), offsets.clone()), torch.zeros(1, dtype=torch.int64)
    torch.ops.fbgemm.bounds_check_indices(rows, *theirs, 1, count)
    assert hr.bounds_check_indices(rows, ids, offsets, "ignore") == count
    assert_same_bits((ids, offsets), theirs)


@pytest.mark.parametrize("pooling", ["sum", None])
def test_id_equal_to_the_row_count_never_reads_the_neighbour(pooling):
    emb = filled(hr.Table("a", 4, 4, pooling), hr.SGD(1), others=[hr.Table("b", 4, 4, pooling)])
    before, batch = all_rows(emb), hr.Batch([0, 4, 1, 1], [0, 1, 2, 3, 4])
    grad = np.ones((2, 8) if pooling else (4, 4), np.float32)
    for call in emb.lookup, emb.lookup_features, emb.prefetch, lambda batch: emb.update(batch, grad):
        with pytest.raises(IndexError, match=r"id 4 .* table 'a', which has 4 rows, in sample 1 of feature 'a'"):
            call(batch)
    with pytest.raises(IndexError, match=r"ids\[1\]"):
        emb.write_rows("a", [0, 4], grad[:2, :4])
    assert_same_bits(all_rows(emb), before)


@pytest.mark.parametrize("mode", ["warning", "ignore"])
def test_lenient_modes_treat_a_bad_id_as_no_item(mode, recwarn):
    emb = filled(hr.Table("w", 4, 1, "mean"), hr.SGD(1), bounds_check=mode)
    ids = np.array([1, 4, -9, 3])
    batch = hr.Batch(ids, [0, 4])
    assert emb.lookup(batch).tolist() == [[3]]
    emb.update(batch, np.ones((1, 1), np.float32))
    assert all_rows(emb)[0].ravel().tolist() == [1, 1.5, 3, 3.5]
    assert ids.tolist() == batch.indices.tolist() == [1, 4, -9, 3]
    assert [warning.filename for warning in recwarn] == [__file__] * (mode == "warning")
