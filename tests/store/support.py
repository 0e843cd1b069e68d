"""A dictionary that a store must agree with, and ways to fill both."""

import numpy as np

from hotrow.store import Store

SIZES = (64, 1, 516, 13)


def small_store(path, sizes=SIZES, **options):
    """With segments so small that a few hundred rows bring on compaction."""
    return Store(path, sizes, smallest_segment=8192, **options)


def write_random(store, model, rng, count=200, ids_below=300):
    table = int(rng.integers(len(store.record_bytes)))
    ids = rng.integers(ids_below, size=count) * (1, 1 << 40, 3, 1 << 54)[table % 4]
    records = rng.integers(256, size=(count, store.record_bytes[table]), dtype=np.uint8)
    store.append(table, ids, records)
    model.update(((table, id), record.tobytes()) for id, record in zip(ids.tolist(), records, strict=True))


def churn(store, model, rng, rounds=30):
    for _ in range(rounds):
        write_random(store, model, rng)


def assert_holds(store, model):
    assert store.stats().rows == len(model)
    for table, size in enumerate(store.record_bytes):
        ids = np.array([id for owner, id in model if owner == table], np.int64)
        out = np.empty((len(ids), size), np.uint8)
        assert store.read(table, ids, out).all()
        assert out.tobytes() == b"".join(model[table, id] for id in ids.tolist())


def directory_bytes(path):
    return sum(file.stat().st_size for file in path.iterdir())
