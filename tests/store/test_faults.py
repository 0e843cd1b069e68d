"""Damage, full disks, I/O errors, interruptions, locks and forks."""

import errno
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from hotrow.store import Store
from tests.store.support import (
    assert_holds,
    churn,
    directory_bytes,
    failing_files,
    file_size_limit,
    in_child,
    page_cache_limit,
    small_store,
    write_random,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def filled(tmp_path, rng):
    """A store with one checkpoint, and what it holds."""
    with small_store(tmp_path) as store:
        churn(store, model := {}, rng)
        store.checkpoint({}, b"extra")
        yield store, model


def flip(file, position, bit=0):
    data = bytearray(file.read_bytes())
    data[position] ^= 1 << bit
    file.write_bytes(data)


def open_and_read(path, model):
    with Store.open(path, read_only=True) as store:
        store.restore()
        assert_holds(store, model)


def test_every_flipped_bit_is_reported_with_its_file(tmp_path, rng):
    model = {(table, id): rng.bytes(size) for table, size in enumerate([40, 3]) for id in range(20)}
    with Store(tmp_path, [40, 3]) as store:
        for (table, id), record in model.items():
            store.append(table, np.array([id]), np.frombuffer(record, np.uint8)[None])
        store.checkpoint({}, b"extra")
    assert len(list(tmp_path.iterdir())) == 3
    for file in tmp_path.iterdir():
        size = file.stat().st_size
        for position in sorted({*range(0, size, 7), *range(max(size - 40, 0), size), *range(min(size, 30))}):
            flip(file, position, position % 8)
            with pytest.raises(OSError) as caught:
                open_and_read(tmp_path, model)
            assert caught.value.filename == str(file)
            flip(file, position, position % 8)
    open_and_read(tmp_path, model)


@pytest.mark.parametrize("name", ["*.rows", "*.extra", "manifest"])
@pytest.mark.parametrize("harm", ["missing", "empty", "cut", "extended", "zeroed"])
def test_a_harmed_file_is_named_and_nothing_is_deleted(filled, tmp_path, name, harm):
    store, _ = filled
    store.close()
    file = max(tmp_path.glob(name))
    data = file.read_bytes()
    if harm == "missing":
        file.unlink()
    else:
        changed = {"empty": b"", "cut": data[:-1], "extended": data + bytes(4096), "zeroed": bytes(len(data))}
        file.write_bytes(changed[harm])
    before = sorted(tmp_path.iterdir())
    with pytest.raises(OSError) as caught, small_store(tmp_path) as store:
        store.restore()
    assert caught.value.filename == str(file)
    assert sorted(tmp_path.iterdir()) == before


def test_a_segment_of_another_store_is_refused(tmp_path):
    for name, id in ("a", 1), ("b", 2):
        with Store(tmp_path / name, [8]) as store:
            store.append(0, np.array([id]), np.zeros((1, 8), np.uint8))
            store.commit({})
    (tmp_path / "b/00000001.rows").replace(tmp_path / "a/00000001.rows")
    with pytest.raises(OSError, match=r"keys are damaged.*00000001\.rows"):
        Store.open(tmp_path / "a")


@pytest.mark.parametrize("direct", [True, False])
def test_a_segment_cut_short_while_open(filled, tmp_path, direct):
    _, model = filled
    with page_cache_limit(0), small_store(tmp_path, read_only=True, direct=direct) as reader:
        file = max(tmp_path.glob("*.rows"))
        os.truncate(file, 0)
        with pytest.raises(OSError, match=f"cut short.*{file.name}"):
            assert_holds(reader, model)


def test_compaction_reports_damage_instead_of_copying_it(tmp_path):
    with small_store(tmp_path, [100]) as store:
        store.append(0, np.arange(500), np.zeros((500, 100), np.uint8))
        store.commit({})
        flip(tmp_path / "00000001.rows", 5)
        with pytest.raises(OSError, match=r"row in the segment is damaged.*00000001\.rows"):
            for round in range(100):  # keeps a few live rows in every later segment
                store.append(0, np.r_[1:400, 1000 + 3 * round : 1003 + 3 * round], np.ones((402, 100), np.uint8))
                store.append(0, np.random.default_rng(round).integers(1, 500, 99), np.ones((99, 100), np.uint8))
        store.append(0, np.array([0]), np.ones((1, 100), np.uint8))  # a new value heals the row
        assert all(records.shape[1] == 100 for _, _, records, _ in store.scan())


def test_a_newer_format_is_refused(filled, tmp_path):
    manifest = tmp_path / "manifest"
    manifest.write_bytes(b"hotrow-store 3 anything at all\n\xff")
    with pytest.raises(OSError, match=r"format version 3.*manifest"):
        Store.open(tmp_path, read_only=True)


def test_a_refused_restore_changes_nothing(filled, tmp_path, rng):
    store, model = filled
    oldest = min(tmp_path.glob("*.rows"))
    churn(store, model, rng, rounds=100)
    flip(oldest, -40)
    with pytest.raises(OSError, match=oldest.name):
        store.restore(prepare=pytest.fail)
    assert_holds(store, model)


def test_a_directory_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileNotFoundError, match=r"no hotrow tables.*need an empty one"):
        small_store(tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize("limit", [0, 4096, 8192])
def test_a_full_disk_loses_nothing(filled, tmp_path, rng, limit):
    store, checkpointed = filled
    model, records = dict(checkpointed), rng.integers(256, size=(300, 516), dtype=np.uint8)
    with file_size_limit(limit):
        for _ in range(3):
            with pytest.raises(OSError, match=r"\.rows"):
                store.append(2, np.arange(300), records)
            with pytest.raises(OSError):
                store.checkpoint({})
        open_and_read(tmp_path, checkpointed)
    store.append(2, np.arange(300), records)
    model.update(((2, id), record.tobytes()) for id, record in enumerate(records))
    store.checkpoint({})
    open_and_read(tmp_path, model)


def test_an_extra_that_does_not_fit_takes_no_room(filled, tmp_path):
    store, model = filled
    before = sorted(tmp_path.iterdir())
    with file_size_limit(50_000), pytest.raises(OSError, match=r"\.extra"):
        store.checkpoint({}, bytes(100_000))
    assert (sorted(tmp_path.iterdir()), store.restore()) == (before, b"extra")
    open_and_read(tmp_path, model)


def test_io_errors_are_raised_and_pass(filled, tmp_path, rng):
    store, model = filled
    write_random(store, model, rng, count=1)
    with failing_files(tmp_path):
        with pytest.raises(OSError, match=r"\.rows"):
            assert_holds(store, model)
        with pytest.raises(OSError, match=r"No space left.*\.rows"):
            store.checkpoint({})
    store.checkpoint({})
    open_and_read(tmp_path, model)


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=type)
@pytest.mark.parametrize("failing_call", range(5))
def test_a_checkpoint_that_fails_at_any_sync(filled, tmp_path, rng, monkeypatch, error, failing_call):
    store, before = filled
    write_random(store, after := dict(before), rng, count=3)
    calls = iter(range(100))

    def fsync(fd):
        if next(calls) == failing_call:
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(type(error)):
        store.checkpoint({}, b"second")
    if failing_call == 0 and isinstance(error, OSError):  # the kernel has dropped the pages that it could not write
        with pytest.raises(OSError, match="rows were lost"):
            store.checkpoint({})
    churn(store, {}, rng, rounds=60)
    with Store.open(tmp_path, read_only=True) as reader:
        assert_holds(reader, before if reader.restore() == b"extra" else after)
    assert store.restore() == b"extra"
    store.checkpoint({})
    open_and_read(tmp_path, before)


