"""Tables in float64, one id at a time, and the random batches that the tests feed them."""

from collections import defaultdict

import numpy as np

import hotrow as hr

OPTIMIZERS = [
    hr.SGD(0.3, weight_decay=0.1),
    hr.Adagrad(0.2, eps=0.1, weight_decay=0.1, initial_accumulator_value=0.3),
    hr.RowwiseAdagrad(0.2, eps=0.1, weight_decay=0.1, initial_accumulator_value=0.3),
    hr.Adam(0.1, betas=(0.8, 0.9), eps=0.1, weight_decay=0.1),
    hr.Ftrl(0.4, l1=0.3, l2=0.2, beta=0.5),
]


def filled(table, optimizer=None, kind=hr.Embeddings, others=(), **options):
    """Tables in which row i is filled with i + 1."""
    emb = kind([table, *others], optimizer, **options)
    for each in emb.tables:
        values = np.arange(1, each.rows + 1, dtype=np.float32)[:, None].repeat(each.dim, 1)
        emb.write_rows(each.name, np.arange(each.rows), values)
    return emb


def all_rows(emb):
    return [np.asarray(emb.read_rows(table.name, np.arange(table.rows))) for table in emb.tables]


def random_feature(rng, rows, samples, longest=5, weighted=False):
    offsets = np.concatenate([[0], rng.integers(0, longest + 1, samples).cumsum()])
    ids = rng.integers(-1, rows, offsets[-1])
    return (ids, offsets, rng.normal(size=len(ids)).astype(np.float32)) if weighted else (ids, offsets)


def random_features(rng, tables, samples, longest=5, weighted=False):
    return {
        name: random_feature(rng, table.rows, samples, longest, weighted) for table in tables for name in table.poolings
    }


class Reference:
    def __init__(self, emb, optimizer=None):
        self.tables, self.optimizer = emb.tables, optimizer
        self.rows = [rows.astype(np.float64) for rows in all_rows(emb)]
        self.first = [np.zeros_like(rows) for rows in self.rows]
        self.second = [np.zeros_like(rows) for rows in self.rows]
        self.steps = [0] * len(self.tables)

    def _features(self, features):
        """Name, table, number of output rows, and the (output row, id, factor) terms of each feature."""
        for number, table in enumerate(self.tables):
            for name, pooling in table.poolings.items():
                if name not in features:
                    continue
                ids, offsets, *weights = features[name]
                terms = []
                for bag in range(len(offsets) - 1):
                    items = [p for p in range(offsets[bag], offsets[bag + 1]) if ids[p] != -1]
                    for p in items:
                        factor = (float(weights[0][p]) if weights else 1.0) / (len(items) if pooling == "mean" else 1)
                        terms.append((bag if pooling else p, ids[p], factor))
                yield name, number, len(offsets) - 1 if pooling else len(ids), terms

    def lookup(self, features):
        outputs = {}
        for name, table, count, terms in self._features(features):
            outputs[name] = np.zeros((count, self.tables[table].dim))
            for row, id, factor in terms:
                outputs[name][row] += factor * self.rows[table][id]
        return outputs

    def update(self, features, grads):
        sums = {}
        for name, table, _, terms in self._features(features):
            if name in grads and self.tables[table].trainable:
                by_id = sums.setdefault(table, defaultdict(float))
                for row, id, factor in terms:
                    by_id[id] = by_id[id] + factor * grads[name][row].astype(np.float64)
        for table, by_id in sums.items():
            self.steps[table] += 1
            for id, grad in by_id.items():
                row, *state = self.rows[table][id], self.first[table][id], self.second[table][id]
                if isinstance(self.optimizer, hr.Ftrl):
                    row[:] = self._follow_the_leader(grad, row, *state)
                else:
                    direction = self._direction(grad, *state, self.steps[table])
                    row -= self.optimizer.lr * (direction + self.optimizer.weight_decay * row)

    def _follow_the_leader(self, grad, row, z, n):
        """Algorithm 1 of McMahan et al., 2013."""
        alpha, l1, l2, beta = vars(self.optimizer).values()
        z += grad - (np.sqrt(n + grad**2) - np.sqrt(n)) / alpha * row
        n += grad**2
        return np.where(np.abs(z) <= l1, 0, -(z - np.sign(z) * l1) / ((beta + np.sqrt(n)) / alpha + l2))

    def _direction(self, grad, first, second, step):
        optimizer = self.optimizer
        if isinstance(optimizer, hr.SGD):
            return grad
        if isinstance(optimizer, hr.Adam):
            beta1, beta2 = optimizer.betas
            first[:] = beta1 * first + (1 - beta1) * grad
            second[:] = beta2 * second + (1 - beta2) * grad**2
            return first / (1 - beta1**step) / (np.sqrt(second / (1 - beta2**step)) + optimizer.eps)
        second += np.mean(grad**2) if isinstance(optimizer, hr.RowwiseAdagrad) else grad**2
        return grad / (np.sqrt(optimizer.initial_accumulator_value + second) + optimizer.eps)


def values_of(outputs):
    return {name: output[0] if isinstance(output, tuple) else output for name, output in outputs.items()}
