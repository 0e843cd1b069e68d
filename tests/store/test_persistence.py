"""Checkpoints, resuming, saving and loading, in every placement, against tables in memory that were never stopped."""

import copy
import dataclasses
import functools
import os
import pickle
import resource
import threading
import tracemalloc
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow import progress
from hotrow.tables import records
from tests.store.support import failing_files, file_size_limit, in_child
from tests.store.training import OPTIMIZER, SMALL_CACHE, TABLES, batch_at, contents, make, train

PLACEMENTS = ["arrays", "host store", "disk"]


def place(placement, path, **options):
    return make(path if placement == "disk" else None, None if placement == "arrays" else SMALL_CACHE, **options)


@functools.cache
def after(steps):
    return contents(train(make(), 0, steps))


def changed(**fields):
    return (dataclasses.replace(TABLES[0], **fields), *TABLES[1:])


def files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_training_resumes_with_the_same_bits(tmp_path, placement):
    emb = train(place(placement, tmp_path), 0, 5)
    first = emb.checkpoint(b"five", keep=True)
    for step in range(5, 35, 10):
        train(emb, step, step + 10).checkpoint(bytearray(b"%d" % (step + 10)))
    assert emb.checkpoints() == [first, first + 2, first + 3]
    train(emb, 35, 37)
    assert (emb.restore(), contents(emb)) == (b"35", after(35))
    assert (emb.restore(first), contents(emb)) == (b"five", after(5))
    assert contents(train(emb, 5, 35)) == after(35)
    emb.release(first)
    for call in emb.restore, emb.release:
        with pytest.raises(ValueError, match=f"no checkpoint {first}"):
            call(first)
    assert contents(emb) == after(35)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_refused_calls_change_nothing(tmp_path, placement):
    emb = train(place(placement, tmp_path), 0, 5)
    with pytest.raises(ValueError, match="no checkpoint"):
        emb.restore()
    with pytest.raises(TypeError, match="extra must be bytes"):
        emb.checkpoint({"step": 5})
    with pytest.raises(FileNotFoundError):
        emb.load(tmp_path / "nothing")
    assert (emb.checkpoints(), contents(emb)) == ([], after(5))
    emb.checkpoint(b"")
    assert emb.restore() == b""


def test_checkpoints_of_arrays_stay_out_of_copies():
    emb = train(make(), 0, 5)
    emb.checkpoint()
    twin = copy.deepcopy(emb)
    assert (twin.checkpoints(), contents(twin)) == ([], after(5))


@pytest.mark.parametrize("placement", PLACEMENTS[:2])
def test_releasing_the_last_checkpoint_gives_its_memory_back(placement):
    emb = train(place(placement, None), 0, 20)
    only = emb.checkpoint()
    train(emb, 20, 60)
    before = emb._storage.store.stats().bytes_held
    emb.release(only)
    assert emb._storage.store.stats().bytes_held <= (0 if placement == "arrays" else before - 3000 * 32)
    emb.checkpoint()
    train(emb, 60, 61).restore()
    assert contents(emb) == after(60)


def test_closing_keeps_the_rows_and_the_checkpoint_apart(tmp_path):
    with make(tmp_path / "a" / "b") as emb:
        train(emb, 0, 5).checkpoint(b"five")
        train(emb, 5, 8).lr = 0.25
    emb.close()
    for call in emb.checkpoint, emb.restore, emb.checkpoints, lambda: emb.read_rows(0, [1]):
        with pytest.raises(ValueError, match="closed"):
            call()
    with hr.Embeddings.open(tmp_path / "a" / "b", cache_bytes=SMALL_CACHE) as emb:
        assert (emb.tables, emb.lr, contents(emb)) == (TABLES, 0.25, after(8))
        assert (emb.restore(), contents(emb)) == (b"five", after(5))
    assert contents(train(make(tmp_path / "a" / "b"), 8, 35)) == after(35)


def test_an_exception_in_a_with_block_leaves_the_last_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError), make(tmp_path) as emb:
        train(emb, 0, 5).checkpoint()
        train(emb, 5, 8)
        raise ZeroDivisionError
    assert contents(make(tmp_path)) == after(5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tables": changed(dim=16)}, "dim of table 'users' is 32, not 16"),
        ({"tables": changed(rows=2999)}, "rows of table 'users' is 3000, not 2999"),
        ({"tables": changed(init_range=1)}, "init_range"),
        ({"tables": changed(name="people")}, "a table 'users' too"),
        ({"tables": TABLES[:2]}, "a table 'frozen' too"),
        ({"optimizer": hr.SGD(0.1)}, "is Adam, not SGD"),
        ({"seed": 1}, "seed is 0, not 1"),
    ],
)
def test_other_tables_are_refused(tmp_path, options, cause):
    train(make(tmp_path), 0, 2).close()
    before = files(tmp_path)
    with pytest.raises(ValueError, match=cause):
        make(tmp_path, **options)
    assert files(tmp_path) == before
    assert make(tmp_path, optimizer=hr.Adam(0.5, eps=1e-3)).lr == 0.5


