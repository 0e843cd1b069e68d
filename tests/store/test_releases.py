"""Directories of every format version open whole, and the move from one version to the next is atomic."""

import itertools
import os
import shutil
import signal

import numpy as np
import pytest

import hotrow as hr
from tests.sharded.conftest import ranks_of, two_ranks  # noqa: F401
from tests.store.releases import FIXTURES, SHARDED, write_version2
from tests.store.support import start_child


def files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def assert_is_version2(emb):
    assert (emb.time, emb.checkpoints(), emb.stats().waiting) == (7, [1, 2], {"living": 1})
    assert emb.read_rows("living", range(1, 5)).tolist() == [[0, 0], [0.375] * 2, [0.375] * 2, [0, 0]]
    assert (emb.read_rows("half", [98, 99]).tolist(), emb.contains("brain", [7]).tolist()) == ([[2], [-0.75]], [False])


@pytest.mark.parametrize("kept", [True, False])
def test_version2_opens_and_goes_on(tmp_path, kept):
    shutil.copytree(FIXTURES / ("version2" if kept else "version1"), tmp_path, dirs_exist_ok=True)
    if not kept:
        write_version2(tmp_path)
    with hr.Embeddings.open(tmp_path) as emb:
        assert_is_version2(emb)
        assert emb.advance(9)["living"] == 1
        emb.update(hr.Batch.from_dict({"living": [4]}), {"living": np.ones((1, 2), np.float32)})
        assert emb.contains("living", range(1, 5)).tolist() == [False, False, True, True]
        assert (emb.restore(1), emb.time) == (b"before the step", None)
        assert emb.read_rows("brain", [7]).tolist() == [[0.5, 4, -8]]


@pytest.mark.parametrize("name", ["version1", "version2"])
def test_a_reader_changes_nothing(tmp_path, name):
    shutil.copytree(FIXTURES / name, tmp_path / name)
    before = files(tmp_path / name)
    with hr.Embeddings.open(tmp_path / name, read_only=True) as emb:
        emb.restore(1)
        emb.save(tmp_path / "copy")
    assert files(tmp_path / name) == before


def test_a_kill_at_any_step_of_migrating_leaves_one_version_or_the_other(tmp_path):
    versions = set()
    for fatal in itertools.count():
        shutil.copytree(FIXTURES / "version1", path := tmp_path / str(fatal))

        def migrate(calls=itertools.count(), fatal=fatal, path=path):  # noqa: B008
            os.fsync = lambda _: next(calls) == fatal and os.kill(os.getpid(), signal.SIGKILL)
            write_version2(path)

        killed = os.waitpid(start_child(migrate), 0)[1]
        versions.add(version := (path / "manifest").read_bytes().split()[1])
        if version == b"1":
            write_version2(path)
        assert_is_version2(hr.Embeddings.open(path, read_only=True))
        if not killed:
            break
    assert versions == {b"1", b"2"}


def go_on_sharded(path):
    for tables in None, [hr.Table("large", 10**6, 2), hr.Table("other", 20, 2), *SHARDED], None:
        kind, optimizer = hr.nn.ShardedEmbeddings, hr.Adagrad(1, eps=0)
        with kind(tables, optimizer, path=path) if tables else kind.open(path) as emb:
            assert all(np.allclose(emb.read_rows(table, range(8)), 1.8) for table in SHARDED)
            assert emb.restore() == b"first"
            assert all((emb.read_rows(table, range(8)) == 1).all() for table in SHARDED)
            emb.update(batch := hr.Batch.from_dict({t.name: range(8) for t in emb.tables}), 0 * emb(batch).detach() - 4)


@pytest.mark.parametrize("name", ["version1-sharded", "version2-sharded"])
def test_sharded_directories_open_and_go_on(tmp_path, name, two_ranks):  # noqa: F811
    shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    assert (emb := hr.Embeddings(SHARDED)).restore_from(tmp_path) == b"first"
    assert (emb.export_weights("spread")[:8] == 1).all()
    two_ranks(go_on_sharded, tmp_path)
