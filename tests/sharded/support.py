"""Tables and batches that take every route, and a single process's view of what all ranks do."""

import numpy as np
import torch
import torch.distributed as dist

import hotrow as hr
from tests.embeddings.reference import OPTIMIZERS, random_feature, values_of

HASHED = 2**62
ADAM = OPTIMIZERS[3]


def mixed_tables(pooling="sum"):
    """The small ones stay whole, and the others are spread."""
    return [
        hr.Table("large", 3001, 20, pooling, init_range=1),
        hr.Table("small", 90, 3, pooling, init_range=1),
        hr.Table("shared", 700, 16, pooling, ["first", "second"], init_range=1),
        hr.Table("tiny", 1, 5, pooling, init_range=1),
        hr.Table("other", 120, 33, pooling, init_range=1),
    ]


def features_of(tables, step, rank, weighted=False):
    """Ranks differ in batch size, from none up, and in whether their bags are long enough for owners to pool."""
    rng = np.random.default_rng([step, rank])
    samples, longest = (7, 0, 12, 1, 5)[(step + 2 * rank) % 5], (12, 1, 3)[(step + rank) % 3]
    features = {}
    for table in tables[::-1]:
        for name in table.poolings:
            ids, *rest = random_feature(rng, min(table.rows, 150), samples, longest, weighted)
            features[name] = np.where(ids < 0, ids, ids * spacing(table)), *rest
    return features


def spacing(table):
    return max(table.rows // 150, 1)


def loss_of(emb, features, seed):
    """A random linear function of the outputs, and the outputs."""
    outputs = values_of(emb.lookup_features(hr.Batch.from_dict(features)))
    rng = np.random.default_rng(seed)
    loss = sum((each * torch.from_numpy(rng.normal(size=each.shape)).float()).sum() for each in outputs.values())
    return loss, outputs


def train(emb, steps, weighted=False):
    """On this rank's batches."""
    for step in steps:
        loss_of(emb, features_of(emb.tables, step, dist.get_rank(), weighted), [step, dist.get_rank()])[0].backward()
        emb.optimizer.step()


def train_alone(emb, steps, ranks):
    for step in steps:
        for rank in range(ranks):
            (loss_of(emb, features_of(emb.tables, step, rank), [step, rank])[0] / ranks).backward()
        emb.optimizer.step()


def used_rows(emb):
    """All rows that `features_of` can name, and the last."""
    ids = {table.name: [*range(0, table.rows, spacing(table)), table.rows - 1] for table in emb.tables}
    return np.concatenate([np.asarray(emb.read_rows(name, its)).ravel() for name, its in ids.items()])


def assert_alike(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def placed(placement, directory):
    return {"memory": {}, "host store": {"cache_bytes": 1 << 14}, "disk": {"path": directory, "cache_bytes": 1 << 14}}[
        placement
    ]
