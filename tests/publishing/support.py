"""Each version's `extra` is a digest of what `quantize` gave just then, so that any replica can check itself."""

import hashlib
from pathlib import Path

import numpy as np

import hotrow as hr

PLAIN = [hr.Table("wide", 600, 24, init_range=1), hr.Table("half", 50, 6, dtype="float16", init_range=1)]
LIVING = [*PLAIN, hr.Table("living", 2**48, 4, init_range=1, admit_after=2, expire_after=5)]
IDS = {"wide": np.arange(600), "half": np.arange(50), "living": np.arange(200) * 0x1F3D5B79A1}
PLACEMENTS = ["arrays", "host store", "disk"]


def make(placement, directory, kind=hr.Embeddings):
    options = {} if placement == "arrays" else {"cache_bytes": 4000}
    path = Path(directory, "tables") if placement == "disk" else None
    return kind(PLAIN if placement == "arrays" else LIVING, hr.Adagrad(0.5), path=path, **options)


def digest(emb):
    rows = (np.asarray(emb.read_rows(table.name, IDS[table.name])).tobytes() for table in emb.tables)
    return hashlib.sha256(b"".join(rows)).digest()


def publish(emb, directory, dtype="int8", **options):
    if dtype is None:
        extra = digest(emb)
    else:
        emb.quantize(dtype, path := Path(directory, "quantized")).close()
        # The first reads through the default cache, which is large, would take most of these tests' time.
        with hr.Embeddings.open(path, cache_bytes=200_000, read_only=True) as copy:
            extra = digest(copy)
    return emb.publish(Path(directory, "place"), extra, dtype=dtype, **options)


def train(emb, rng, count=12):
    ids = {table.name: rng.choice(IDS[table.name], count) for table in emb.tables}
    width = sum(table.dim for table in emb.tables)
    emb.update(hr.Batch.from_dict(ids), rng.standard_normal((count, width), np.float32))


def change(emb, rng):
    """One of all that can happen to rows."""
    name = emb.tables[rng.integers(len(emb.tables))].name
    match rng.integers(14):
        case 0 | 1:
            emb.delete_rows(name, rng.choice(IDS[name], 30))
        case 2 | 3:
            emb.advance((emb.time or 0) + 2)
        case 4:
            emb.checkpoint()
        case 5 if checkpoints := emb.checkpoints():
            emb.restore(checkpoints[rng.integers(len(checkpoints))])
        case 6:
            emb.write_rows("wide", rng.choice(600, 3), rng.standard_normal((3, 24), np.float32))
        case 7:
            emb.checkpoint()
            emb.compact()
        case _:
            train(emb, rng)


def assert_at(replica, version):
    assert (replica.version, replica.extra) == (version, digest(replica))


def folder_bytes(directory):
    return sum(file.stat().st_size for file in Path(directory).rglob("*") if file.is_file())


def new_bytes(place, version):
    return sum(file.stat().st_size for file in Path(place, "parts").glob(f"{version:012}-*"))
