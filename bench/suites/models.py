"""Published models from PyPI, unedited, after `hr.optimize` and `hr.nn.attach_tables`; and one stand-in by itself.

The peer is the same model with Adagrad for its embeddings: FBGEMM's fused one in TorchRec's DLRM, and otherwise torch's
on sparse gradients. Inductor compiles neither, so the compiled peer leaves the lookups out of its graphs.
"""

import copy
import importlib.util
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import hotrow as hr
from bench.harness import Case, Comparison, assert_close
from bench.suites.embeddings import LR, Shape
from bench.torch_at_its_best import FLOAT32, Forward, Precision, both_ways, compiled, eager, in_both_precisions, warm_up

ROWS, DIM, BATCH, FIELDS, NUMBERS, HISTORY = 100_000, 16, 1024, 26, 13, 50
MLP = {"dims": [256, 128], "dropout": 0.2, "activation": "relu"}


class Published(NamedTuple):
    model: torch.nn.Module
    draw: Callable[[], list[Any]]  # its arguments
    speed_up_tables: Callable[[Any], list[torch.optim.Optimizer]]  # for the peer; returns the optimizers that they need


def _ids(*shape: int) -> torch.Tensor:
    return Shape(1, ROWS, DIM, torch.Size(shape).numel(), 1, zipf=1.1).draw()[0].view(shape)


def _make_sparse(model: Any) -> list[torch.optim.Optimizer]:
    tables = model.embedding.embed_dict.values()
    for table in tables:
        table.sparse = True
    model.embedding.forward = torch.compiler.disable(model.embedding.forward)
    return [torch.optim.Adagrad([table.weight for table in tables], LR)]


def _fuse(model: Any) -> list[torch.optim.Optimizer]:
    from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

    weights = model.state_dict()
    fuse_embedding_optimizer(model, torch.optim.Adagrad, {"lr": LR}, torch.device("cpu")).load_state_dict(weights)
    tables = model.sparse_arch.embedding_bag_collection
    # SparseArch would split the result by feature and join it again, in the same order.
    model.sparse_arch.forward = torch.compiler.disable(lambda ids: tables(ids).values().view(BATCH, FIELDS, -1))
    return []


def _ranker(make: Callable[[Any, list[Any], list[Any]], torch.nn.Module]) -> Published:
    from torch_rechub.basic.features import DenseFeature, SparseFeature
    from torch_rechub.models import ranking

    dense = [DenseFeature(f"d{n}") for n in range(NUMBERS)]
    sparse = [SparseFeature(f"s{n}", ROWS, DIM) for n in range(FIELDS)]
    draw = lambda: [{f.name: torch.rand(BATCH) for f in dense} | {f.name: _ids(BATCH) for f in sparse}]  # noqa: E731
    return Published(make(ranking, dense, sparse), draw, _make_sparse)


def _with_history(make: Callable[..., torch.nn.Module], pooling: str) -> Published:
    import torch_rechub.models.matching
    import torch_rechub.models.ranking
    from torch_rechub.basic.features import SequenceFeature, SparseFeature

    user, item = ([SparseFeature(f"{side}{n}", ROWS, DIM) for n in range(3)] for side in ("user", "item"))
    history = [SequenceFeature(f"past {f.name}", ROWS, DIM, pooling, shared_with=f.name) for f in item]

    def draw() -> list[Any]:
        return [{f.name: _ids(BATCH) for f in user + item} | {f.name: _ids(BATCH, HISTORY) for f in history}]

    return Published(make(torch_rechub.models, user, history, item), draw, _make_sparse)


