import copy
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from unittest.mock import Mock

import numpy as np
import pytest
import torch.distributed as dist

import hotrow as hr
from hotrow.tables.io.publishing.sites import Folder
from tests.publishing.support import (
    IDS,
    LIVING,
    PLACEMENTS,
    assert_at,
    change,
    digest,
    folder_bytes,
    make,
    new_bytes,
    publish,
    train,
)
from tests.support import run_python


def follow_a_random_run(kind, placement, directory, seed, dtype, rank=0):
    rng, emb, place = np.random.default_rng(seed), make(placement, directory, kind), directory / "place"
    publish(emb, directory, dtype)
    kinds = [{}, {"cache_bytes": 2000}, {"cache_bytes": 2000, "path": directory / f"copy{rank}"}]
    replicas = [hr.Embeddings.follow(place, **options) for options in kinds]
    for _ in range(40):
        for _ in range(rng.integers(4)):
            change(emb, rng)
        if placement == "disk" and rng.random() < 0.15:
            emb.close()
            emb = make(placement, directory, kind)
        if rng.random() < 0.05:
            emb.save(directory / "saved")
            train(emb, rng)
            publish(emb, directory, dtype)
            emb.load(directory / "saved")
        version = publish(emb, directory, dtype)
        if rng.random() < 0.1:
            replicas[2].close()
            replicas[2] = hr.Embeddings.follow(place, **kinds[2])
        for replica, chance in zip(replicas, rng.permutation([1, 0.4, 0.1]), strict=True):
            if rng.random() < chance:
                replica.refresh()
                assert_at(replica, version)
                assert not replica.refresh()
    for each in emb, *replicas:
        each.close()


@pytest.mark.parametrize(("seed", "dtype"), [(0, "int8"), (1, None), (2, "int4")])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_replicas_have_the_bits_of_quantize(placement, seed, dtype, tmp_path):
    follow_a_random_run(hr.Embeddings, placement, tmp_path, seed, dtype)


def follow_on_a_rank(placement, directory):
    follow_a_random_run(hr.nn.ShardedEmbeddings, placement, directory, 3, None, dist.get_rank())


@pytest.mark.parametrize("placement", ["arrays", "disk"])
def test_sharded_tables_publish(placement, tmp_path, two_ranks):
    two_ranks(follow_on_a_rank, placement, tmp_path)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_module_publishes_what_autograd_trained(placement, tmp_path):
    emb = make(placement, tmp_path, hr.nn.Embeddings)
    publish(emb, tmp_path)
    replica = hr.nn.Embeddings.follow(tmp_path / "place")
    saved = copy.deepcopy(emb.state_dict())
    for step in range(3):
        emb.lookup_features(hr.Batch.from_dict({"wide": [step, 7]}))["wide"].sum().backward()
        emb.optimizer.step()
        assert publish(emb, tmp_path) == step + 2
        assert replica.refresh()
        assert_at(replica, step + 2)
    emb.load_state_dict(saved)
    version = publish(emb, tmp_path)
    replica.refresh()
    assert_at(replica, version)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_version_costs_what_changed(placement, tmp_path):
    emb, place = make(placement, tmp_path), tmp_path / "place"
    emb.import_weights("wide", np.random.default_rng(0).standard_normal((600, 24), np.float32))
    assert new_bytes(place, emb.publish(place)) > 600 * 96
    emb.checkpoint()
    emb.write_rows("wide", [1, 2, 3], np.ones((3, 24), np.float32))
    if placement == "disk":
        emb.close()
        emb = make(placement, tmp_path)
    assert new_bytes(place, emb.publish(place)) == 16 + 3 * (8 + 96)
    assert new_bytes(place, emb.publish(place)) == 0
    emb.restore()
    assert new_bytes(place, emb.publish(place)) == 16 + 3 * (8 + 96)
    assert digest(hr.Embeddings.follow(place)) == digest(emb)


