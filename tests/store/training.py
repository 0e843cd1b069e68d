"""A small, deterministic training job, without torch."""

import numpy as np

import hotrow as hr

TABLES = (
    hr.Table("users", 3000, 32),
    hr.Table("products", 500, 5, "mean", dtype="bfloat16"),
    hr.Table("frozen", 50, 3, trainable=False),
)
LIVING = hr.Table("living", 2000, 8, admit_after=2, expire_after=9, max_rows=150, optimizer=hr.Ftrl(0.5))
OPTIMIZER = hr.Adam(0.05)
SMALL_CACHE = 60_000


def make(path=None, cache_bytes=None, tables=TABLES, optimizer=OPTIMIZER, **options):
    cache_bytes = SMALL_CACHE if path and cache_bytes is None else cache_bytes
    return hr.Embeddings(tables, optimizer, path=path, cache_bytes=cache_bytes, **options)


def batch_at(step, tables=TABLES, size=100):
    rng = np.random.default_rng(step)
    ids = np.concatenate([(rng.random(2 * size) ** 2 * table.rows).astype(np.int64) for table in tables])
    return hr.Batch(ids, np.arange(0, len(ids) + 1, 2))


def train(emb, start, end):
    """Each step's gradient depends on the rows, so one wrong row spreads."""
    batch = batch_at(start, emb.tables)
    for step in range(start, end):
        following = batch_at(step + 1, emb.tables)
        if step + 1 < end:
            emb.prefetch(following)
        emb.update(batch, emb.lookup(batch) - np.float32(step % 3))
        batch = following
        if LIVING in emb.tables and step % 2:
            emb.advance(step)
            emb.delete_rows("users", np.arange(step % 7, 300, 7))
    return emb


def contents(emb):
    """The bits of every row and all optimizer state, and the step counts."""
    storage = getattr(emb, "_embeddings", emb)._storage
    with storage.exclusive():
        read = storage.reader()
        records = [read(number, np.arange(table.rows)).tobytes() for number, table in enumerate(emb.tables)]
        return records, storage.count_steps()