def test_bad_arguments_make_no_directory(tmp_path):
    with pytest.raises(ValueError, match="cache_bytes"):
        make(tmp_path / "new", cache_bytes=-1)
    for call in lambda: make(tmp_path / "new", read_only=True), lambda: hr.Embeddings.open(tmp_path / "new"):
        with pytest.raises(FileNotFoundError, match="new"):
            call()
    assert not os.listdir(tmp_path)


def test_a_copy_of_a_reader_sees_the_same_rows(tmp_path):
    writer = train(make(tmp_path), 0, 5)
    writer.checkpoint()
    reader = make(tmp_path, read_only=True)
    train(writer, 5, 8).checkpoint()
    assert contents(copy.deepcopy(reader)) == contents(pickle.loads(pickle.dumps(reader))) == after(5)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(writer)


def test_readers_cannot_write(tmp_path):
    train(make(tmp_path), 0, 5).checkpoint()
    before = files(tmp_path)
    with hr.Embeddings.open(tmp_path, read_only=True, cache_bytes=SMALL_CACHE) as emb:
        for call in emb.checkpoint, lambda: emb.release(1), lambda: emb.load(tmp_path), lambda: train(emb, 0, 1):
            with pytest.raises(RuntimeError, match="read-only"):
                call()
        assert contents(emb) == after(5)
    assert files(tmp_path) == before


@pytest.mark.parametrize("source", PLACEMENTS)
@pytest.mark.parametrize("target", PLACEMENTS)
def test_a_copy_loads_into_any_placement(tmp_path, source, target):
    emb = train(place(source, tmp_path / "source"), 0, 5)
    emb.save(tmp_path / "copy")
    assert contents(train(emb, 5, 8)) == after(8)
    loaded = train(place(target, tmp_path / "target", seed=9), 20, 24)
    loaded.load(tmp_path / "copy")
    assert contents(loaded) == after(5)
    assert contents(train(loaded, 5, 8)) == after(8)
    if target == "disk":
        loaded.close()
        assert contents(place(target, tmp_path / "target", seed=9)) == after(8)
    assert contents(hr.Embeddings.open(tmp_path / "copy", cache_bytes=SMALL_CACHE)) == after(5)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_training_directory_loads_too(tmp_path, placement):
    train(make(tmp_path / "source"), 0, 35).close()
    emb = place(placement, tmp_path / "target")
    emb.load(tmp_path / "source")
    assert contents(emb) == after(35)


def test_optimizer_state_is_dropped_only_where_nothing_trains(tmp_path):
    trained = train(make(), 0, 5)
    trained.save(tmp_path / "trained")
    with pytest.raises(ValueError, match="is Adam, not Adagrad"):
        make(optimizer=hr.Adagrad(0.1)).load(tmp_path / "trained")
    serving = make(optimizer=None)
    serving.load(tmp_path / "trained")
    serving.save(tmp_path / "weights")
    tuned = make(optimizer=OPTIMIZER)
    tuned.load(tmp_path / "weights")
    for emb in serving, tuned:
        assert all(np.array_equal(emb.export_weights(table), trained.export_weights(table)) for table in TABLES)
    assert tuned._storage.steps.tolist() == [0, 0, 0]
    assert not tuned._storage.reader()(0, np.arange(3000))[:, 128:].any()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_damaged_copy_changes_nothing(tmp_path, placement):
    train(make(), 0, 35).save(tmp_path / "copy")
    segment = sorted((tmp_path / "copy").glob("*.rows"))[-1]
    with segment.open("r+b") as file:
        file.write(b"damage")
    emb = train(place(placement, tmp_path / "target"), 0, 5)
    with pytest.raises(OSError, match=segment.name):
        emb.load(tmp_path / "copy")
    assert contents(emb) == after(5)


def test_save_replaces_only_a_copy_and_only_when_it_succeeds(tmp_path):
    emb = train(make(), 0, 5)
    train(make(tmp_path / "live"), 0, 2).close()
    with pytest.raises(FileExistsError, match="not just a saved copy"):
        emb.save(tmp_path / "live")
    with file_size_limit(100_000), pytest.raises(OSError):
        emb.save(tmp_path / "copy")
    with pytest.raises(OSError, match="never finished"):
        emb.load(tmp_path / "copy")
    emb.save(tmp_path / "copy")
    train(emb, 5, 8)
    with file_size_limit(100_000), pytest.raises(OSError):
        emb.save(tmp_path / "copy")
    assert contents(make(tmp_path / "copy", read_only=True)) == after(5)
    emb.save(tmp_path / "copy")
    assert contents(make(tmp_path / "copy", read_only=True)) == after(8)