def test_the_place_stays_small_and_a_replica_far_behind_catches_up(tmp_path):
    emb, rng, place = make("arrays", tmp_path), np.random.default_rng(0), tmp_path / "place"
    emb.import_weights("wide", rng.standard_normal((600, 24), np.float32))
    emb.import_weights("half", rng.standard_normal((50, 6), np.float32))
    emb.publish(place)
    replica, whole = hr.Embeddings.follow(place), folder_bytes(place)
    for _ in range(150):
        train(emb, rng, 4)
        emb.publish(place)
        assert folder_bytes(place) < 3 * whole
    assert replica.refresh()
    assert (replica.version, digest(replica)) == (151, digest(emb))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_replica_passes_its_changes_on(placement, tmp_path):
    emb, rng = make("arrays", tmp_path), np.random.default_rng(0)
    emb.publish(tmp_path / "near")
    options = {"arrays": {}, "host store": {"cache_bytes": 2000}, "disk": {"path": tmp_path / "copy"}}[placement]
    with hr.Embeddings.follow(tmp_path / "near", **options) as relay:
        for _ in range(3):
            train(emb, rng)
            emb.delete_rows("half", rng.choice(50, 10))
            emb.publish(tmp_path / "near")
            relay.refresh()
            relay.publish(tmp_path / "far")
            assert digest(hr.Embeddings.follow(tmp_path / "far")) == digest(emb)


def test_a_refresh_keeps_the_cache(tmp_path):
    emb, place, batch = make("arrays", tmp_path), tmp_path / "place", hr.Batch.from_dict({"wide": range(100)})
    emb.import_weights("wide", np.ones((600, 24), np.float32))
    emb.publish(place)
    (replica := hr.Embeddings.follow(place, cache_bytes=1 << 20)).lookup_features(batch)
    emb.write_rows("wide", [1, 2], np.zeros((2, 24), np.float32))
    emb.publish(place)
    replica.refresh()
    assert replica.lookup_features(batch)["wide"].sum() == 98 * 24
    assert replica.stats().misses <= 102


def test_a_prefetched_batch_reads_the_new_copy(tmp_path):
    emb, place, batch = make("arrays", tmp_path), tmp_path / "place", hr.Batch.from_dict({"wide": [1], "half": [1]})
    emb.publish(place)
    (replica := hr.Embeddings.follow(place, cache_bytes=1 << 20)).prefetch(batch)
    emb.update(batch, np.ones((1, 30), np.float32))
    emb.publish(place, full=True)
    replica.refresh()
    np.testing.assert_array_equal(replica.lookup(batch), emb.lookup(batch))


@pytest.mark.parametrize("cache_bytes", [None, 2000])
def test_a_replica_loads_no_other_rows(cache_bytes, tmp_path):
    emb = make("arrays", tmp_path, hr.nn.Embeddings)
    train(emb, rng := np.random.default_rng(0))
    publish(emb, tmp_path, None)
    replica = hr.nn.Embeddings.follow(tmp_path / "place", cache_bytes=cache_bytes)
    replica.load_state_dict(copy.deepcopy(replica.state_dict()))
    other = hr.nn.Embeddings(replica.tables)
    other.write_rows("wide", [1], rng.standard_normal((1, 24), np.float32))
    with pytest.raises(RuntimeError, match="read-only"):
        replica.load_state_dict(other.state_dict())
    assert_at(replica, 1)


def test_other_tables_and_dtypes_reach_a_replica(tmp_path):
    with make("disk", tmp_path) as emb:
        train(emb, np.random.default_rng(0))
        publish(emb, tmp_path)
    replica, added = hr.Embeddings.follow(tmp_path / "place"), hr.Table("added", 5, 2)
    with hr.Embeddings([added, *LIVING], hr.Adagrad(0.5), path=tmp_path / "tables") as emb:
        emb.write_rows("added", [4], [[1, 2]])
        emb.publish(tmp_path / "place", dtype="float16")
    assert replica.refresh()
    assert replica.lookup_features(hr.Batch.from_dict({"added": [4]}))["added"].tolist() == [[1, 2]]
    assert {table.dtype for table in replica.tables} == {"float16"}


def test_a_full_version_erases_a_deleted_row(tmp_path, monkeypatch):
    emb, place, secret = make("disk", tmp_path), tmp_path / "place", np.full((1, 24), 1234.5, np.float32)
    emb.write_rows("wide", [5], secret)
    emb.publish(place)
    replica = hr.Embeddings.follow(place, path=tmp_path / "copy")
    emb.delete_rows("wide", [5])
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "delete", Mock(side_effect=PermissionError(13, "denied")))
        emb.publish(place)
        with pytest.raises(PermissionError):
            emb.publish(place, full=True)
    emb.publish(place, full=True)
    emb.compact()
    replica.refresh()
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and secret.tobytes() in file.read_bytes()]


