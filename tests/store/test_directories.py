"""Directories as people really keep them: linked into backups, mounted twice, full, and named from a shell."""

import fcntl
import os
import shutil
import stat
import subprocess

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.store import Store
from tests.store import training
from tests.store.counting import TABLE, count, count_at, make, step
from tests.store.support import failing_writes


def link_copy(source, target):
    subprocess.run(["cp", "-al", source, target], check=True)


@pytest.mark.parametrize("still_open", [True, False])
def test_a_copy_of_hard_links_is_a_directory_of_its_own(tmp_path, still_open):
    emb = make(tmp_path / "original")
    step(emb).checkpoint()
    link_copy(tmp_path / "original", tmp_path / "copy")
    step(emb).checkpoint()
    if not still_open:
        emb.close()
    make(tmp_path / "copy").close()
    assert (count_at(tmp_path / "original"), count_at(tmp_path / "copy")) == (2, 1)
    step(make(tmp_path / "copy"), 5).close()
    assert (count_at(tmp_path / "original"), count_at(tmp_path / "copy")) == (2, 6)


def test_no_file_is_written_in_place(tmp_path):
    backups = {}

    def back_up():
        link_copy(tmp_path / "tables", backup := tmp_path / str(len(backups)))
        backups[backup] = {file.name: file.read_bytes() for file in backup.iterdir()}

    for _ in range(2):
        with make(tmp_path / "tables") as emb:
            for _ in range(3):
                back_up()
                made = step(emb).checkpoint(b"extra")
            back_up()
            emb.release(made)
    assert backups == {backup: {file.name: file.read_bytes() for file in backup.iterdir()} for backup in backups}


@pytest.mark.parametrize("linked", [False, True])
def test_a_writer_on_another_mount_is_refused(tmp_path, monkeypatch, linked):
    """Another host sees the locks on regular files only."""
    emb, flock = step(make(tmp_path / "tables")), fcntl.flock
    if linked:
        link_copy(tmp_path / "tables", tmp_path / "backup")
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", lambda fd, how: stat.S_ISDIR(os.fstat(fd).st_mode) or flock(fd, how))
        patch.setattr(os, "uname", lambda: os.uname_result(["Linux", "another host", "", "", ""]))
        with pytest.raises(OSError, match="already open for writing"):
            make(tmp_path / "tables")
    emb.close()
    assert count_at(tmp_path / "tables") == 1


def test_every_way_out_works_while_the_tables_disk_is_full(tmp_path):
    emb, twin = training.make(tmp_path / "tables"), training.make()
    for each in emb, twin:
        training.train(each, 0, 10).checkpoint()
        training.train(each, 10, 20)
    with failing_writes(tmp_path / "tables"):
        with pytest.raises(OSError):
            emb.checkpoint()
        emb.save(tmp_path / "copy")
        emb.export_safetensors(tmp_path / "all")
        emb.export_safetensors(tmp_path / "written", written_only=True)
        quantized = emb.quantize("int8")
    assert training.contents(training.make(tmp_path / "copy")) == training.contents(twin)
    assert training.contents(quantized) == training.contents(twin.quantize("int8"))
    for name in "all", "written":
        (imported := training.make()).import_safetensors(tmp_path / name)
        assert all(np.array_equal(imported.export_weights(n), twin.export_weights(n)) for n in range(3))
    emb.close()
    assert training.contents(training.make(tmp_path / "tables")) == training.contents(twin)


def small():
    return hr.Embeddings([hr.Table("t", 9, 4)])


CALLS = {
    "path": lambda name: make(name).close(),
    "from_torch": lambda name: hr.nn.Embeddings.from_torch(torch.nn.Embedding(9, 4), path=name).close(),
    "save": lambda name: small().save(name),
    "quantize": lambda name: small().quantize("int8", name).close(),
    "export_safetensors": lambda name: small().export_safetensors(name),
}
READERS = {
    "open": ("save", hr.Embeddings.open),
    "load": ("save", lambda name: small().load(name)),
    "import_safetensors": ("export_safetensors", lambda name: small().import_safetensors(name)),
}


@pytest.mark.parametrize("name", [*CALLS, *READERS])
def test_a_tilde_is_the_home_folder_and_a_url_or_nothing_is_refused(tmp_path, monkeypatch, name):
    for folder in "home", "here":
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")
    writer, call = READERS.get(name, (None, CALLS.get(name)))
    if writer:
        CALLS[writer](tmp_path / "home/t")
    call("~/t")
    for url in "s3://b/t", type(tmp_path)("gs://b/t"):
        with pytest.raises(ValueError, match="is a URL"):
            call(url)
    with pytest.raises(ValueError, match="the path is empty"):
        call("")
    assert (os.listdir(tmp_path / "home"), os.listdir()) == (["t"], [])


def test_an_export_to_a_file_system_that_reports_no_size(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result([4096, 4096, *[0] * 7, 255]))
    assert shutil.disk_usage(tmp_path).free == 0
    small().export_safetensors(tmp_path / "file")
    (other := hr.Embeddings(small().tables, seed=1)).import_safetensors(tmp_path / "file")
    assert np.array_equal(other.export_weights("t"), small().export_weights("t"))


def test_the_advice_for_another_optimizer_works_on_hashed_tables(tmp_path):
    step(hr.Embeddings([TABLE], hr.Adagrad(3), path=tmp_path / "old")).close()
    with pytest.raises(ValueError, match=r"load\(old_path, tables="):
        hr.Embeddings([TABLE], hr.Adam(1), path=tmp_path / "old")
    with hr.Embeddings([TABLE], hr.Adam(1), path=tmp_path / "new") as emb:
        with pytest.raises(ValueError, match=r"load\(path, tables="):
            emb.load(tmp_path / "old")
        emb.load(tmp_path / "old", tables=["t"])
        assert count(step(emb)) == pytest.approx(4)


def test_copying_many_tables_takes_a_few_chunks_for_each(tmp_path):
    """A cache writes the rows of all tables interleaved."""
    tables = [hr.Table(str(number), 20, 2) for number in range(3000)]
    with hr.Embeddings(tables, hr.SGD(1), path=tmp_path) as emb:
        batch = hr.Batch(np.tile(np.arange(20), 3000), np.arange(3001) * 20)
        emb.update(batch, np.ones((1, 6000), np.float32))
    with Store.open(tmp_path, read_only=True) as store:
        sizes = [len(chunk.ids) for chunk in store.scan()]
    assert sizes == [20] * 3000
