"""Published models from PyPI, unedited, after `hr.optimize` and `hr.nn.attach_tables`; and one stand-in by itself.

The peer is the same model with sparse gradients, and torch's Adagrad for its embeddings.
"""

import copy
import importlib.util
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import hotrow as hr
from bench.harness import Case, Comparison, assert_close
from bench.suites.embeddings import Shape

ROWS, DIM, BATCH, FIELDS, NUMBERS, HISTORY = 100_000, 16, 1024, 26, 13, 50
Build = Callable[[], tuple[torch.nn.Module, Callable[[], Any]]]  # a model, and what draws its arguments


def _ids(*shape: int) -> torch.Tensor:
    return Shape(1, ROWS, DIM, torch.Size(shape).numel(), 1, zipf=1.1).draw()[0].view(shape)


def _ranker(make: Callable[[Any, list[Any], list[Any]], torch.nn.Module]) -> Any:
    from torch_rechub.basic.features import DenseFeature, SparseFeature
    from torch_rechub.models import ranking

    dense = [DenseFeature(f"d{n}") for n in range(NUMBERS)]
    sparse = [SparseFeature(f"s{n}", ROWS, DIM) for n in range(FIELDS)]
    draw = lambda: [{f.name: torch.rand(BATCH) for f in dense} | {f.name: _ids(BATCH) for f in sparse}]  # noqa: E731
    return make(ranking, dense, sparse), draw


def _with_history(make: Callable[..., torch.nn.Module], pooling: str) -> Any:
    import torch_rechub.models.matching
    import torch_rechub.models.ranking
    from torch_rechub.basic.features import SequenceFeature, SparseFeature

    user, item = ([SparseFeature(f"{side}{n}", ROWS, DIM) for n in range(3)] for side in ("user", "item"))
    history = [SequenceFeature(f"past {f.name}", ROWS, DIM, pooling, shared_with=f.name) for f in item]

    def draw() -> list[Any]:
        return [{f.name: _ids(BATCH) for f in user + item} | {f.name: _ids(BATCH, HISTORY) for f in history}]

    return make(torch_rechub.models, user, history, item), draw


def _dlrm() -> Any:
    import torchrec
    from torchrec.models.dlrm import DLRM

    names = [f"s{n}" for n in range(FIELDS)]
    configs = [torchrec.EmbeddingBagConfig(ROWS, 64, name, feature_names=[name]) for name in names]
    model = DLRM(torchrec.EmbeddingBagCollection(configs), NUMBERS, [512, 256, 64], [512, 256, 1])
    lengths = torch.full((FIELDS * BATCH,), 3)
    return model, lambda: [
        torch.rand(BATCH, NUMBERS),
        torchrec.KeyedJaggedTensor(names, _ids(3 * len(lengths)), None, lengths),
    ]


MLP = {"dims": [256, 128], "dropout": 0.2, "activation": "relu"}
MODELS: dict[str, Build] = {}
if importlib.util.find_spec("torchrec"):
    MODELS["DLRM"] = _dlrm
if importlib.util.find_spec("torch_rechub"):
    MODELS |= {
        "DeepFM": partial(_ranker, lambda zoo, dense, sparse: zoo.DeepFM(dense + sparse, sparse, MLP)),
        "DCN": partial(_ranker, lambda zoo, dense, sparse: zoo.DCN(dense + sparse, 3, MLP)),
        "Wide & Deep": partial(_ranker, lambda zoo, dense, sparse: zoo.WideDeep(dense, sparse, MLP)),
        "DIN": partial(
            _with_history,
            lambda zoo, *features: zoo.ranking.DIN(*features, {"dims": [256, 128]}, {"dims": [64, 32]}),
            "concat",
        ),
        "two towers": partial(
            _with_history, lambda zoo, user, history, item: zoo.matching.DSSM(user + history, item, MLP, MLP), "mean"
        ),
    }


def _step(model: torch.nn.Module, optimizers: list[Any], labels: torch.Tensor, arguments: list[Any]) -> None:
    F.mse_loss(model(*arguments).view(-1), labels).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def _remove(tables: hr.nn.Embeddings, directory: tempfile.TemporaryDirectory[str]) -> None:
    tables.close()
    directory.cleanup()


def training_step(build: Build) -> Case:
    theirs, draw = build()
    directory = tempfile.TemporaryDirectory()
    ours = hr.optimize(copy.deepcopy(theirs), tables=hr.Adagrad(0.05), path=directory.name, cache_bytes=2 << 30)
    weakref.finalize(ours, _remove, *hr.nn.tables_of(ours), directory)
    tables = [module for module in theirs.modules() if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)]
    for module in tables:
        module.sparse = True
    rows = {module.weight for module in tables}
    dense = [parameter for parameter in theirs.parameters() if parameter not in rows]
    their_optimizers = [torch.optim.Adam(dense, fused=True), torch.optim.Adagrad(list(rows), 0.05)]
    our_optimizers = [hr.nn.attach_tables(torch.optim.Adam(ours.parameters(), fused=True), ours)]
    inputs, labels = [draw() for _ in range(16)], torch.rand(BATCH).round()

    def check() -> None:
        with torch.no_grad():
            assert_close(ours.eval()(*inputs[0]), theirs.eval()(*inputs[0]), 1e-4)
        ours.train(), theirs.train()
        for arguments in inputs:  # into the cache
            _step(ours, our_optimizers, labels, arguments)

    peers = {"sparse torch": partial(_step, theirs, their_optimizers, labels)}
    return Case(inputs, partial(_step, ours, our_optimizers, labels), peers, check=check)


def one_call(count: int) -> Case:
    theirs = torch.nn.Embedding(ROWS, 64, sparse=True)
    ours, grad = hr.optimize(copy.deepcopy(theirs), tables=hr.SGD(0.1)), torch.randn(count, 64)

    def call(module: torch.nn.Module, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        (rows := module(ids)).backward(grad)
        weight.grad = None
        return rows

    inputs = [_ids(count) for _ in range(16)]
    return Case(inputs, partial(call, ours, ours.weight), {"Embedding": partial(call, theirs, theirs.weight)})


COMPARISONS = [
    Comparison("A published model's training step", {name: partial(training_step, b) for name, b in MODELS.items()}),
    Comparison("One stand-in, forward and backward", {f"{10**n:,} ids": partial(one_call, 10**n) for n in range(6)}),
]
