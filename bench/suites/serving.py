"""Scoring a DLRM, and the cost of starting up and of the smallest calls.

Every contender starts from ndarrays and ends with one. The peers get their fastest form of the model: all tables in one
weight, one static shape for each batch size, and frozen weights.
"""

import io
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import hotrow as hr
from bench.harness import Case, Comparison
from bench.suites.dlrm import DENSE_FEATURES, DenseLayers, Shape
from hotrow.examples.score import Scorer

MODELS = {
    "Criteo": Shape(dim=16, bag=1, bottom=(512, 256, 64), top=(512, 256), rows=100_000),
    "the example's, 4 ids a bag": Shape(dim=16, bag=4, bottom=(64,), top=(128, 64), tables=8, rows=100_000),
}
BATCH_SIZES = 1, 8, 64, 512


class Request(NamedTuple):
    dense: np.ndarray
    indices: np.ndarray  # feature-major
    offsets: np.ndarray
    ids: np.ndarray  # the same for the peers: [samples, tables, bag], into the joined weight


def requests(shape: Shape, samples: int) -> list[Request]:
    def make() -> Request:
        ids = np.random.randint(shape.rows, size=(shape.tables, samples, shape.bag))
        joined = (ids + np.arange(shape.tables)[:, None, None] * shape.rows).transpose(1, 0, 2).copy()
        dense = np.random.randn(samples, DENSE_FEATURES).astype(np.float32)
        return Request(dense, ids.reshape(-1), np.arange(0, ids.size + 1, shape.bag), joined)

    return [make() for _ in range(max(16_384 // samples, 32))]


class TorchScorer(torch.nn.Module):
    def __init__(self, shape: Shape, rows: torch.Tensor, gathers: bool) -> None:
        super().__init__()
        layers = DenseLayers(shape, ours=False)
        self.bottom, self.top, self.gathers = layers.bottom, layers.top, gathers
        self.rows = torch.nn.Parameter(rows)
        first, second = torch.tril_indices(shape.tables + 1, shape.tables + 1, -1)
        self.register_buffer("pairs", first * (shape.tables + 1) + second)
        self.eval().requires_grad_(False)

    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if self.gathers:
            pooled = F.embedding(ids, self.rows).sum(2)
        else:
            pooled = F.embedding_bag(ids.flatten(0, 1), self.rows, mode="sum").view(*ids.shape[:2], -1)
        numbers = self.bottom(dense)
        features = torch.cat([numbers[:, None], pooled], 1)
        products = torch.bmm(features, features.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return torch.sigmoid(self.top(torch.cat([numbers, products], 1)))[:, 0]


@cache
def scorer(shape: Shape, cache_bytes: int | None = None) -> Scorer:
    tables = [hr.Table(f"t{number}", shape.rows, shape.dim, init_range=0.5) for number in range(shape.tables)]
    layers = DenseLayers(shape, ours=True).state_dict()
    weights = {name: value.numpy() for name, value in layers.items()}
    return Scorer(hr.Embeddings(tables, cache_bytes=cache_bytes, read_only=True), weights)


def score(model: Scorer, request: Request) -> np.ndarray:
    return model(request.dense, hr.Batch(request.indices, request.offsets))


def _from_numpy(model: Callable[..., torch.Tensor], request: Request) -> np.ndarray:
    with torch.inference_mode():
        return model(torch.from_numpy(request.dense), torch.from_numpy(request.ids)).numpy()


def _inductor(model: TorchScorer, example: Request) -> Callable[[Request], np.ndarray]:
    torch.compiler.reset()
    run = partial(_from_numpy, torch.compile(model, fullgraph=True, dynamic=False))
    with torch._inductor.config.patch(freezing=True):
        run(example)
    return run


def _onnx_runtime(model: TorchScorer, example: Request) -> Callable[[Request], np.ndarray]:
    import onnxruntime

    file, inputs = io.BytesIO(), (torch.from_numpy(example.dense), torch.from_numpy(example.ids))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, inputs, file, input_names=["dense", "ids"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    return lambda request: session.run(None, {"dense": request.dense, "ids": request.ids})[0]


def scoring(shape: Shape, samples: int) -> Case:
    ours, inputs = scorer(shape), requests(shape, samples)
    rows = torch.cat([ours.tables.read_rows(table, torch.arange(shape.rows)) for table in range(shape.tables)])
    peers = {
        "torch": partial(_from_numpy, TorchScorer(shape, rows, gathers=False)),
        "Inductor": _inductor(TorchScorer(shape, rows, gathers=True), inputs[0]),
        "ONNX Runtime": _onnx_runtime(TorchScorer(shape, rows, gathers=True), inputs[0]),
    }
    return Case(inputs, partial(score, ours), peers)


def tiny_linear(kind: Callable[[torch.Tensor], Any]) -> Case:
    x, weight, bias = torch.randn(1, 64), torch.randn(64, 64), torch.randn(64)
    our_x, our_weight, our_bias = map(kind, (x, weight, bias))
    return Case([0], lambda _: hr.linear(our_x, our_weight, our_bias), {"torch": lambda _: F.linear(x, weight, bias)})


def tiny_layer_norm(kind: Callable[[torch.Tensor], Any]) -> Case:
    x, weight, bias = torch.randn(1, 64), torch.randn(64), torch.randn(64)
    our_x, our_weight, our_bias = map(kind, (x, weight, bias))
    peers = {"torch": lambda _: F.layer_norm(x, (64,), weight, bias)}
    return Case([0], lambda _: hr.layer_norm(our_x, our_weight, our_bias), peers)


def startup(statement: str) -> Case:
    """A new interpreter for each call, with its modules' bytecode cached as after an installation."""
    bytecode = tempfile.TemporaryDirectory()

    def start(statement: str, _: Any) -> None:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode.name}
        code = f"import os, sys; {statement}; os._exit('torch' in sys.modules)"
        subprocess.run([sys.executable, "-c", code], env=environment, check=True)

    ours = partial(start, statement)
    return Case([0], ours, {"NumPy alone": partial(start, "import numpy")}, check=partial(ours, 0))


COMPARISONS = [
    *(
        Comparison(
            f"{title}, scoring latency",
            {f"{name}, batch {size}": partial(scoring, MODELS[name], size) for size in BATCH_SIZES},
            latency=True,
        )
        for title, name in zip(("DLRM as published", "A small DLRM"), MODELS, strict=True)
    ),
    Comparison(
        "Starting up",
        {line: partial(startup, line) for line in ("import hotrow", "from hotrow import Embeddings")},
        ranked=False,
    ),
    Comparison(
        "A tiny call",
        {
            f"{name} from {kind_name}": partial(case, kind)
            for name, case in {"linear 1x64x64": tiny_linear, "layer_norm 1x64": tiny_layer_norm}.items()
            for kind_name, kind in {"NumPy": torch.Tensor.numpy, "tensors": torch.Tensor.detach}.items()
        },
    ),
]
