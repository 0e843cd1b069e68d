"""Publications at URLs: on a real S3 server, and in fsspec's own file systems."""

import errno
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from uuid import uuid4

import fsspec
import numpy as np
import pytest

import hotrow as hr
from hotrow.tables.io.publishing import sites
from hotrow.tables.io.publishing.sites import PARTS, VERSIONS, open_site
from tests.publishing import s3
from tests.publishing.support import assert_at, digest, make, train

BUCKET = "models"


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, s3.server(tmp_path_factory.mktemp("seaweedfs")) as port:
        for name, value in s3.ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.delenv("AWS_PROFILE", raising=False)
        fsspec.filesystem("s3", use_listings_cache=False, **s3.options(port)).call_s3("create_bucket", Bucket=BUCKET)
        yield port


class Site:
    """A place, and the digest of what `quantize` gave for each version that was published there."""

    def __init__(self, url, options):
        self.url, self.options, self.digests = url, options, {}
        self.files, self.root = fsspec.url_to_fs(url, use_listings_cache=False, **options)

    def publish(self, emb, dtype="int8", scratch=None, **more):
        with emb.quantize(dtype, scratch) as copy:
            extra = digest(copy)
        self.digests[number := emb.publish(self.url, extra, dtype=dtype, storage_options=self.options, **more)] = extra
        return number

    def follow(self, **more):
        return hr.Embeddings.follow(self.url, storage_options=self.options, **more)

    def check(self, replica, number):
        assert_at(replica, number)
        assert replica.extra == self.digests[number]

    def objects(self, group):
        return {each["name"]: each["size"] for each in self.files.ls(f"{self.root}/{group}", detail=True)}


@pytest.fixture
def site(request, tmp_path):
    if (kind := getattr(request, "param", "s3")) == "s3":
        yield Site(f"s3://{BUCKET}/{uuid4().hex}/place", s3.options(request.getfixturevalue("port")))
    else:
        yield (site := Site(f"{kind}://{tmp_path}/place", {}))
        if kind == "memory" and site.files.exists(site.root):
            site.files.rm(site.root, recursive=True)


@pytest.fixture
def proxied(port):
    """A place that is reached without retries, and its proxy."""
    with s3.Proxy(port) as proxy:
        options = s3.options(proxy.port, config_kwargs={"retries": {"total_max_attempts": 1}})
        yield Site(f"s3://{BUCKET}/{uuid4().hex}", options), proxy


@pytest.fixture
def emb(tmp_path):
    with make("arrays", tmp_path) as emb:
        yield emb


@pytest.fixture
def rng():
    return np.random.default_rng(0)


everywhere = pytest.mark.parametrize("site", ["s3", "memory", "file"], indirect=True)


@everywhere
@pytest.mark.parametrize(("placement", "dtype"), [("arrays", "int8"), ("host store", "bfloat16"), ("disk", "int4")])
def test_a_replica_has_the_bits_of_quantize(site, tmp_path, rng, placement, dtype):
    with make(placement, tmp_path) as emb:
        train(emb, rng, 300)
        assert site.publish(emb, dtype, tmp_path / "quantized") == 1
        with site.follow(path=tmp_path / "replica" if placement == "disk" else None) as replica:
            site.check(replica, 1)
            for number in (2, 3):
                assert not replica.refresh()
                train(emb, rng)
                emb.delete_rows("wide", rng.choice(600, 9))
                assert site.publish(emb, dtype, tmp_path / "quantized") == number
                assert replica.refresh()
                site.check(replica, number)


@everywhere
def test_a_place_keeps_its_promises(site):
    place = open_site(site.url, site.options)
    assert place.sizes(VERSIONS) == {}
    place.write(VERSIONS, "1", b"first")
    with pytest.raises(FileExistsError):
        place.write(VERSIONS, "1", b"second")
    assert [place.read(VERSIONS, "1", size) for size in (0, 2, 5, 1 << 40)] == [b"", b"fi", b"first", b"first"]
    site.files.pipe_file(f"{site.root}/{VERSIONS}/2", b"")  # as another process would
    assert place.sizes(VERSIONS) == {"1": 5, "2": 0}
    assert place.read(VERSIONS, "2", 9) == b""
    for _ in range(2):
        place.delete(VERSIONS, "1")
    with pytest.raises(FileNotFoundError):
        place.read(VERSIONS, "1", 5)


def test_folders_are_made_where_a_file_system_has_them(tmp_path):
    place = sites.ObjectStore("remote://host/place", fsspec.filesystem("file"), f"{tmp_path}/new/place")
    place.write(PARTS, "1", b"rows")
    assert place.sizes(PARTS) == {"1": 4}


@everywhere
def test_a_second_trainer_is_refused(site, emb, tmp_path, rng):
    site.publish(emb)
    before = site.objects(VERSIONS), site.objects(PARTS)
    with make("arrays", tmp_path) as other:
        train(other, rng)
        with pytest.raises(FileExistsError, match="another trainer"):
            site.publish(other)
        assert (site.objects(VERSIONS), site.objects(PARTS)) == before
        assert site.publish(other, take_over=True) == 2
    with pytest.raises(FileExistsError, match="another trainer"):
        site.publish(emb)
    with site.follow() as replica:
        site.check(replica, 2)


def test_of_two_trainers_that_race_the_later_is_refused(site, emb, tmp_path, rng, monkeypatch):
    write = sites.ObjectStore.write

    def overtaken(place, group, name, data):
        if group == VERSIONS:
            monkeypatch.setattr(sites.ObjectStore, "write", write)
            site.publish(emb)
        write(place, group, name, data)

    monkeypatch.setattr(sites.ObjectStore, "write", overtaken)
    with make("arrays", tmp_path) as other, pytest.raises(FileExistsError, match="another trainer"):
        train(other, rng)
        site.publish(other)
    with site.follow() as replica:
        site.check(replica, 1)


