"""The CPU suites' products, attention and whole models, at a GPU's sizes and against plain PyTorch on it."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from bench.cuda import cuda_case, find_device
from bench.harness import Case, Comparison
from bench.suites import attention, attention_options, cuda_tables, dense, sequence_models

DEVICE = find_device()
SINGLE, HALF = torch.float32, torch.bfloat16

# Sequences, longest, heads, dim, causal, dtype
ATTENTION_SHAPES = [
    (128, 200, 1, 50, True, SINGLE),
    (1024, 200, 2, 32, True, SINGLE),
    (128, 1024, 4, 64, True, SINGLE),
    (1024, 200, 2, 32, True, HALF),
    (128, 1024, 4, 64, True, HALF),
    (32, 4096, 4, 128, True, HALF),
    (512, 300, 2, 64, False, HALF),
    (8192, 20, 2, 16, True, HALF),
]
# Sequences, longest, K or M, N, dtype
PRODUCT_SHAPES = [
    (65_536, 100, 1, 1, SINGLE),
    (256, 200, 50, 25, SINGLE),
    (4096, 200, 64, 64, SINGLE),
    (16_384, 20, 16, 16, SINGLE),
    (4096, 200, 64, 64, HALF),
    (512, 1000, 256, 256, HALF),
]
LAYER_SHAPES = [(16, 256, 512, SINGLE), (8192, 512, 367, SINGLE), (8192, 1024, 1024, HALF), (131_072, 1024, 256, HALF)]
INTERACTION_SHAPES = [(2048, 27, 16), (16_384, 27, 128), (65_536, 9, 32), (4096, 101, 64)]
HSTU_SHAPES = [(128, 200, 50, 2, 2, 3700), (128, 200, 50, 2, 8, 3700), (128, 1024, 256, 4, 4, 3700)]


def on_gpu(build: Callable[..., Case], *shape: Any) -> Case:
    with torch.device(DEVICE):
        case = build(*shape)
    return cuda_case(case.inputs, case.ours, case.peers, tolerance=case.tolerance, check=case.check)


def in_cuda_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for each shape. Its results are copied, since the next graph to run may overwrite them."""
    compiled = torch.compile(function, mode="reduce-overhead", dynamic=False)

    def call(*arguments: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        results = compiled(*arguments)
        return results.clone() if torch.is_tensor(results) else tuple(result.clone() for result in results)

    return call


def compiled(build: Callable[..., Case], *shape: Any) -> Case:
    """Both sides compiled, and past the calls that compile, warm up and capture."""
    torch.compiler.reset()
    case = build(*shape, in_cuda_graphs)

    def check() -> None:
        case.verify()
        for contender in case.ours, *case.peers.values():
            for given in [*case.inputs] * 4:
                contender(given)

    return dataclasses.replace(case, check=check)


def _comparison(
    title: str, build: Callable[..., Case], shapes: Sequence[tuple[Any, ...]], **options: Any
) -> Comparison:
    def label(shape: tuple[Any, ...]) -> str:
        notes = {False: ", not causal", HALF: ", bfloat16"}
        sizes = [str(each) for each in shape if type(each) is int]
        return " x ".join(sizes) + "".join(notes.get(each, "") for each in shape[len(sizes) :])

    return Comparison(f"CUDA {title}", {label(shape): partial(on_gpu, build, *shape) for shape in shapes}, **options)


_HSTU = partial(sequence_models.step, "HSTU")
_JAGGED = [
    ("softmax attention, {} (B x L x heads x dim)", partial(attention.attention, "softmax"), ATTENTION_SHAPES),
    ("SiLU attention, {} (B x L x heads x dim)", partial(attention.attention, "silu"), ATTENTION_SHAPES),
    ("jagged_dense_bmm, {} (B x L x K x N)", partial(attention.product, True), PRODUCT_SHAPES),
    ("jagged_jagged_bmm, {} (B x L x M x N)", partial(attention.product, False), PRODUCT_SHAPES),
]
_ALL = [
    *(
        _comparison(title.format(passes), partial(build, backward), shapes)
        for title, build, shapes in _JAGGED
        for backward, passes in ((False, "forward"), (True, "with backward"))
    ),
    _comparison("linear, forward and backward (M x N x K)", dense.training, LAYER_SHAPES),
    _comparison("dot_interaction, forward and backward (B x F x D)", dense.interaction, INTERACTION_SHAPES),
    *(
        _comparison(
            f"{activation} attention with {option}, with backward (B x L x heads x dim)",
            partial(attention_options.with_option, option, activation.lower()),
            ATTENTION_SHAPES,
            ranked=False,
        )
        for activation, option in (("SiLU", "biases"), ("Softmax", "dropout"))
    ),
    _comparison("HSTU training step (B x L x dim x heads x layers x items)", _HSTU, HSTU_SHAPES),
    _comparison("HSTU training step, both compiled", partial(compiled, _HSTU), HSTU_SHAPES),
    Comparison(
        "CUDA DLRM training step, both compiled",
        {label: partial(compiled, cuda_tables.dlrm_case, model) for label, model in cuda_tables.MODELS.items()},
    ),
]
COMPARISONS = _ALL if DEVICE else []