def test_a_second_trainer_is_refused(tmp_path):
    place, rng = tmp_path / "place", np.random.default_rng(0)
    with make("disk", tmp_path) as emb:
        publish(emb, tmp_path)
    shutil.copytree(tmp_path / "tables", tmp_path / "twin" / "tables")
    emb, twin, other = make("disk", tmp_path), make("disk", tmp_path / "twin"), make("arrays", tmp_path)
    replica = hr.Embeddings.follow(place)
    assert publish(emb, tmp_path) == 2
    for each in twin, other:
        with pytest.raises(FileExistsError, match="another trainer"):
            each.publish(place)
    train(other, rng)
    assert publish(other, tmp_path, None, take_over=True) == 3
    with pytest.raises(FileExistsError, match="another trainer"):
        emb.publish(place)
    replica.refresh()
    assert_at(replica, 3)


def reader_and_step(follower, directory):
    """Read-only tables, and what gives them something newer."""
    emb = make("arrays" if follower == "arrays" else "disk", directory)
    commit = (
        emb.checkpoint if follower == "beside the writer" else lambda extra: emb.publish(directory / "place", extra)
    )
    commit(digest(emb))
    if follower == "beside the writer":
        reader = hr.Embeddings.open(directory / "tables", read_only=True, cache_bytes=20_000)
    else:
        reader = hr.Embeddings.follow(directory / "place", path=directory / "copy" if follower == "disk" else None)

    def step(rng):
        for _ in range(3):
            change(emb, rng)
        commit(extra := digest(emb))
        return extra

    return reader, step


@pytest.mark.parametrize("follower", ["arrays", "disk", "beside the writer"])
class TestBesideRequests:
    def test_a_hold_has_one_version(self, follower, tmp_path):
        (reader, step), stop, rng = reader_and_step(follower, tmp_path), threading.Event(), np.random.default_rng(0)

        def serve():
            versions = []
            while not stop.wait(0.001):
                with reader.hold():
                    versions.append(reader.version)
                    assert_at(reader, versions[-1])
                reader.read_rows("wide", IDS["wide"])
            return versions

        with ThreadPoolExecutor() as pool:
            servers = [pool.submit(serve) for _ in range(2)]
            try:
                for _ in range(40):
                    extra = step(rng)
                    assert reader.refresh()
                    assert reader.extra == extra == digest(reader)
            finally:
                stop.set()
        for versions in (each.result() for each in servers):
            assert versions == sorted(versions)

    def test_a_hold_may_wait_for_a_search_on_another_thread(self, follower, tmp_path):
        reader, step = reader_and_step(follower, tmp_path)
        step(np.random.default_rng(0))
        with ThreadPoolExecutor() as pool:
            with reader.hold():
                moved = pool.submit(reader.refresh)
                while not reader._storage.hold._switching:
                    assert not wait([moved], 0.001).done
                pool.submit(reader.top_k, "wide", np.ones((1, 24), np.float32), 1).result(60)
            assert moved.result()

    def test_a_refresh_inside_a_hold_is_refused(self, follower, tmp_path):
        reader, _ = reader_and_step(follower, tmp_path)
        with reader.hold(), pytest.raises(RuntimeError, match="hold"):
            reader.refresh()
        with pytest.raises(RuntimeError, match="read-only"):
            reader.delete_rows("wide", [1])


def test_a_reader_goes_back_and_then_to_the_head(tmp_path):
    emb, rng = make("disk", tmp_path), np.random.default_rng(0)
    first = emb.checkpoint(digest(emb))
    train(emb, rng)
    emb.checkpoint(digest(emb))
    reader = hr.Embeddings.open(tmp_path / "tables", read_only=True)
    assert reader.restore(first) == digest(reader) != digest(emb)
    assert reader.refresh()
    assert reader.extra == digest(reader) == digest(emb)
    with pytest.raises(RuntimeError, match="read_only"):
        emb.refresh()


def test_a_replica_needs_no_torch(tmp_path):
    publish(make("arrays", tmp_path), tmp_path)
    code = """
        import sys, hotrow
        print(hotrow.Embeddings.follow(sys.argv[1]).version, "torch" in sys.modules, "fsspec" in sys.modules)
    """
    assert run_python(tmp_path / "place", code=code).split() == ["1", "False", "False"]