def test_hashed_tables_save_only_their_written_rows(tmp_path):
    tables, ids = [hr.Table("hashed", 2**60, 4)], [7, 2**48, 2**60 - 1]
    emb = make(tmp_path / "source", tables=tables, seed=3)
    emb.write_rows("hashed", ids[1:], np.ones((2, 4), np.float32))
    emb.save(tmp_path / "copy")
    loaded = make(cache_bytes=1000, tables=tables)
    loaded.load(tmp_path / "copy")
    assert np.array_equal(loaded.read_rows("hashed", ids), emb.read_rows("hashed", ids))
    assert sum(map(len, files(tmp_path / "copy").values())) < 8192


def test_saving_and_loading_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "CHUNK_BYTES", 1 << 20)
    emb = make(tables=[hr.Table("large", 250_000, 64)], optimizer=None)
    tracemalloc.start()
    emb.save(tmp_path)
    emb.load(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 250_000 * 256 / 8


def test_progress_shows_only_when_long(tmp_path, monkeypatch, capsys):
    emb = make()
    emb.save(tmp_path)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "PATIENCE", 0)
    reported, line, leave = threading.Event(), progress.Progress._line, progress.Progress.__exit__
    monkeypatch.setattr(progress.Progress, "_line", lambda self: (reported.set(), line(self))[1])
    monkeypatch.setattr(progress.Progress, "__exit__", lambda self, *_: (reported.wait(10), leave(self))[1])
    emb.save(tmp_path)
    assert f"saving to {tmp_path}: 100%" in capsys.readouterr().err


def test_a_full_disk_keeps_dirty_rows_and_the_checkpoint(tmp_path):
    emb = train(make(tmp_path), 0, 5)
    emb.checkpoint()
    done = 5
    with file_size_limit(0):
        with pytest.raises(OSError, match=r"\.rows"):
            while done < 35:
                train(emb, done, done + 1)
                done += 1
        for call in emb.checkpoint, emb.close:
            with pytest.raises(OSError):
                call()
        assert contents(make(tmp_path, read_only=True)) == after(5)
    train(emb, done, 35).close()
    assert contents(make(tmp_path)) == after(35)


def test_an_error_in_the_background_is_raised(tmp_path):
    emb = train(make(tmp_path), 0, 5)
    emb.checkpoint()
    emb.restore()
    batch = hr.Batch.from_dict({"users": list(range(100)), "products": [0] * 100, "frozen": [0] * 100})
    with failing_files(tmp_path), pytest.raises(OSError, match=r"\.rows"):
        emb.prefetch(batch)
        emb.lookup(batch)
    assert contents(train(emb, 5, 8)) == after(8)


def test_a_forked_child_that_closes_the_tables_harms_nothing(tmp_path):
    emb = train(make(tmp_path), 0, 5)

    def meddle():
        for call in emb.checkpoint, emb.restore, lambda: emb.load(tmp_path):
            with pytest.raises(RuntimeError, match="forked child"):
                call()
        emb.close()

    in_child(meddle)
    assert contents(make(tmp_path, read_only=True)) == after(0)
    train(emb, 5, 8).close()
    assert contents(make(tmp_path)) == after(8)


def test_a_state_dict_outlives_training_and_compaction(tmp_path):
    def train_module(module, start, end):
        for step in range(start, end):
            module(batch_at(step)).square().sum().backward()
            module.optimizer.step()
            module.optimizer.zero_grad()
        return [module.export_weights(table).tobytes() for table in TABLES]

    with hr.nn.Embeddings(TABLES, OPTIMIZER, path=tmp_path / "tables", cache_bytes=SMALL_CACHE) as module:
        first = train_module(module, 0, 10)
        torch.save(module.state_dict(), tmp_path / "epoch1.pt")
        second = train_module(module, 10, 20)
        for epoch in range(2, 5):
            train_module(module, 30 * epoch, 30 * epoch + 30)
            module.checkpoint()
    with hr.nn.Embeddings.open(tmp_path / "tables", cache_bytes=SMALL_CACHE) as module:
        module.load_state_dict(torch.load(tmp_path / "epoch1.pt"))
        assert (train_module(module, 0, 0), train_module(module, 10, 20)) == (first, second)


def test_many_stores_raise_the_soft_limit_on_open_files(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 10, limits[1]))
    try:
        with ExitStack() as stack:
            stores = [stack.enter_context(train(make(tmp_path / str(n), SMALL_CACHE), 0, 2)) for n in range(8)]
            assert all(contents(each) == after(2) for each in stores)
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(8 * 260, limits[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
