"""Whatever happens to the objects or to either process, a replica has a published version."""

import dataclasses
import errno
import os
import shutil
import signal
import struct
import threading
import time
from contextlib import suppress
from functools import partial
from unittest import mock

import numpy as np
import pytest

import hotrow as hr
from hotrow.cpu.store.checksum import crc32c
from hotrow.tables.io.publishing import versions
from hotrow.tables.io.publishing.sites import Folder
from tests.publishing.support import assert_at, change, digest, make, publish, train
from tests.store.support import start_child


def spoiled(data, how, rng):
    at = rng.integers(len(data))
    return {"missing": None, "cut": data[:at], "flipped": data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]}[how]


@pytest.mark.parametrize("on_disk", [False, True])
def test_spoiled_objects_are_reported_and_never_served(on_disk, tmp_path):
    rng, emb, place, reported = np.random.default_rng(0), make("disk", tmp_path), tmp_path / "place", 0
    publish(emb, tmp_path)
    replica = hr.Embeddings.follow(place, path=tmp_path / "copy" if on_disk else None)
    for _ in range(60):
        train(emb, rng)
        change(emb, rng)
        version, before = publish(emb, tmp_path), replica.version
        files = sorted(place.glob(f"*/{version:012}*" if rng.random() < 0.7 else "*/*"))
        with suppress(FileNotFoundError):  # of a merge that is at work
            data = (file := files[rng.integers(len(files))]).read_bytes()
            file.unlink()
            if data and (left := spoiled(data, rng.choice(["missing", "cut", "flipped"]), rng)) is not None:
                file.write_bytes(left)
        try:
            replica.refresh()
        except OSError as error:
            assert error.errno in (errno.ENOENT, errno.EBADMSG)
            assert replica.version == before
            reported += 1
        assert replica.version >= before
        assert_at(replica, replica.version)
        if rng.random() < 0.5:  # it was only late
            file.write_bytes(data)
    assert reported > 10
    version = publish(emb, tmp_path, full=True)
    replica.refresh()
    assert_at(replica, version)


def test_a_replica_on_disk_starts_without_the_place_and_catches_up(tmp_path):
    emb, place = make("disk", tmp_path), tmp_path / "place"
    publish(emb, tmp_path)
    hr.Embeddings.follow(place, path=tmp_path / "copy").close()
    train(emb, np.random.default_rng(0))
    publish(emb, tmp_path)
    place.rename(tmp_path / "away")
    with pytest.warns(UserWarning, match="cannot be had"):
        replica = hr.Embeddings.follow(place, path=tmp_path / "copy")
    with pytest.raises(FileNotFoundError, match="nothing is published"):
        replica.refresh()
    assert_at(replica, 1)
    (tmp_path / "away").rename(place)
    assert replica.refresh()
    assert_at(replica, 2)
    shutil.rmtree(place)
    assert publish(emb, tmp_path) == 3
    assert replica.refresh()
    assert_at(replica, 3)


def test_a_restarted_replica_deletes_the_copy_that_it_was_replacing(tmp_path):
    emb, place, path = make("arrays", tmp_path), tmp_path / "place", tmp_path / "copy"
    publish(emb, tmp_path)
    hr.Embeddings.follow(place, path=path).close()
    publish(emb, tmp_path, full=True)
    with mock.patch.object(shutil, "rmtree"):  # as if it were killed just before
        hr.Embeddings.follow(place, path=path).close()
    with hr.Embeddings.follow(place, path=path) as replica:
        assert_at(replica, 2)
    assert [each.name[:17] for each in path.glob("copy-*")] == ["copy-000000000002"]


def test_a_publish_that_fails_loses_no_change(tmp_path, monkeypatch):
    emb, rng, write = make("disk", tmp_path), np.random.default_rng(0), Folder.write
    publish(emb, tmp_path)
    replica = hr.Embeddings.follow(tmp_path / "place")
    for failing, written, full in np.ndindex(3, 2, 2):
        calls = iter(range(9))

        def flaky(*arguments, calls=calls, failing=failing, written=written):
            fails = next(calls, None) == failing
            if written or not fails:
                write(*arguments)
            if fails:
                raise OSError(errno.EIO, "down")

        train(emb, rng)
        with monkeypatch.context() as patch, suppress(OSError):
            patch.setattr(Folder, "write", flaky)
            publish(emb, tmp_path, full=bool(full))
        replica.refresh()
        assert_at(replica, replica.version)
        train(emb, rng)
        version = publish(emb, tmp_path)
        replica.refresh()
        assert_at(replica, version)


def test_the_number_of_a_lost_version_is_not_used_again(tmp_path):
    emb, rng = make("disk", tmp_path), np.random.default_rng(0)
    for _ in range(2):
        train(emb, rng)
        publish(emb, tmp_path)
    emb.checkpoint()
    replica = hr.Embeddings.follow(tmp_path / "place")
    (tmp_path / "place/versions/000000000002").unlink()
    train(emb, rng)
    assert publish(emb, tmp_path) == 3
    emb.restore()
    assert publish(emb, tmp_path) == 4
    replica.refresh()
    assert_at(replica, 4)


