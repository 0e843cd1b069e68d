"""The methods of tables, each with good arguments and a reference. A call gets the tables first."""

import dataclasses
import math
import operator
import os
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

import hotrow as hr
from tests.robustness.function_entries import number, require, top_k
from tests.robustness.judge import Entry, exact, floats
from tests.robustness.tables import (
    BATCH,
    EARLIER,
    IDS,
    LR,
    ROWS,
    TABLES,
    all_rows,
    import_weights,
    lookup,
    lookup_features,
    name_of,
    rows_at,
    rows_of_any_shape,
    the_batch,
    update,
    wide,
    write_rows,
)
from tests.robustness.variants import BAD_ID, BAD_TYPE, BAD_VALUE, HUGE, NEVER, TOO_LARGE, Variant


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


def named(tables):
    return ROWS if tables is None else map(name_of, [tables] if isinstance(tables, str | int) else tables)


def deleted(emb, table, ids):
    emb.delete_rows(table, ids)
    return emb.contains(table, range(len(ROWS[name_of(table)]))) * 1.0


def is_among(table, ids):
    rows = torch.arange(len(ROWS[name_of(table)]), dtype=float) + 1
    return torch.isin(rows, rows_at(rows[:, None], ids))


def scanned(emb, table):
    ids, rows = map(np.concatenate, zip(*emb.scan(table), strict=True))
    return rows[np.argsort(ids)]


def advanced(emb, time):
    (other := type(emb)(TABLES)).advance(time)
    return float(other.time)


def finite(time):
    return require(math.isfinite(time)) or float(time)


def rate_set(emb, table, value):
    (other := type(emb)([dataclasses.replace(each, optimizer=hr.SGD(1)) for each in TABLES])).set_lr(table, value)
    return other.get_lr(table)


def saved(emb, directory):
    emb.save(directory)
    with hr.Embeddings(TABLES) as copy:
        copy.load(directory)
        return all_rows(copy)


def quantized(emb, dtype, path):
    with emb.quantize(dtype, path) as copy:
        return all_rows(copy)


def published(emb, url, extra, **options):
    emb.publish(url, extra, **options)
    with hr.Embeddings.follow(url) as replica:
        rows = all_rows(replica)
    shutil.rmtree(url)
    return rows


def can_be_published(url, extra, dtype, full, take_over, storage_options):
    require(isinstance(extra, bytes | None) and dtype in ("int8", None) and isinstance(storage_options, dict | None))
    return require_path(url) or wide(ROWS)


def followed(emb, **arguments):
    with hr.Embeddings.follow(**arguments) as replica:
        return all_rows(replica)


def can_be_followed(url, path, cache_bytes, device, bounds_check, storage_options):
    require(device == "cpu" and bounds_check in ("fatal", "warning", "ignore"))
    require((cache_bytes is None or operator.index(cache_bytes) >= 0) and isinstance(storage_options, dict | None))
    return require_path(url, "published") or (path is not None and require_path(path)) or wide(EARLIER)


def exported(emb, file, **options):
    emb.export_safetensors(file, **options)
    return {key: rows for key, rows in sorted(safetensors.numpy.load_file(file).items()) if not key.endswith(".ids")}


def chosen(names):
    return {name: f"{name}.weight" for name in ROWS} if names is None else names


def require_path(path, good=None):
    require(os.fspath(path) and good in (None, os.fspath(path)))


def made(emb, **arguments):
    with type(emb)(**arguments) as other:
        return [(table.name, table.rows) for table in other.tables], other.lookup(BATCH).shape


def can_be_made(tables, optimizer, path, cache_bytes, seed, bounds_check, device, read_only):
    require(tables is TABLES and isinstance(optimizer, hr.SGD | None) and device == "cpu")
    require(bounds_check in ("fatal", "warning", "ignore"))
    require(cache_bytes is None or operator.index(cache_bytes) >= 0)
    operator.index(seed)
    if path is not None:
        require_path(path)
    return [("a", 7), ("b", 5)], (2, 7)


def opened(emb, **arguments):
    with type(emb).open(**arguments) as other:
        return all_rows(other)


def can_be_opened(path, cache_bytes, read_only, device):
    require_path(path, "saved")
    require(device == "cpu" and (cache_bytes is None or operator.index(cache_bytes) >= 0))
    return wide(EARLIER)


def swapped(_, **options):
    module = hr.optimize(torch.nn.Embedding.from_pretrained(torch.from_numpy(ROWS["a"].copy())), **options)
    rows = module(torch.arange(7))
    for tables in hr.nn.tables_of(module):
        tables.close()
    return rows


def can_be_swapped(tables, path, cache_bytes, init_range, seed):
    require(isinstance(tables, hr.SGD) and math.isfinite(number(init_range)))
    can_be_made(TABLES, tables, path, cache_bytes, seed, "fatal", "cpu", False)
    return exact(ROWS["a"])


def attached(_, optimizer, model):
    emb = hr.nn.Embeddings(TABLES, hr.SGD(LR))
    optimizer = torch.optim.SGD(emb.parameters()) if optimizer is OPTIMIZER else optimizer
    return hr.nn.attach_tables(optimizer, emb if model is MODEL else model).param_groups[-1]["lr"]