def _dlrm() -> Published:
    import torchrec
    from torchrec.models.dlrm import DLRM

    names = [f"s{n}" for n in range(FIELDS)]
    configs = [torchrec.EmbeddingBagConfig(ROWS, 64, name, feature_names=[name]) for name in names]
    model = DLRM(torchrec.EmbeddingBagCollection(configs), NUMBERS, [512, 256, 64], [512, 256, 1])
    lengths = torch.full((FIELDS * BATCH,), 3)

    def draw() -> list[Any]:
        return [torch.rand(BATCH, NUMBERS), torchrec.KeyedJaggedTensor(names, _ids(3 * len(lengths)), None, lengths)]

    return Published(model, draw, _fuse)


MODELS: dict[str, Callable[[], Published]] = {}
COMPILED_MODELS: dict[str, Callable[[], Published]] = {}  # on hotrow's side too
if importlib.util.find_spec("torchrec"):
    MODELS["DLRM"] = _dlrm
if importlib.util.find_spec("torch_rechub"):
    MODELS |= {
        "DeepFM": partial(_ranker, lambda zoo, dense, sparse: zoo.DeepFM(dense + sparse, sparse, MLP)),
        "DCN": partial(_ranker, lambda zoo, dense, sparse: zoo.DCN(dense + sparse, 3, MLP)),
        "Wide & Deep": partial(_ranker, lambda zoo, dense, sparse: zoo.WideDeep(dense, sparse, MLP)),
        "two towers": partial(
            _with_history, lambda zoo, user, history, item: zoo.matching.DSSM(user + history, item, MLP, MLP), "mean"
        ),
    }
    # Most of DIN's time goes to torch's elementwise operators, which only compiling fuses. Its two graphs take half a
    # minute to compile, so it runs in float32 alone.
    COMPILED_MODELS["DIN"] = partial(
        _with_history,
        lambda zoo, *features: zoo.ranking.DIN(*features, {"dims": [256, 128]}, {"dims": [64, 32]}),
        "concat",
    )


def _step(optimizers: list[Any], labels: torch.Tensor, forward: Forward, arguments: list[Any]) -> None:
    F.mse_loss(forward(*arguments).view(-1).float(), labels).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def _remove(tables: hr.nn.Embeddings, directory: tempfile.TemporaryDirectory[str]) -> None:
    tables.close()
    directory.cleanup()


def training_step(build: Callable[[], Published], our_way: Callable[[Forward], Forward], precision: Precision) -> Case:
    theirs, draw, speed_up_tables = build()
    directory = tempfile.TemporaryDirectory()
    ours = hr.optimize(copy.deepcopy(theirs), tables=hr.Adagrad(LR), path=directory.name, cache_bytes=2 << 30)
    weakref.finalize(ours, _remove, *hr.nn.tables_of(ours), directory)
    dense = [parameter for name, parameter in theirs.named_parameters() if "embedding" not in name]
    their_optimizers = [torch.optim.Adam(dense, fused=True), *speed_up_tables(theirs)]
    our_optimizers = [hr.nn.attach_tables(torch.optim.Adam(ours.parameters(), fused=True), ours)]
    inputs, labels = [draw() for _ in range(16)], torch.rand(BATCH).round()

    def check() -> None:
        with torch.no_grad():
            assert_close(
                *(precision.applied_to(each.eval())(*inputs[0]) for each in (ours, theirs)), precision.tolerance
            )
        ours.train(), theirs.train()
        warm_up(case, inputs)

    peers = both_ways("torch", theirs, precision, lambda forward: partial(_step, their_optimizers, labels, forward))
    case = Case(inputs, partial(_step, our_optimizers, labels, precision.applied_to(our_way(ours))), peers, check=check)
    return case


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
    *in_both_precisions(
        "A published model's training step, hotrow eager",
        {name: partial(training_step, build, eager) for name, build in MODELS.items()},
    ),
    Comparison(
        "A published model's training step, hotrow compiled, float32",
        {name: partial(training_step, build, compiled, FLOAT32) for name, build in COMPILED_MODELS.items()},
    ),
    Comparison("One stand-in, forward and backward", {f"{10**n:,} ids": partial(one_call, 10**n) for n in range(6)}),
]
