"""What made the directories that each format version left here. They must open in every release: never make them again.

Each function uses only what its version's release had.
"""

from pathlib import Path

import numpy as np

import hotrow as hr

FIXTURES = Path(__file__).parent
SHARDED = (hr.Table("spread", 900, 2, init_range=0), hr.Table("whole", 9, 2, init_range=0))


def write_sharded(path):
    """On two ranks. Checkpoint 1 has rows of ones, and the head has taken one more step."""
    with hr.nn.ShardedEmbeddings(SHARDED, hr.Adagrad(1, eps=0), path=path, cache_bytes=4096) as emb:
        for step in range(2):
            batch = hr.Batch.from_dict({"spread": range(8), "whole": range(8)})
            emb.update(batch, np.full((8, 4), (-3, -4)[step], np.float32))
            if step == 0:
                emb.checkpoint(b"first")


def write_version2(path):
    """On top of `version1`: a table is added in front, a frozen one gains state, and rows go in each way."""
    with hr.Embeddings.open(path, read_only=True) as earlier:
        hashed, brain, _, *others = earlier.tables
    living = hr.Table("living", 2**48, 2, init_range=0, optimizer=hr.Ftrl(0.5), admit_after=2, expire_after=4)
    tables = [living, hashed, brain, hr.Table("half", 100, 1, None, dtype="float16"), *others]
    with hr.Embeddings(tables, hr.Adam(0.5, betas=(0.5, 0.75), eps=0), path=path, cache_bytes=4096, seed=11) as emb:
        emb.delete_rows("brain", [7])
        emb.write_rows("half", [98], [[2]])
        for time, ids in (0, [1, 1]), (4, [2, 2]), (7, [3, 3, 4]):
            emb.advance(time)
            emb.update(hr.Batch.from_dict({"living": ids}), {"living": np.full((len(ids), 2), -1.5, np.float32)})
