"""Feeds the manifest and segment readers mutated stores: `python -m tests.store.fuzz --seconds 60`.

Half of the mutations have their checksums repaired, so that they get as far as the code behind the checks. The only
acceptable outcomes are an OSError, or rows; and when no checksum was repaired, the rows that were written.
"""

import argparse
import json
import os
import random
import struct
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

from hotrow.cpu.store.checksum import crc32c
from hotrow.store import Store
from tests.store.support import assert_holds, page_cache_limit, small_store, write_random

NUMBERS = [
    -1,
    0,
    1,
    2,
    7,
    127,
    128,
    4095,
    4096,
    8192,
    2**28,
    2**28 + 1,
    2**31,
    2**32 - 1,
    2**32,
    2**62 - 1,
    2**63,
    2**64,
]
ODD_VALUES = [None, True, 1.5, float("nan"), "", "x", [], {}, [[]], [0, 0, 0]]


def make_original(path):
    rng, model = np.random.default_rng(0), {}
    with small_store(path) as store:
        for _ in range(2):
            for _ in range(8):
                write_random(store, model, rng, count=20, ids_below=30)
            store.checkpoint({}, b"extra", attachments={"counts": b"attached"})
    return {file.name: file.read_bytes() for file in path.iterdir()}, model


def mutate_bytes(data, rng, start=0, end=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(start, end or len(data))
        choices = [bytes([data[at] ^ 1 << rng.randrange(8)]), rng.randbytes(4), b"\xff" * 11, b"\x80\0", bytes(4)]
        patch = rng.choice(choices)[: len(data) - at]
        data[at : at + len(patch)] = patch
    return data


def mutate_json(node, rng):
    if isinstance(node, dict | list) and node and rng.random() < 0.93:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if rng.random() < 0.08:
            del node[key]
        elif isinstance(node, list) and rng.random() < 0.08:
            node.append(node[key])
        else:
            node[key] = mutate_json(node[key], rng)
        return node
    near = [node + 1, node - 1, node * 2] if type(node) is int else []
    return rng.choice(rng.choice([NUMBERS, near or NUMBERS, ODD_VALUES]))


def forge_segment(files, manifest, rng):
    entry = rng.choice(manifest["head"]["segments"])
    name = f"{entry[0]:08}.rows"
    data = files[name]
    records, keys = struct.unpack_from("<II", data, len(data) - 16)
    if rng.random() < 0.5:  # the keys of the last block, whose entry ends the footer
        start, size = struct.unpack_from("<II", data, records + keys - 24)
        data = mutate_bytes(data, rng, start, start + size)
        struct.pack_into("<I", data, records + keys - 12, crc32c(bytes(data[start:records])))
    elif rng.random() < 0.6:
        data = mutate_bytes(data, rng, records, records + keys)
    else:
        shift = rng.choice([*NUMBERS, rng.randrange(-50, 50), -records])
        records, keys = (records + shift) % 2**32, (keys + rng.choice([0, -shift, rng.randrange(-9, 9)])) % 2**32
        data = data[:-16] + struct.pack("<II", records, keys) + data[-8:]
    checksum = crc32c(bytes(data[records:-4]))
    files[name] = data[:-4] + struct.pack("<I", checksum)
    for snapshot in manifest["head"], *(each["snapshot"] for each in manifest["checkpoints"]):
        for other in snapshot["segments"]:
            other[2] = checksum if other[0] == entry[0] else other[2]


def mutate(files, rng):
    """Changes `files`, and returns whether checksums were repaired."""
    if rng.random() < 0.5:
        name = rng.choice(sorted(files))
        data = files[name]
        files[name] = mutate_bytes(data, rng) if rng.random() < 0.9 else data[: rng.randrange(len(data))]
        return False
    manifest = json.loads(files["manifest"].partition(b"\n")[2])
    if rng.random() < 0.5:
        forge_segment(files, manifest, rng)
    else:
        manifest = mutate_json(manifest, rng)
    body = json.dumps(manifest).encode()
    files["manifest"] = b"hotrow-store 2 %08x\n" % crc32c(body) + body
    return True


def exercise(path, model, rng):
    """`model` is None where the rows are anybody's guess."""
    indexed = rng.random() < 0.8
    options = {"indexed": indexed, "read_only": not indexed, "direct": rng.random() < 0.3}
    with page_cache_limit(rng.choice([0, 1 << 30])), Store(path, None, smallest_segment=8192, **options) as store:
        assert [read() for read in store.attachments.values()] == [b"attached"] or not model
        scanned = list(store.scan())
        if indexed and model:
            assert_holds(store, model)
        for table, ids, records, _ in scanned * 2 if indexed else ():  # rewriting the rows brings on compaction
            assert store.read(table, ids, records).all()
            store.append(table, ids[::2].copy(), records[::2].copy())
        if indexed:
            list(store.rows_before([0] if store.numbers else [], np.arange(len(store.numbers)) == 0))
            while store.purge():
                pass
        for id in store.checkpoints():
            store.restore(id)


def fuzz(seed, rounds=None, seconds=None):
    rng, outcomes, deadline = random.Random(seed), Counter(), time.monotonic() + (seconds or float("inf"))
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(os, "fsync"):
        path = Path(scratch)
        original, model = make_original(path)
        while outcomes.total() != rounds and time.monotonic() < deadline:
            files = dict(original)
            repaired = mutate(files, rng)
            for file in path.iterdir():
                file.unlink()
            for name, data in files.items():
                (path / name).write_bytes(data)
            try:
                exercise(path, None if repaired else model, rng)
                outcomes["accepted"] += 1
            except OSError as error:
                assert error.filename.startswith(scratch)
                outcomes[error.strerror.partition(" (")[0][:30]] += 1
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    options = parser.parse_args()
    print("seed", options.seed, flush=True)
    outcomes = fuzz(options.seed, seconds=options.seconds)
    print(outcomes.total(), "mutated stores:", dict(outcomes))
