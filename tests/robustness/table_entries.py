"""What describes tables and batches, and the methods of tables, each with good arguments and a reference."""

import dataclasses
import math
import operator
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

import hotrow as hr
from tests.robustness.function_entries import checked, count, integers, number, require
from tests.robustness.judge import Entry, Scene, exact, floats
from tests.robustness.variants import BAD_ID, BAD_TYPE, BAD_VALUE, HUGE, NEVER, TOO_LARGE, Variant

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
        for name in set(os.listdir()) - {"saved", "weights.safetensors"}:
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
    require(((ids := integers(ids)) >= -1).all())
    return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[ids] if (ids < len(rows)).all() else require(False)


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


def then_rows(method):
    """A call of the method that returns the tables' rows afterwards."""

    def call(emb, **arguments):
        getattr(emb, method)(**arguments)
        return all_rows(emb)

    return call


def method(name):
    return lambda emb, **arguments: getattr(emb, name)(**arguments)


def stepped_at(emb, lr):
    before = emb.lr
    try:
        emb.lr = lr
        emb.update(BATCH, floats(2, 7))
    except Exception:
        emb.lr = before
        raise
    return all_rows(emb)


def saved(emb, directory):
    emb.save(directory)
    with hr.Embeddings(TABLES) as copy:
        copy.load(directory)
        return all_rows(copy)


def quantized(emb, dtype, path):
    with emb.quantize(dtype, path) as copy:
        return all_rows(copy)


def exported(emb, file, **options):
    emb.export_safetensors(file, **options)
    return {key: rows for key, rows in sorted(safetensors.numpy.load_file(file).items()) if not key.endswith(".ids")}


def chosen(names):
    return {name: f"{name}.weight" for name in ROWS} if names is None else names


def is_path(path, good=None):
    require(os.fspath(path) and good in (None, os.fspath(path)))


def made(emb, **arguments):
    with type(emb)(**arguments) as other:
        return [(table.name, table.rows) for table in other.tables], other.lookup(BATCH).shape


def can_be_made(tables, optimizer, path, cache_bytes, seed, bounds_check, device, read_only):
    require(tables is TABLES and isinstance(optimizer, hr.SGD | None) and device == "cpu")
    require(
        bounds_check in ("fatal", "warning", "ignore") and (cache_bytes is None or operator.index(cache_bytes) >= 0)
    )
    operator.index(seed)
    return (path is None or is_path(path), [("a", 7), ("b", 5)], (2, 7))[1:]


def opened(emb, **arguments):
    with type(emb).open(**arguments) as other:
        return all_rows(other)


def can_be_opened(path, cache_bytes, read_only, device):
    is_path(path, "saved")
    require(device == "cpu" and (cache_bytes is None or operator.index(cache_bytes) >= 0))
    return wide(EARLIER)


def clipped(emb, model, **options):
    try:
        emb(BATCH).backward(torch.from_numpy(floats(2, 7)))
        return hr.nn.clip_grad_norm_(emb if model is MODEL else model, **options)
    finally:
        emb.zero_grad()


def gradient_norm(model, max_norm, norm_type, error_if_nonfinite):
    require(model is MODEL and number(max_norm) >= 0)
    stepped = update(BATCH, exact(floats(2, 7)), 1.0)
    grad = torch.cat([(exact(ROWS[name]) - stepped[name]).flatten() for name in ROWS])
    return grad.abs().max() * (grad / grad.abs().max()).norm(number(norm_type))


MODEL = torch.nn.Identity()  # stands for the scene's tables
MODULES = {"a": torch.nn.EmbeddingBag.from_pretrained(torch.from_numpy(ROWS["a"]), freeze=False)}
BAD_BATCHES = [
    Variant("a bad id", hr.Batch([7], [0, 1, 1]), BAD_ID),
    Variant("one bag", hr.Batch([1], [0, 1]), BAD_VALUE),
    Variant("another feature", hr.Batch.from_dict({"c": [1]}), BAD_VALUE),
]
BAD_NAMES = [
    Variant(repr(names), names, BAD_TYPE + BAD_VALUE)
    for names in ({"a": 3}, {"a": None}, {"c": "c"}, {"a": "x", "b": "x"}, {"a": "__metadata__"}, ["a"])
]
BAD_GRADS = [
    Variant(label, {"a": floats(2, 3), "b": grad}, refusals)
    for label, grad, refusals in (
        ("one too wide", floats(2, 5), BAD_VALUE),
        ("one of float64", floats(2, 4).astype(float), BAD_TYPE),
        ("an empty tuple", (), BAD_TYPE + BAD_VALUE),
        ("both kinds", torch.ones(2, 4), NEVER),
    )
] + [Variant("keys of two types", {3: None, "c": None}, BAD_TYPE + BAD_VALUE)]