def counting(find):
    return lambda emb, model: len(find(emb if model is MODEL else model))


def one(model):
    require(model is MODEL)
    return 1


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
    Entry(
        "Embeddings.save", saved, lambda directory: require_path(directory) or wide(ROWS), {"directory": Path("new")}
    ),
    Entry(
        "Embeddings.load",
        then_rows("load"),
        lambda directory, tables: (
            require_path(directory, "saved") or wide(ROWS | {n: EARLIER[n] for n in named(tables)})
        ),
        {"directory": Path("saved"), "tables": ["b"]},
    ),
    Entry(
        "Embeddings.delete_rows",
        deleted,
        lambda table, ids: 1.0 - 1.0 * is_among(table, ids),
        {"table": "a", "ids": np.array([6, 0])},
    ),
    Entry(
        "Embeddings.contains",
        lambda emb, **arguments: emb.contains(**arguments) * 1.0,
        lambda table, ids: rows_at(torch.ones(len(ROWS[name_of(table)]), 1, dtype=float), ids)[:, 0],
        {"table": "a", "ids": np.array([6, -1, 0])},
    ),
    Entry("Embeddings.scan", scanned, lambda table: exact(ROWS[name_of(table)]), {"table": "a"}),
    Entry("Embeddings.advance", advanced, finite, {"time": 2.5}),
    Entry("Embeddings.get_lr", method("get_lr"), lambda table: name_of(table) and LR, {"table": "a"}),
    Entry(
        "Embeddings.set_lr",
        rate_set,
        lambda table, value: name_of(table) and number(value),
        {"table": "a", "value": 0.5},
    ),
    Entry(
        "Embeddings.restore_from",
        then_rows("restore_from"),
        lambda path, id: require_path(path, "saved") or require(id in (1, None)) or wide(EARLIER),
        {"path": Path("saved"), "id": 1},
    ),
    Entry(
        "Embeddings.quantize",
        quantized,
        lambda dtype, path: require(dtype == "int8") or (path is not None and require_path(path)) or wide(ROWS),
        {"dtype": "int8", "path": Path("new")},
        error=1 / 255,
    ),
    Entry(
        "Embeddings.publish",
        published,
        can_be_published,
        {"url": Path("new"), "extra": b"x", "dtype": "int8", "full": False, "take_over": False, "storage_options": {}},
        error=1 / 255,
    ),
    Entry(
        "Embeddings.follow",
        followed,
        can_be_followed,
        {"url": Path("published"), "path": Path("new"), "cache_bytes": 1000, "device": "cpu"}
        | {"bounds_check": "warning", "storage_options": {}},
    ),
    Entry(
        "Embeddings.top_k",
        method("top_k"),
        lambda table, queries, k, exclude: top_k(queries, exact(ROWS[name_of(table)]), k, exclude),
        {"table": "a", "queries": floats(2, ROWS["a"].shape[1]), "k": 3, "exclude": ([0, 4, 1], [0, 2, 3])},
    ),
    Entry(
        "Embeddings.export_safetensors",
        exported,
        lambda file, names, written_only: require_path(file) or {k: exact(ROWS[n]) for n, k in chosen(names).items()},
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

OPTIMIZER = object()  # stands for a new one
MODULE_METHODS = [
    Entry("nn.Embeddings.rows", method("rows"), rows_of_any_shape, {"table": "a", "ids": np.array([6, 0, 6])}),
    Entry(
        "nn.Embeddings.from_torch",
        lambda emb, modules, **options: all_rows(type(emb).from_torch(modules, **options)),
        lambda modules, optimizer, features: require(modules is MODULES) or {"a": exact(ROWS["a"])},
        {"modules": MODULES, "optimizer": hr.SGD(LR), "features": {"a": ["x", "y"]}},
        {"features": [Variant(repr(each), each, BAD_TYPE) for each in ({"a": 3}, {"a": [[]]}, {"a": "x"})]},
    ),
    Entry(
        "optimize",
        swapped,
        can_be_swapped,
        {"tables": hr.SGD(LR), "path": Path("new"), "cache_bytes": 1000, "init_range": 0.5, "seed": 3},
    ),
    Entry(
        "nn.attach_tables",
        attached,
        lambda optimizer, model: require(optimizer is OPTIMIZER) or one(model) * LR,
        {"optimizer": OPTIMIZER, "model": MODEL},
    ),
    Entry("nn.tables_of", counting(hr.nn.tables_of), one, {"model": MODEL}),
    Entry("nn.table_parameters", counting(hr.nn.table_parameters), one, {"model": MODEL}),
    Entry(
        "nn.clip_grad_norm_",
        clipped,
        gradient_norm,
        {"model": MODEL, "max_norm": 0.5, "norm_type": 2.0, "error_if_nonfinite": False},
        left_out=("norm_type = 1e+300", "norm_type = 1000000"),  # torch's norms overflow there
    ),
]
