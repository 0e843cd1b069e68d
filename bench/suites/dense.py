"""Matrix products against torch and oneDNN."""

import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import hotrow as hr
from bench import limits
from bench.harness import Case, Comparison, rotation

# M, N, K
SHAPES = [
    (1, 1024, 1024),
    (4, 1024, 1024),
    (16, 512, 512),
    (37, 1024, 479),
    (300, 1024, 1024),
    (2048, 1024, 1024),
    (1, 256, 512),
    (7, 1000, 333),
    (64, 256, 2048),
    (129, 512, 367),
    (1000, 200, 50),
    (2048, 512, 13),
    (2048, 1, 256),
    (4096, 2048, 512),
]
# A model's weights stay in L3 between calls, but not in L2.
WEIGHT_BYTES = 8 << 20


def _layers(m: int, n: int, k: int, dtype: torch.dtype = torch.float32) -> list[dict[str, Any]]:
    """Inputs and weights, each rotating at its own pace."""
    weights = [
        {"weight": (torch.randn(n, k) / k**0.5).to(dtype), "bias": torch.randn(n).to(dtype)}
        for _ in range(min(max(WEIGHT_BYTES // (4 * n * k), 1), 4))
    ]
    inputs = rotation(lambda: torch.randn(m, k).to(dtype), 4 * m * k)
    return [{"x": x, "layer": weights[i % len(weights)]} for i, x in enumerate(inputs)]


def _prepare(inputs: list[dict[str, Any]], name: str, prepare: Any) -> None:
    for item in inputs:
        if name not in item["layer"]:
            item["layer"][name] = prepare(item["layer"])


def _packed_case(m: int, n: int, k: int, dtype: str, peers: dict[str, Any], inputs: Any, **options: Any) -> Case:
    _prepare(inputs, "packed", lambda layer: hr.pack_weight(layer["weight"], dtype))
    return Case(
        inputs,
        lambda i: hr.linear(i["x"], i["layer"]["packed"], i["layer"]["bias"]),
        peers,
        work=2 * m * n * k,
        **options,
    )


def _plain(item: dict[str, Any], linear: Any = F.linear) -> torch.Tensor:
    return linear(item["x"], item["layer"]["weight"], item["layer"]["bias"])


def _onednn(inputs: list[dict[str, Any]], m: int) -> Any:
    _prepare(inputs, "onednn", lambda layer: torch.ops.mkldnn._reorder_linear_weight(layer["weight"], m))
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda i: linear(i["x"], i["layer"]["onednn"], i["layer"]["bias"], "none", [], "")


def packed_float32(m: int, n: int, k: int) -> Case:
    inputs = _layers(m, n, k)
    return _packed_case(
        m, n, k, "float32", {"F.linear": _plain, "oneDNN": _onednn(inputs, m)}, inputs, limit=limits.FMA
    )


def packed_bfloat16(m: int, n: int, k: int) -> Case:
    inputs = _layers(m, n, k, torch.bfloat16)
    has_kernels = torch.ops.mkldnn._is_mkldnn_bf16_supported()  # not with AVX2 alone
    peers = {"oneDNN": _onednn(inputs, m)} if has_kernels else {"F.linear": _plain}
    return _packed_case(m, n, k, "bfloat16", peers, inputs, limit=limits.BFLOAT16, tolerance=2**-7)


def packed_int8(m: int, n: int, k: int) -> Case:
    def quantize(layer: dict[str, Any]) -> Any:
        weight = layer["weight"]
        scales, zeros = weight.abs().amax(1).double() / 127, torch.zeros(n, dtype=torch.int64)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch deprecates these tensors
            codes = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
        return torch.ops.quantized.linear_prepack(codes, layer["bias"])

    inputs = _layers(m, n, k)
    _prepare(inputs, "quantized", quantize)
    dynamic = torch.ops.quantized.linear_dynamic.default
    peers = {"torch dynamic": lambda i: dynamic(i["x"], i["layer"]["quantized"], True)}
    return _packed_case(m, n, k, "int8", peers, inputs, limit=limits.INT8, tolerance=0.05)


def unpacked(m: int, n: int, k: int) -> Case:
    ours = partial(_plain, linear=hr.linear)
    return Case(_layers(m, n, k), ours, {"F.linear": _plain}, limit=limits.FMA, work=2 * m * n * k)


def training(m: int, n: int, k: int, dtype: torch.dtype = torch.float32) -> Case:
    def step(item: dict[str, Any], linear: Any) -> Any:
        leaves = item["x"], item["layer"]["weight"], item["layer"]["bias"]
        return torch.autograd.grad(linear(*leaves), leaves, item["grad"])

    inputs = _layers(m, n, k, dtype)
    for item in inputs:
        item["grad"] = torch.randn(m, n).to(dtype)
        for leaf in item["x"], *item["layer"].values():
            leaf.requires_grad_()
    exact = dtype == torch.float32
    return Case(
        inputs,
        partial(step, linear=hr.linear),
        {"torch": partial(step, linear=F.linear)},
        tolerance=1e-4 if exact else 2**-6,
        limit=limits.FMA if exact else limits.BFLOAT16,
        work=6 * m * n * k,
    )


def product(batch: int, m: int, n: int, k: int, layout: str) -> Case:
    def operand(rows: int, cols: int, transposed: bool) -> torch.Tensor:
        return torch.randn(batch, cols, rows).mT if transposed else torch.randn(batch, rows, cols)

    inputs = rotation(
        lambda: (operand(m, k, layout[0] == "T"), operand(k, n, layout[1] == "T")), 4 * batch * k * (m + n)
    )
    peers = {"torch": lambda pair: torch.matmul(*pair)}
    return Case(inputs, lambda pair: hr.matmul(*pair), peers, limit=limits.FMA, work=2 * batch * m * n * k)


def torch_interaction(x: torch.Tensor) -> torch.Tensor:
    rows, cols = torch.tril_indices(x.shape[1], x.shape[1], -1, device=x.device)
    # Indexing by rows and columns, as most DLRMs do, takes up to twice as long.
    return torch.bmm(x, x.mT).flatten(1).gather(1, (rows * x.shape[1] + cols).expand(len(x), -1))


def interaction(batch: int, features: int, dim: int) -> Case:
    grad = torch.randn(batch, features * (features - 1) // 2)
    inputs = rotation(lambda: torch.randn(batch, features, dim, requires_grad=True), 4 * batch * features * dim)

    def step(x: torch.Tensor, interact: Any) -> Any:
        pairs = interact(x)
        return pairs, *torch.autograd.grad(pairs, x, grad)

    return Case(
        inputs, partial(step, interact=hr.dot_interaction), {"torch": partial(step, interact=torch_interaction)}
    )


def _cases(build: Any, shapes: Any) -> dict[str, Any]:
    return {" x ".join(map(str, shape)): partial(build, *shape) for shape in shapes}


PRODUCTS = [
    *((1, 1000, 1000, 1000, layout) for layout in ("NN", "NT", "TN", "TT")),
    (1, 64, 64, 100_000, "TN"),
    (1, 1, 2000, 2000, "NN"),
    (1, 2000, 1, 2000, "TN"),
    (512, 50, 50, 32, "NT"),
    (3, 300, 200, 100, "NN"),
]

COMPARISONS = [
    Comparison("linear, packed float32 (M x N x K)", _cases(packed_float32, SHAPES), mean_over_each_peer=True),
    Comparison("linear, packed bfloat16", _cases(packed_bfloat16, SHAPES)),
    Comparison("linear, packed int8", _cases(packed_int8, SHAPES)),
    Comparison("linear, plain weight", _cases(unpacked, SHAPES)),
    Comparison("linear, forward and backward", _cases(training, SHAPES)),
    Comparison("linear, bfloat16 forward and backward", _cases(partial(training, dtype=torch.bfloat16), SHAPES[2::2])),
    Comparison("matmul (batch x M x N x K x layout)", _cases(product, PRODUCTS)),
    Comparison(
        "dot_interaction, forward and backward (B x F x D)",
        _cases(interaction, [(2048, 27, 16), (2048, 27, 64), (512, 6, 16), (256, 101, 128)]),
    ),
]