def test_a_write_that_arrives_late_is_the_trainers_own(tmp_path, monkeypatch):
    emb, write, delayed = make("disk", tmp_path), Folder.write, []
    publish(emb, tmp_path)

    def time_out(place, group, *arguments):
        if group == "versions":
            delayed.append(partial(write, place, group, *arguments))
            raise TimeoutError(errno.ETIMEDOUT, "timed out")
        write(place, group, *arguments)

    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(Folder, "write", time_out)
            publish(emb, tmp_path)
    delayed[0]()
    assert publish(emb, tmp_path) == 4
    assert_at(hr.Embeddings.follow(tmp_path / "place"), 4)


@pytest.mark.parametrize("full", [False, True])
def test_a_slow_replica_starts_unless_full_versions_overtake_it(full, tmp_path, monkeypatch):
    emb, rng, place, read = make("arrays", tmp_path), np.random.default_rng(0), tmp_path / "place", Folder.read
    emb.import_weights("wide", rng.standard_normal((600, 24), np.float32))
    for _ in range(3):
        train(emb, rng, 1)
        emb.publish(place, digest(emb))

    def slowly(self, group, name, size):
        if size > 50_000 and threading.current_thread() is threading.main_thread():
            for _ in range(1 if full else 40):
                train(emb, rng, 1)
                emb.publish(place, digest(emb), full=full)
        return read(self, group, name, size)

    monkeypatch.setattr(Folder, "read", slowly)
    if full:
        with pytest.raises(OSError, match="faster than"):
            hr.Embeddings.follow(place)
    else:
        assert_at(hr.Embeddings.follow(place), 3)


def test_repaired_rows_are_published(tmp_path):
    place, marked = tmp_path / "place", np.full((1, 24), 1234.5, np.float32)
    with make("disk", tmp_path) as emb:
        emb.write_rows("wide", [5], marked)
        emb.publish(place)
    for file in (tmp_path / "tables").iterdir():
        if marked.tobytes() in (data := file.read_bytes()):
            file.write_bytes(data.replace(marked.tobytes(), bytes(96)))
    emb = make("disk", tmp_path)
    assert emb.repair()["wide"].tolist() == [5]
    emb.publish(place)
    assert digest(hr.Embeddings.follow(place)) == digest(emb)


def with_part(version, part):
    return dataclasses.replace(version, chain=(version.chain[0]._replace(parts=(part,)),))


BLOCKS = {
    "a table past the last": struct.pack("<IIQq", 9, 1, 1, 0),
    "a huge count": struct.pack("<IIQq", 0, 0, 2**60, 0),
    "an id past the rows": struct.pack("<IIQq", 0, 1, 1, 600),
    "half a header": b"\0" * 7,
}


@pytest.mark.parametrize("fault", ["a path", "a huge size", "huge rows", *BLOCKS])
def test_a_malformed_version_with_good_checksums_is_refused(fault, tmp_path):
    emb, place = make("arrays", tmp_path), Folder(str(tmp_path / "place"))
    train(emb, np.random.default_rng(0))
    emb.publish(place.url)
    version = versions.newest(place, versions.listed(place))
    [part] = version.chain[0].parts
    if fault in BLOCKS:
        place.write("parts", part.name, data := BLOCKS[fault])
        version = with_part(version, versions.Part(part.name, len(data), crc32c(data)))
    elif fault == "huge rows":
        version.tables["tables"][0]["dim"] = 2**40
    else:
        version = with_part(version, part._replace(name="../../x") if fault == "a path" else part._replace(size=2**50))
    (tmp_path / "place/versions/000000000001").write_bytes(versions.encode(version))
    with pytest.raises(OSError, match="malformed"):
        hr.Embeddings.follow(place.url)


def train_for_ever(directory, seed, pipe):
    emb, rng = make("disk", directory), np.random.default_rng(seed)
    while True:
        for _ in range(3):
            change(emb, rng)
        publish(emb, directory, None)
        os.write(pipe, b".")


def follow_for_ever(directory, _seed, pipe):
    replica = hr.Embeddings.follow(directory / "place", path=directory / "copy", cache_bytes=2000)
    while True:
        os.write(pipe, b".")
        while not replica.refresh():
            assert_at(replica, replica.version)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_either_side_may_be_killed(tmp_path):
    hr.set_num_threads(1)
    rng, last = np.random.default_rng(0), 0
    with make("disk", tmp_path) as emb:
        publish(emb, tmp_path, None)
    watcher = hr.Embeddings.follow(tmp_path / "place")
    for seed in range(int(os.environ.get("HOTROW_KILLS", "12"))):
        children = []
        for program in train_for_ever, follow_for_ever:
            reading, writing = os.pipe()
            children.append((start_child(partial(program, tmp_path, seed, writing)), reading))
            os.close(writing)
        try:
            assert all(os.read(reading, 1) for _, reading in children * 2)
        finally:
            for child, reading in children[:: rng.choice([1, -1])]:
                time.sleep(rng.random() * 0.02)
                os.kill(child, signal.SIGKILL)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
                os.close(reading)
        with hr.Embeddings.follow(tmp_path / "nowhere", path=tmp_path / "copy") as left:
            assert left.version >= last
            assert_at(left, last := left.version)
        watcher.refresh()
        assert watcher.extra == digest(watcher)
