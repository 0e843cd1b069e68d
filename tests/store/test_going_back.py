"""Looking at an earlier state destroys nothing."""

from functools import partial

import numpy as np
import pytest

import hotrow as hr
from tests.store.counting import BATCH, count, count_at, make, step
from tests.store.support import file_size_limit


def ten_steps(path):
    """With a `state_dict` from after two."""
    emb = step(make(path, hr.nn.Embeddings), 2)
    early = emb.state_dict()
    emb.checkpoint()
    return step(emb, 8), early


def refused_update(emb):
    with pytest.raises(FloatingPointError):
        emb.update(BATCH, np.full((1, 4), np.nan, np.float32))


LOOKS = {
    "look up": lambda emb: emb(BATCH),
    "state_dict": lambda emb: emb.state_dict(),
    "export": lambda emb: emb.quantize("int8", emb.directory / "int8").close(),
    "save": lambda emb: emb.save(emb.directory / "copy"),
    "release": lambda emb: emb.release(emb.checkpoints()[0]),
    "set lr": lambda emb: setattr(emb, "lr", 0.5),
    "refused update": refused_update,
}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("closed_first", [True, False])
def test_the_later_rows_outlast_a_look_at_earlier_ones(tmp_path, look, closed_first):
    emb, early = ten_steps(tmp_path / "tables")
    if closed_first:
        emb.close()
        emb = make(tmp_path / "tables", hr.nn.Embeddings)
    emb.load_state_dict(early)
    emb.directory = tmp_path
    LOOKS[look](emb)
    assert count(emb) == 2
    emb.close()
    assert count_at(tmp_path / "tables") == 10


@pytest.mark.parametrize(("commit", "expected"), [(lambda emb: emb.checkpoint(), 2), (step, 3)])
def test_a_checkpoint_or_a_write_commits_going_back(tmp_path, commit, expected):
    emb, early = ten_steps(tmp_path)
    emb.load_state_dict(early)
    commit(emb)
    emb.close()
    assert count_at(tmp_path) == expected


@pytest.mark.parametrize(("by_id", "expected"), [(False, 2), (True, 10)])
@pytest.mark.parametrize("from_own_path", [False, True])
def test_only_a_restore_without_an_id_undoes_the_steps_since(tmp_path, by_id, expected, from_own_path):
    with make(tmp_path) as emb:
        last = step(emb, 2).checkpoint()
        step(emb, 8)
        (partial(emb.restore_from, tmp_path) if from_own_path else emb.restore)(last if by_id else None)
        assert count(emb) == 2
    assert count_at(tmp_path) == expected


@pytest.mark.parametrize(("closes", "expected"), [(False, 10), (True, 2)])
def test_a_loaded_copy_replaces_the_rows_only_on_closing(tmp_path, closes, expected):
    emb = step(make(tmp_path / "tables"), 2)
    emb.save(tmp_path / "best")
    step(emb, 8).load(tmp_path / "best")
    if closes:
        emb.close()
    del emb
    assert count_at(tmp_path / "tables") == expected


def test_going_back_on_a_full_disk_says_how(tmp_path):
    with make(tmp_path) as emb:
        first = step(emb).checkpoint()
        step(emb).checkpoint()
        with file_size_limit(0):
            with pytest.raises(OSError, match=r"restore\(\) without an id drops them"):
                step(emb).restore(first)
            emb.restore()
            emb.restore(first)
        assert count(emb) == 1


def test_a_refused_restore_commits_nothing(tmp_path):
    with pytest.raises(ValueError, match="no checkpoint 9"), make(tmp_path) as emb:
        step(emb, 2).checkpoint()
        step(emb, 8).restore(9)
    assert count_at(tmp_path) == 2


def test_a_rate_that_no_step_takes_does_not_keep_the_tables_from_opening(tmp_path):
    with make(tmp_path) as emb:
        step(emb).lr = float("nan")
    assert count(hr.Embeddings.open(tmp_path)) == 1
