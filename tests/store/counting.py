"""Tables whose row 7 counts their steps."""

import numpy as np

import hotrow as hr

TABLE = hr.Table("t", 2**48, 4, init_range=0)
BATCH = hr.Batch.from_dict({"t": [7]})


def make(path, kind=hr.Embeddings, **options):
    return kind([TABLE], hr.SGD(1), path=path, **{"cache_bytes": 1 << 16} | options)


def step(emb, times=1):
    for _ in range(times):
        emb.update(BATCH, np.full((1, 4), -1, np.float32))
    return emb


def count(emb):
    return float(emb.read_rows("t", [7])[0, 0])


def count_at(path):
    """What the directory opens with, whether it is sharded or not."""
    emb = make(None)
    emb.load(path)
    return count(emb)
