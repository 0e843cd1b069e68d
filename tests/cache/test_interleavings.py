"""Random interleavings of every call, through tiny caches, give the bits of the in-memory tables."""

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.support import assert_same_bits

OPTIMIZERS = [hr.SGD(0.5), hr.Adagrad(0.5), hr.RowwiseAdagrad(0.5, weight_decay=0.1), hr.Adam(0.1)]
CACHE_BYTES = [0, 100, 400, 1500, 6000, 50_000]


class Scenario:
    """Seeded tables, and batches over a few ids of each."""

    def __init__(self, seed, tmp_path, kind):
        self.random = random = np.random.default_rng(seed)
        hr.set_num_threads(int(random.choice([1, 2, 5])))
        unpooled, dim = random.random() < 0.2, int(random.choice([1, 4, 19]))
        self.tables = [
            hr.Table(
                f"t{number}",
                int(random.choice([1, 7, 60, 900])),
                dim if unpooled or random.random() < 0.5 else int(random.integers(1, 40)),
                None if unpooled else str(random.choice(["sum", "mean"])),
                [f"t{number}f{feature}" for feature in range(random.integers(1, 3))],
                dtype=str(random.choice(["float32", "float32", "bfloat16", "float16"])),
                init_range=1.0,
                trainable=number == 0 or random.random() < 0.8,
            )
            for number in range(random.integers(1, 5))
        ]
        self.most_bags = int(random.choice([3, 3, 12, 700]))
        self.arguments = (self.tables, OPTIMIZERS[seed % 4])
        self.options = {"seed": seed, "cache_bytes": int(random.choice(CACHE_BYTES))}
        if random.random() < 0.5:
            self.options["path"] = tmp_path / "tables"
        self.reference, self.cached = kind(*self.arguments, seed=seed), kind(*self.arguments, **self.options)
        self.both = self.reference, self.cached
        self.batches = []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def batch(self):
        """Usually one that is in flight already."""
        if not self.batches or (len(self.batches) < 6 and self.random.random() < 0.4):
            rows = [table.rows for table in self.tables for _ in table.poolings]
            lengths = self.random.integers(0, 4, (len(rows), self.random.integers(0, self.most_bags + 1)))
            ids = np.concatenate([self.random.integers(-1, n, k.sum()) for n, k in zip(rows, lengths, strict=True)])
            self.batches.append(hr.Batch(ids, np.concatenate([[0], lengths.cumsum()])))
        return self.pick(self.batches)

    def values(self, shape):
        return self.random.standard_normal(shape, np.float32)

    def some_rows(self):
        table = self.pick(self.tables)
        return table, self.random.permutation(table.rows)[: self.random.integers(20)]

    def prefetch(self):
        self.cached.prefetch(self.batch())

    def drop(self):
        if self.batches:
            del self.batches[self.random.integers(len(self.batches))]

    def lookup(self):
        batch = self.batch()
        with torch.no_grad():
            assert_same_bits(self.cached.lookup(batch), self.reference.lookup(batch))

    def read(self):
        table, ids = self.some_rows()
        assert_same_bits(self.cached.read_rows(table.name, ids), self.reference.read_rows(table.name, ids))

    def write(self):
        table, ids = self.some_rows()
        values = self.values((len(ids), table.dim))
        for emb in self.both:
            emb.write_rows(table.name, ids, values)

    def checkpoint(self):
        self.cached.checkpoint()

    def run(self, actions):
        for _ in range(60):
            self.pick([self.prefetch, self.prefetch, self.drop, self.lookup, *actions, *actions])()
            if self.random.random() < 0.15:
                self.pick([self.read, self.write, self.checkpoint])()

    def finish(self):
        for batch in self.batches:
            with torch.no_grad():
                self.cached.lookup(batch)
        self.compare_rows(self.cached)
        self.cached.close()
        if "path" in self.options:
            with hr.Embeddings(*self.arguments, **self.options) as reopened:
                self.compare_rows(reopened)

    def compare_rows(self, emb):
        for table in self.tables:
            ids = np.arange(table.rows)
            assert_same_bits(emb.read_rows(table.name, ids), self.reference.read_rows(table.name, ids))


@pytest.mark.parametrize("seed", range(60))
def test_numpy_interface(seed, tmp_path):
    scenario = Scenario(seed, tmp_path, hr.Embeddings)

    def update():
        batch = scenario.batch()
        gradient = scenario.values(scenario.reference.lookup(batch).shape)
        for emb in scenario.both:
            emb.update(batch, gradient)

    scenario.run([update])
    scenario.finish()


@pytest.mark.parametrize("seed", range(100, 140))
def test_torch_interface(seed, tmp_path):
    scenario = Scenario(seed, tmp_path, hr.nn.Embeddings)
    graphs = []

    def forward():
        batch = scenario.batch()
        graphs.append([emb(batch) for emb in scenario.both])
        assert_same_bits(graphs[-1][1], graphs[-1][0])

    def backward():
        if graphs:
            outputs = graphs.pop(scenario.random.integers(len(graphs)))
            if scenario.random.random() < 0.9:
                gradient = torch.from_numpy(scenario.values(outputs[0].shape)).to(outputs[0].dtype)
                for output in outputs:
                    output.backward(gradient)

    def step():
        stepping = scenario.random.random() < 0.9
        for emb in scenario.both:
            if stepping:
                emb.optimizer.step()
            emb.optimizer.zero_grad()

    scenario.run([forward, backward, step])
    step()
    graphs.clear()
    scenario.finish()