def test_one_writer_at_a_time(filled, tmp_path):
    store, _ = filled
    for file in tmp_path.iterdir():
        file.read_bytes()  # closing any descriptor of a file would end a POSIX lock on it
    with pytest.raises(OSError, match="already open for writing"):
        Store.open(tmp_path)
    store.close()
    Store.open(tmp_path)  # dropped without closing
    Store.open(tmp_path).close()


def test_a_reader_keeps_its_checkpoint(filled, tmp_path, rng):
    store, first = filled
    with Store.open(tmp_path, read_only=True) as reader:
        files, model = set(tmp_path.glob("*.rows")), dict(first)
        for _ in range(4):
            churn(store, model, rng, rounds=60)
            store.checkpoint({}, b"later")
        assert not files & set(tmp_path.iterdir())
        assert_holds(reader, first)
        with pytest.raises(RuntimeError, match="read-only"):
            write_random(reader, {}, rng)
        assert reader.restore() == b"later"
        assert_holds(reader, model)


def test_a_reader_that_loses_the_race_with_a_sweep_tries_again(filled, tmp_path, rng):
    store, model = filled

    def move_on(_):
        for _ in range(3):
            churn(store, model, rng, rounds=60)
            store.checkpoint({})

    with Store(tmp_path, None, read_only=True, check=move_on) as reader:
        assert_holds(reader, model)


