"""Tables as dictionaries, which follow docs/lifetimes.md, and a random program that runs on both."""

import copy
import math

import numpy as np
import torch
import torch.distributed as dist

import hotrow as hr

IDS = np.arange(160) * 0x1F3D5B79A1
TABLES = [
    hr.Table("both", 2**48, 3, init_range=1, admit_after=3, expire_after=6, max_rows=40),
    hr.Table("counted", 2**48, 2, "mean", init_range=1, admit_after=2, optimizer=hr.SGD(0.5)),
    hr.Table("aging", 2**48, 3, init_range=1, expire_after=4.5),
    hr.Table("plain", 2**48, 40, init_range=1),
]
OPTIMIZER = hr.Adagrad(0.5, eps=0.25)


class Model:
    def __init__(self):
        with hr.Embeddings([hr.Table(t.name, t.rows, t.dim, init_range=1) for t in TABLES], cache_bytes=0) as emb:
            self.first = {(t.name, id): row for t in TABLES for id, row in zip(IDS, emb.read_rows(t, IDS), strict=True)}
        self.rows, self.squares, self.times, self.counts, self.time = {}, {}, {}, {}, None

    def read(self, table, id):
        return self.rows.get((table.name, id), self.first[table.name, id] * (not table.admit_after))

    def _touch(self, key):
        self.counts.pop(key, None)
        self.times[key] = self.time
        return self.rows.setdefault(key, self.first[key].astype(float))

    def write(self, table, id, values):
        self._touch((table.name, id))[:] = values

    def update(self, table, ids, grads):
        for id in set(ids):
            key, grad = (table.name, id), grads[ids == id].sum(0)
            count = self.counts.get(key, (0,))[0] + (ids == id).sum()
            if key not in self.rows and count < (table.admit_after or 0):
                self.counts[key] = count, self.time
                continue
            self.squares[key] = self.squares.get(key, 0) + grad**2
            self._touch(key)[:] -= 0.5 * grad / (1 if table.optimizer else np.sqrt(self.squares[key]) + 0.25)

    def delete(self, key):
        for each in self.rows, self.squares, self.times, self.counts:
            each.pop(key, None)

    def advance(self, time):
        if self.time is None:
            self.times = dict.fromkeys(self.times, time)
            self.counts = {key: (count, time) for key, (count, _) in self.counts.items()}
        self.time, removed = time, {}
        for table in TABLES:
            life = table.expire_after or math.inf
            keys = [key for key in self.rows if key[0] == table.name]
            keys.sort(key=lambda key: (self.times[key], int(key[1]) * 0x9E3779B97F4A7C15 % 2**64))
            old = sum(time - self.times[key] > life for key in keys)
            removed[table.name] = max(old, len(keys) - (table.max_rows or len(keys)))
            waiting = [(key, then) for key, (_, then) in self.counts.items() if key[0] == table.name]
            faded = [key for key, then in waiting if time // (life / 3) - then // (life / 3) > 3]
            for key in keys[: removed[table.name]] + faded:
                self.delete(key)
        return removed


def everywhere(value):
    if not dist.is_initialized():
        return [value]
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def assert_agree(emb, model):
    assert emb.time == model.time
    for table in TABLES:
        exists = [(table.name, id) in model.rows for id in IDS]
        expected = np.array([model.read(table, id) for id in IDS])
        np.testing.assert_allclose(emb.read_rows(table, IDS), expected, atol=1e-4)
        assert emb.contains(table, IDS).tolist() == exists
        own = [row for ids, rows in emb.scan(table) for row in zip(ids.tolist(), rows.tolist(), strict=True)]
        scanned = sorted(row for rows in everywhere(own) for row in rows)
        assert [id for id, _ in scanned] == IDS[exists].tolist()
        np.testing.assert_allclose(
            np.reshape([row for _, row in scanned], (-1, table.dim)), expected[exists], atol=1e-4
        )
        assert sum(everywhere(emb.stats().waiting[table.name])) == sum(key[0] == table.name for key in model.counts)


def draw(rng):
    """Six bags of two ids for each table."""
    return {table.name: IDS[(rng.random((6, 2)) ** 2 * len(IDS)).astype(int)] for table in TABLES}


def own_batch(bags):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return hr.Batch.from_dict({name: ids[rank::ranks] for name, ids in bags.items()}), slice(rank, None, ranks), ranks


def step(emb, model, rng, prepared):
    """One update from several batches, whose gradients accumulate."""
    grads = [{table.name: rng.normal(size=(6, table.dim)) for table in TABLES} for _ in prepared]
    for (_, (batch, own, ranks)), grad in zip(prepared, grads, strict=True):
        emb(batch).backward(torch.from_numpy(np.hstack(list(grad.values()))[own] * ranks).float())
    if rng.integers(3) == 0:
        torch.nn.utils.clip_grad_value_(emb.parameters(), 100)  # which sums the gradient by row, and changes nothing
    emb.optimizer.step()
    for table in TABLES:
        ids = np.concatenate([bags[table.name].ravel() for bags, _ in prepared])
        terms = np.concatenate([grad[table.name].repeat(2, 0) for grad in grads])
        model.update(table, ids, terms / (2 if table.pooling == "mean" else 1))


def play(make, model, seed, rounds, durable):
    """Returns the tables, still open, and the model."""
    rng, emb, saved, ahead = np.random.default_rng(seed), make(), {}, []
    for _ in range(rounds):
        action, table, ids = rng.integers(24), TABLES[rng.integers(4)], rng.choice(IDS, rng.integers(12))
        while len(ahead) < 3:  # these stay in flight through whatever happens
            ahead.append((bags := draw(rng), own_batch(bags)))
            emb.prefetch(ahead[-1][1][0])
        if action < 3:
            assert emb.advance(time := (model.time or 0) + int(rng.integers(3))) == model.advance(time)
        elif action < 5:
            emb.delete_rows(table, ids)
            for id in ids:
                model.delete((table.name, id))
        elif action == 5:
            emb.write_rows(table, ids, values := rng.integers(2, size=(len(ids), table.dim)).astype(np.float32))
            for id, row in zip(ids, values, strict=True):
                model.write(table, id, row)
        elif action == 6:
            saved[emb.checkpoint()] = copy.deepcopy(model)
        elif action == 7 and saved:
            emb.restore(id := int(rng.choice(sorted(saved)[-2:])))
            saved[emb.checkpoint()] = copy.deepcopy(model := copy.deepcopy(saved[id]))
        elif action == 8 and durable:
            emb.close()
            emb, ahead = make(), []
        elif action == 9:
            emb.compact()
        elif action == 10:
            assert_agree(emb, model)
        else:
            step(emb, model, rng, [ahead.pop(0) for _ in range(1 + (action > 20))])
    assert_agree(emb, model)
    return emb, model