METHODS = [
    Entry("Batch", lambda emb, **ids: emb.lookup(hr.Batch(**ids)), lookup, IDS),
    Entry(
        "Embeddings.lookup",
        method("lookup"),
        lambda batch: lookup(**the_batch(batch)),
        {"batch": BATCH},
        {"batch": BAD_BATCHES},
    ),
    Entry(
        "Embeddings.lookup_features",
        method("lookup_features"),
        lambda batch: lookup_features(**the_batch(batch)),
        {"batch": BATCH},
        {"batch": BAD_BATCHES},
    ),
    Entry(
        "Embeddings.prefetch",
        lambda emb, batch: emb.prefetch(batch) or emb.lookup(batch),
        lambda batch: lookup(**the_batch(batch)),
        {"batch": BATCH},
        {"batch": BAD_BATCHES},
    ),
    Entry(
        "Embeddings.pipeline",
        lambda emb, **arguments: [emb.lookup(batch) for batch in emb.pipeline(**arguments)],
        lambda loader, key, depth: [lookup(**the_batch(batch)) for batch in loader if operator.index(depth) >= 0],
        {"loader": [BATCH, BATCH], "key": None, "depth": 1},
        left_out=("key = <class",),  # what a caller's function raises is passed on
    ),
    Entry(
        "Embeddings.update",
        then_rows("update"),
        update,
        {"batch": BATCH, "grad": floats(2, 7)},
        {"batch": BAD_BATCHES, "grad": BAD_GRADS},
    ),
    Entry("Embeddings.lr", stepped_at, lambda lr: update(BATCH, exact(floats(2, 7)), lr), {"lr": 0.25}),
    Entry(
        "Embeddings.read_rows",
        method("read_rows"),
        lambda table, ids: rows_at(exact(ROWS[name_of(table)]), ids),
        {"table": "a", "ids": np.array([6, 0, 6])},
        {"table": [Variant(str(n), n, NEVER if n == 0 else BAD_VALUE) for n in (0, 2, -1, 2**64)]},
    ),
    Entry(
        "Embeddings.write_rows",
        then_rows("write_rows"),
        write_rows,
        {"table": "b", "ids": np.array([4, 0, 4]), "values": floats(3, 4)},
        {"values": [Variant("a ragged list", [[1.0] * 4, [1.0] * 4, [1.0]], BAD_VALUE)]},
    ),
    Entry(
        "Embeddings.export_weights",
        method("export_weights"),
        lambda table, out: exact(ROWS[name_of(table)]),
        {"table": "a", "out": np.zeros((7, 3), np.float32)},
        written=("out",),
    ),
    Entry(
        "Embeddings.import_weights", then_rows("import_weights"), import_weights, {"table": "a", "weights": -ROWS["a"]}
    ),
    Entry(
        "Embeddings.checkpoint",
        lambda emb, **arguments: emb.restore(emb.checkpoint(**arguments)),
        lambda extra, keep: extra if extra is None else bytes(memoryview(extra)),
        {"extra": b"bytes", "keep": True},
    ),
    Entry("Embeddings.restore", then_rows("restore"), lambda id: require(id in (1, None)) or wide(EARLIER), {"id": 1}),
    Entry(
        "Embeddings.release",
        lambda emb, id: emb.release(id) or emb.checkpoints(),
        lambda id: require(operator.index(id) == 1) or [],
        {"id": 1},
    ),
    Entry("Embeddings.save", saved, lambda directory: is_path(directory) or wide(ROWS), {"directory": Path("new")}),
    Entry(
        "Embeddings.load",
        then_rows("load"),
        lambda directory: is_path(directory, "saved") or wide(EARLIER),
        {"directory": Path("saved")},
    ),
    Entry(
        "Embeddings.restore_from",
        then_rows("restore_from"),
        lambda path, id: is_path(path, "saved") or require(id in (1, None)) or wide(EARLIER),
        {"path": Path("saved"), "id": 1},
    ),
    Entry(
        "Embeddings.quantize",
        quantized,
        lambda dtype, path: require(dtype == "int8") or (path is not None and is_path(path)) or wide(ROWS),
        {"dtype": "int8", "path": Path("new")},
        error=1 / 255,
    ),
    Entry(
        "Embeddings.export_safetensors",
        exported,
        lambda file, names, written_only: is_path(file) or {k: exact(ROWS[n]) for n, k in chosen(names).items()},
        {"file": Path("new"), "names": {"b": "key"}, "written_only": False},
        {"names": BAD_NAMES},
    ),
    Entry(
        "Embeddings.import_safetensors",
        then_rows("import_safetensors"),
        lambda file, names: wide(ROWS | {name: EARLIER[name] for name in chosen(names).keys()}),  # noqa: SIM118
        {"file": Path("weights.safetensors"), "names": {"b": "b.weight"}},
        {"names": BAD_NAMES},
    ),
    Entry(
        "Embeddings",
        made,
        can_be_made,
        {"tables": TABLES, "optimizer": hr.SGD(LR), "path": Path("new"), "cache_bytes": 1000, "seed": 3}
        | {"bounds_check": "warning", "device": "cpu", "read_only": False},
        {"tables": [Variant("one too wide", [hr.Table("a", HUGE, 2**24)] * 2, TOO_LARGE)]},
    ),
    Entry(
        "Embeddings.open",
        opened,
        can_be_opened,
        {"path": Path("saved"), "cache_bytes": 1000, "read_only": True, "device": "cpu"},
    ),
]

