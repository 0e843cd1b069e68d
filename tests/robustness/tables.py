"""The tables that methods are tried on, and what their lookups and updates must give."""

import os
import shutil
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
import torch

import hotrow as hr
from tests.robustness.function_entries import checked, count, integers, number, require
from tests.robustness.judge import Scene, exact, floats

TABLES = [hr.Table("a", 7, 3), hr.Table("b", 5, 4, "mean")]
LR = 0.5
# The scene's tables hold ROWS. Their checkpoint 1, the copy "saved" and "weights.safetensors" hold EARLIER.
ROWS = {"a": floats(7, 3), "b": floats(5, 4)}
EARLIER = {name: rows + 1 for name, rows in ROWS.items()}
IDS = {"indices": np.array([6, 0, 0, 4, 1, 4]), "offsets": np.array([0, 3, 3, 4, 6]), "weights": floats(6)}
BATCH = hr.Batch(**IDS)


def all_rows(emb):
    return {table.name: emb.read_rows(table.name, np.arange(table.rows)) for table in emb.tables}


class Tables(Scene):
    """Tables of one kind, in the working directory, which must be empty."""

    def __init__(self, kind, **options):
        self.kind, self.options, self.emb = kind, options, None
        with kind(TABLES, hr.SGD(LR), path="saved") as source:
            self._fill(source)
            source.publish("published")
        safetensors.numpy.save_file({f"{name}.weight": rows for name, rows in EARLIER.items()}, "weights.safetensors")
        self.reset()

    @staticmethod
    def _fill(emb):
        for name, rows in EARLIER.items():
            emb.write_rows(name, np.arange(len(rows)), rows)
        emb.checkpoint(b"extra")

    def reset(self):
        if self.emb is not None:
            self.emb.close()
        for name in set(os.listdir()) - {"saved", "published", "weights.safetensors"}:
            (shutil.rmtree if os.path.isdir(name) else os.remove)(name)
        self.emb = self.kind(TABLES, hr.SGD(LR), **self.options)
        self._fill(self.emb)
        for name, rows in ROWS.items():
            self.emb.write_rows(name, np.arange(len(rows)), rows)

    def call(self, entry, arguments):
        return entry.call(self.emb, **arguments)

    def state(self):
        rows = [np.asarray(rows).tobytes() for rows in all_rows(self.emb).values()]
        return rows, self.emb.checkpoints(), self.emb.lr, sorted(os.listdir()), self.emb.stats().pending_bytes


def wide(tables):
    return {name: exact(rows) for name, rows in tables.items()}


def name_of(table):
    return table if isinstance(table, str) else "ab"[count(table, 0)]


def rows_at(rows, ids):
    ids = integers(ids)
    require(((ids >= -1) & (ids < len(rows))).all())
    return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[ids]


def rows_of_any_shape(table, ids):
    rows = exact(ROWS[name_of(table)])
    if isinstance(ids, torch.Tensor):
        return rows_at(rows, ids.flatten()).view(*ids.shape, rows.shape[1])
    return rows if ids is None else rows_at(rows, ids)


def lookup_features(indices, offsets, weights, tables=None):
    tables, indices, offsets = tables or wide(ROWS), integers(indices), checked(offsets, len(indices)).tolist()
    weights = torch.ones(len(indices)) if weights is None else torch.as_tensor(weights, dtype=torch.float64)
    samples, rest = divmod(len(offsets) - 1, 2)
    require(not rest and weights.shape == indices.shape)
    pooled = {name: [rows[:0]] for name, rows in tables.items()}
    for bag in range(2 * samples):
        name, span = "ab"[bag // samples], slice(offsets[bag], offsets[bag + 1])
        items = indices[span] != -1
        total = (rows_at(tables[name], indices[span][items]) * weights[span][items, None]).sum(0, keepdim=True)
        pooled[name].append(total / max(items.sum(), 1) if name == "b" else total)
    return {name: torch.cat(parts) for name, parts in pooled.items()}


def lookup(**batch):
    return torch.cat(list(lookup_features(**batch).values()), 1)


def the_batch(batch):
    require(batch is BATCH)
    return wide(IDS)


def update(batch, grad, lr=LR):
    tables = {name: rows.requires_grad_() for name, rows in wide(ROWS).items()}
    outputs = lookup_features(**the_batch(batch), tables=tables)
    if not isinstance(grad, Mapping):
        grad = dict(zip("ab", grad.split([3, 4], 1), strict=True))
    for name, its_grad in grad.items():
        if its_grad is not None:
            outputs[name].backward(exact(its_grad))
    return {
        name: (rows - (0 if rows.grad is None else number(lr) * rows.grad)).detach() for name, rows in tables.items()
    }


def write_rows(table, ids, values):
    tables, values = wide(ROWS), torch.as_tensor(values, dtype=torch.float64)
    rows = tables[name_of(table)]
    require(values.shape == rows_at(rows, ids).shape)
    for id, row in zip(ids, values, strict=True):
        if id != -1:
            rows[id] = row
    return tables


def import_weights(table, weights):
    require(weights.shape == ROWS[name_of(table)].shape)
    return wide(ROWS) | {name_of(table): weights}