def test_a_request_that_arrives_twice_is_harmless(site, emb, monkeypatch):
    write = sites.ObjectStore.write
    monkeypatch.setattr(sites.ObjectStore, "write", lambda *arguments: write(*arguments) or write(*arguments))
    assert site.publish(emb) == 1
    with site.follow() as replica:
        site.check(replica, 1)


HARMS = {
    "damaged": lambda data: data[:-3] + bytes([data[-3] ^ 1]) + data[-2:],
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "missing": None,
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("group", [VERSIONS, PARTS])
def test_a_harmed_object_is_never_served(site, emb, rng, group, harm):
    train(emb, rng, 300)
    site.publish(emb)
    with site.follow() as replica:
        before = site.objects(group)
        train(emb, rng)
        site.publish(emb)
        name = max((after := site.objects(group)).keys() - before.keys(), key=after.get)
        data = site.files.cat_file(name)
        site.files.pipe_file(name, HARMS[harm](data)) if HARMS[harm] else site.files.rm_file(name)
        if (group, harm) == (VERSIONS, "missing"):
            assert not replica.refresh()
        else:
            for attempt in (replica.refresh, site.follow):
                with pytest.raises(OSError) as caught:
                    attempt()
                assert caught.value.errno == (errno.EBADMSG if HARMS[harm] else errno.ENOENT)
                assert caught.value.filename == f"s3://{name}"
        site.check(replica, 1)
        site.files.pipe_file(name, data)
        assert replica.refresh()
        site.check(replica, 2)


def test_a_replica_serves_while_the_store_is_down_and_then_catches_up(proxied, port, emb, tmp_path, rng):
    far, proxy = proxied
    near = Site(far.url, s3.options(port))
    near.publish(emb)
    with far.follow(path=tmp_path / "replica") as replica:
        proxy.close()
        for _ in range(3):
            train(emb, rng)
            near.publish(emb)
        with pytest.raises(OSError) as caught:
            replica.refresh()
        assert caught.value.errno == errno.EIO
        near.check(replica, 1)
    with pytest.warns(UserWarning, match="cannot be had"):
        replica = far.follow(path=tmp_path / "replica")
    with replica:
        near.check(replica, 1)
        proxy.open()
        assert replica.refresh()
        near.check(replica, 4)


def test_lookups_go_on_while_a_refresh_waits_for_a_store_that_hangs(proxied, emb, monkeypatch):
    site, proxy = proxied
    site.publish(emb)
    with site.follow() as replica:
        proxy.close()
        proxy.open(answering=False)
        monkeypatch.setattr(sites, "PATIENCE", 0.5)
        with ThreadPoolExecutor(1) as pool:
            refresh = pool.submit(replica.refresh)
            while not wait([refresh], 0.05).done:
                site.check(replica, 1)
        assert refresh.exception().errno == errno.ETIMEDOUT


def test_rows_that_could_not_be_published_are_in_the_next_version(proxied, emb, rng, monkeypatch):
    site, proxy = proxied
    train(emb, rng, 300)
    site.publish(emb)
    write = sites.ObjectStore.write
    with site.follow() as replica:
        train(emb, rng)
        with monkeypatch.context() as patch, pytest.raises(OSError):
            patch.setattr(sites.ObjectStore, "write", lambda *arguments: proxy.close() or write(*arguments))
            site.publish(emb)
        proxy.open()
        train(emb, rng)
        assert site.publish(emb) == 2
        assert replica.refresh()
        site.check(replica, 2)


def test_a_missing_bucket_is_named_and_not_made(port, emb):
    site = Site("s3://no-such-bucket/place", s3.options(port))
    for attempt in (lambda: site.publish(emb), site.follow):
        with pytest.raises(FileNotFoundError, match=r"bucket does not exist.*s3://no-such-bucket/place"):
            attempt()
    assert not site.files.exists("no-such-bucket")


def test_an_empty_place_and_a_wrong_secret_are_told_apart(site):
    with pytest.raises(FileNotFoundError, match="nothing is published"):
        site.follow()
    site.options["secret"] = "wrong-secret"
    with pytest.raises(PermissionError, match="signature") as caught:
        site.follow()
    assert "wrong-secret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("memory://me:hunter2@host/place", "memory://***@host/place"),
        ("memory://me:a/hunter2@b@host:21/place/", "memory://***@host:21/place"),
        ("memory://host/place?signature=hunter2", "memory://host/place?***"),
        ("memory://host:21/place@main", "memory://host:21/place@main"),
    ],
)
def test_errors_leave_out_the_secrets_of_a_url(url, shown):
    place = open_site(url, None)
    assert place.url == shown
    with pytest.raises(FileNotFoundError) as caught:
        place.read(PARTS, "1", 1)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_without_fsspec_a_url_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match=r"hotrow\[s3\]"):
        hr.Embeddings.follow("memory://place")


def test_sweeping_keeps_the_listing_small(site, emb, rng):
    train(emb, rng, 2000)
    site.publish(emb)
    whole = sum(site.objects(PARTS).values())
    with site.follow() as replica:
        for _ in range(24):
            train(emb, rng, 100)
            last = site.publish(emb)
        assert len(site.objects(VERSIONS)) == 2
        assert len(parts := site.objects(PARTS)) <= 12
        assert sum(parts.values()) <= 3 * whole
        assert replica.refresh()
        site.check(replica, last)