MODULE_METHODS = [
    Entry(
        "nn.Embeddings.rows",
        lambda emb, table, ids: (
            emb.rows(table, ids).flatten(0, -2) if getattr(ids, "ndim", 1) else emb.rows(table, ids)
        ),
        lambda table, ids: rows_at(
            exact(ROWS[name_of(table)]), range(7) if ids is None else ids.flatten() if hasattr(ids, "ndim") else ids
        ).reshape(*(-1,) * bool(getattr(ids, "ndim", 1)), 3),
        {"table": "a", "ids": np.array([6, 0, 6])},
    ),
    Entry(
        "nn.Embeddings.from_torch",
        lambda emb, modules, **options: all_rows(type(emb).from_torch(modules, **options)),
        lambda modules, optimizer, features: require(modules is MODULES) or {"a": exact(ROWS["a"])},
        {"modules": MODULES, "optimizer": hr.SGD(LR), "features": {"a": ["x", "y"]}},
        {"features": [Variant(repr(each), each, BAD_TYPE) for each in ({"a": 3}, {"a": [[]]}, {"a": "x"})]},
    ),
    Entry(
        "nn.clip_grad_norm_",
        clipped,
        gradient_norm,
        {"model": MODEL, "max_norm": 0.5, "norm_type": 2.0, "error_if_nonfinite": False},
        left_out=("norm_type = 1e+300", "norm_type = 1000000"),  # torch's norms overflow there
    ),
]


def described(**arguments):
    table = hr.Table(**arguments)
    return dataclasses.astuple(table)[:3], table.poolings, table.dtype, table.init_range


def description(name, rows, dim, pooling, features, dtype, init_range, trainable):
    features = [name] if features is None else features
    features = dict(features) if isinstance(features, Mapping) else dict.fromkeys(features, pooling)
    require(all(isinstance(each, str) for each in (name, *features)) and dtype == "float16")
    require({pooling, *features.values()} <= {"sum", "mean", None} and math.isfinite(init_range))
    return (name, count(rows), count(dim)), features, dtype, number(init_range)


def optimizer_entry(kind, **good):
    def settings(betas=None, **numbers):
        require(all(map(math.isfinite, numbers.values())) and (betas is None or (len(betas) == 2 and max(betas) < 1)))
        return {name: tuple(map(number, betas)) if name == "betas" else number(numbers[name]) for name in good}

    betas = [Variant(repr(pair), pair, BAD_TYPE + BAD_VALUE) for pair in ((1, 0.5), (0.5, math.nan), (0.5, "a"))]
    return Entry(kind.__name__, lambda **given: vars(kind(**given)), settings, good, {"betas": betas})