def test_a_forked_child_cannot_touch_its_parents_store(filled, tmp_path, rng):
    store, model = filled
    write_random(store, model, rng)

    def meddle():
        for call in lambda: write_random(store, {}, rng), lambda: store.checkpoint({}), store.restore:
            with pytest.raises(RuntimeError, match="forked child"):
                call()
        assert not any(str(tmp_path) in os.path.realpath(fd) for fd in Path("/proc/self/fd").glob("*"))
        store.close()
        with pytest.raises(OSError, match="already open for writing"):
            Store.open(tmp_path)

    in_child(meddle)
    store.checkpoint({})
    open_and_read(tmp_path, model)


@pytest.mark.parametrize("kind", ["read-only", "host memory"])
def test_a_forked_child_can_read_what_it_cannot_harm(filled, tmp_path, rng, kind):
    _, model = filled
    store = Store.open(tmp_path, read_only=True) if kind == "read-only" else small_store(None)
    if kind == "host memory":
        churn(store, model := {}, rng)
    assert_holds(store, model)
    in_child(lambda: assert_holds(store, model))
    assert_holds(store, model)


def test_the_lock_dies_with_the_writer_though_its_child_lives(tmp_path):
    parent_end, child_end = os.pipe()

    def write_and_die():
        store = small_store(tmp_path)
        if os.fork() == 0:
            os.close(child_end)
            os.read(parent_end, 1)  # until the test ends
            os._exit(0)
        store.checkpoint({}, b"made")
        os.kill(os.getpid(), signal.SIGKILL)

    try:
        in_child(write_and_die, status=-signal.SIGKILL)
        with Store.open(tmp_path) as store:
            assert store.restore() == b"made"
    finally:
        os.close(child_end)
        os.close(parent_end)


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: os.truncate(file, 4096)], ids=["deleted", "cut"])
def test_no_commit_is_built_on_a_file_that_was_harmed_while_open(filled, tmp_path, harm):
    store, _ = filled
    harm(file := max(tmp_path.glob("*.rows"), key=os.path.getsize))
    for call in store.checkpoint, store.commit:
        with pytest.raises(OSError) as caught:
            call({})
        assert caught.value.filename == str(file)


@pytest.mark.parametrize("reopened", [False, True])
def test_releasing_needs_no_free_space(filled, tmp_path, rng, monkeypatch, reopened):
    store, model = filled
    churn(store, model, rng)
    store.checkpoint({})
    if reopened:
        store.close()
        store = Store.open(tmp_path)
    before, open_file = directory_bytes(tmp_path), os.open

    def open_on_a_full_disk(name, flags, *arguments, **options):
        if flags & os.O_CREAT and directory_bytes(tmp_path) >= before:
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_file(name, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", open_on_a_full_disk)
    store.release(1)
    assert directory_bytes(tmp_path) < before
    open_and_read(tmp_path, model)


def test_a_path_means_what_it_does_to_the_system(tmp_path, monkeypatch):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/inner")
    monkeypatch.chdir(tmp_path)
    with small_store("link/../a b\n%s") as store:
        monkeypatch.chdir(tmp_path / "link")
        store.checkpoint({}, b"made")
    assert Store.open(tmp_path / "real/a b\n%s").restore() == b"made"
