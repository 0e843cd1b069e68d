"""The ways out of damage, as docs/recovery.md gives them."""

import os

import numpy as np
import pytest

import hotrow as hr
from tests.store.training import contents, make, train


def damage_rows(path, value):
    """Flips a bit in each stored row of 32 such numbers."""
    row = np.full(32, value, np.float32).tobytes()
    for file in path.glob("*.rows"):
        file.write_bytes(file.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))


def test_repair_lets_training_go_on_past_damaged_rows(tmp_path):
    tables, lost = [hr.Table("users", 3000, 32)], np.arange(2000, 3000, 3)
    emb, expected = make(tmp_path, tables=tables), make(tables=tables)
    values = np.ones((3000, 32), np.float32)
    values[lost] = 7
    emb.write_rows(0, np.arange(3000), values)
    emb.checkpoint()
    assert emb.repair() == expected.repair() == {}
    damage_rows(tmp_path, 7)
    sound = np.setdiff1d(np.arange(3000), lost)
    with pytest.raises(OSError, match=r"damaged; repair\(\)"):
        for seed in range(100):  # until compaction comes to them
            some = np.random.default_rng(seed).choice(sound, 500)
            emb.write_rows(0, some, values[some])
    damaged = emb.repair()
    assert list(damaged) == ["users"]
    assert damaged["users"].tolist() == lost.tolist()
    expected.write_rows(0, sound, values[sound])
    train(emb, 0, 20).close()
    assert contents(make(tmp_path, tables=tables)) == contents(train(expected, 0, 20))


def test_repair_keeps_a_newer_value_from_the_cache(tmp_path):
    emb = make(tmp_path)
    emb.write_rows(0, [1, 2], np.full((2, 32), 7, np.float32))
    emb.checkpoint()
    emb.write_rows(0, [2], np.ones((1, 32), np.float32))
    damage_rows(tmp_path, 7)
    assert emb.repair()["users"].tolist() == [1, 2]
    assert emb.read_rows(0, [1, 2]).tolist() == [make().read_rows(0, [1])[0].tolist(), [1] * 32]


def test_an_earlier_checkpoint_is_within_reach_when_the_last_is_ruined(tmp_path):
    with make(tmp_path / "old") as emb:
        first = train(emb, 0, 3).checkpoint(b"three")
        train(emb, 3, 5).checkpoint(b"five")
    fresh = make(tmp_path / "new")
    assert fresh.restore_from(tmp_path / "old") == b"five"
    os.truncate(max(tmp_path.glob("old/*.rows")), 0)
    for call in lambda: make(tmp_path / "old"), lambda: fresh.restore_from(tmp_path / "old"):
        with pytest.raises(OSError, match="cut short"):
            call()
    assert contents(fresh) == contents(train(make(), 0, 5))
    assert fresh.restore_from(tmp_path / "old", first) == b"three"
    assert contents(fresh) == contents(train(make(), 0, 3))


def test_save_rescues_tables_whose_files_were_deleted_while_open(tmp_path):
    emb = train(make(tmp_path / "live"), 0, 5)
    emb.checkpoint()
    for file in tmp_path.glob("live/*.rows"):
        file.unlink()
    with pytest.raises(FileNotFoundError, match=r"\.rows"), emb:
        try:
            train(emb, 5, 6).checkpoint()
        finally:
            emb.save(tmp_path / "copy")
    assert contents(make(tmp_path / "copy")) == contents(train(make(), 0, 6))