def ids_by_name(features):
    batch = hr.Batch.from_dict(features)
    return batch.indices, batch.offsets


def bags_by_name(features):
    bags = []
    for name, given in features.items():
        require(isinstance(name, str))
        if isinstance(given, tuple):
            ids, offsets = exact(given[0]), checked(exact(given[1]), len(given[0]))
            bags += integers(ids).split(offsets.diff().tolist()) if len(offsets) > 1 else []
        else:
            bags += [
                integers(torch.as_tensor(bag, dtype=None if np.size(np.asarray(bag)) else int).reshape(-1))
                for bag in given
            ]
    return torch.cat([integers([]), *bags]), torch.tensor([0, *map(len, bags)]).cumsum(0)


def hashed(values, rows):
    """tests/embeddings holds the hash of one value to its definition."""
    values = np.array(values.numpy() if isinstance(values, torch.Tensor) else values, object)
    ids = [int(hr.hash_ids([value], count(rows))[0]) for value in values.flat]
    return torch.tensor(ids, dtype=int).reshape(values.shape)


def bounds_checked(rows_per_table, indices, offsets, mode):
    require(mode == "fatal")
    indices, offsets = integers(indices), checked(offsets, len(indices))
    samples = (len(offsets) - 1) // len(rows_per_table)
    rows = integers(rows_per_table).repeat_interleave(samples).repeat_interleave(offsets.diff())
    return require(((indices >= -1) & (indices < rows)).all()) or 0


def repaired(rows_per_table, indices, offsets):
    hr.bounds_check_indices(rows_per_table, indices, offsets, "ignore")
    return bounds_checked(*map(exact, (rows_per_table, indices, offsets)), "fatal")


BOUNDS = {"rows_per_table": np.array([7, 5]), "indices": IDS["indices"], "offsets": IDS["offsets"]}
MIXED_BAGS = [[[1], 2], [1, [2]], [[1], None], [[[1]]], [[1], "ab"], [[2**70]], [np.ones((1, 1), int)], [b"ab"]]

DESCRIPTIONS = [
    Entry(
        "Table",
        described,
        description,
        {"name": "t", "rows": 9, "dim": 4, "pooling": "mean", "features": ["x", "y"], "dtype": "float16"}
        | {"init_range": 0.5, "trainable": True},
    ),
    optimizer_entry(hr.SGD, lr=0.5, weight_decay=0.25),
    optimizer_entry(hr.Adagrad, lr=0.5, eps=0.125, weight_decay=0.25),
    optimizer_entry(hr.RowwiseAdagrad, lr=0.5, eps=0.125, weight_decay=0.25),
    optimizer_entry(hr.Adam, lr=0.5, betas=(0.5, 0.75), eps=0.125, weight_decay=0.25),
    Entry("Batch.from_dict", ids_by_name, bags_by_name, {"features": {"a": [[1, 2], []], "b": [3, 4]}}),
    Entry(
        "Batch.from_dict",
        lambda ids: ids_by_name({"a": ids}),
        lambda ids: bags_by_name({"a": ids}),
        {"ids": np.array([[1, 2], [3, 4], [5, 6]])},
        {"ids": [Variant(repr(bags), bags, BAD_TYPE + BAD_VALUE) for bags in MIXED_BAGS]},
    ),
    Entry(
        "Batch.from_dict",
        lambda **pair: ids_by_name({"a": tuple(pair.values())}),
        lambda **pair: bags_by_name({"a": tuple(pair.values())}),
        {"indices": IDS["indices"], "offsets": IDS["offsets"]},
    ),
    Entry("hash_ids", hr.hash_ids, hashed, {"values": np.array([[7, 0], [2**30, 5]]), "rows": 1000}),
    Entry("bounds_check_indices", hr.bounds_check_indices, bounds_checked, BOUNDS | {"mode": "fatal"}),
    Entry("bounds_check_indices", repaired, lambda **_: 0, BOUNDS, written=("indices", "offsets")),
]
