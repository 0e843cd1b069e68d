"""Every operator and dense module on shapes that nothing was tuned for, in every way that it can be called.

The inputs do not rotate, and each case is timed briefly: this suite finds slow corners, and the others give figures.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import hotrow as hr
from bench.harness import Case, Comparison
from bench.suites import attention, dense
from bench.sweep_operations import CATALOGUES, OPERATIONS, Operation

TIME_FRACTION = 0.16


def _transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor


def _strided(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.repeat_interleave(2, -1)[..., ::2]


class Way(NamedTuple):
    backward: bool = False
    dtype: torch.dtype = torch.float32
    layout: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.contiguous
    from_numpy: bool = False
    compiled: bool = False
    shapes: slice = slice(None)  # of each operation's


SOME = slice(1, None, 2)
WAYS = {
    "forward": Way(),
    "with backward": Way(backward=True),
    "from NumPy": Way(from_numpy=True),
    "bfloat16": Way(dtype=torch.bfloat16),
    "bfloat16 with backward": Way(backward=True, dtype=torch.bfloat16, shapes=SOME),
    "float16": Way(dtype=torch.float16, shapes=SOME),
    "float16 with backward": Way(backward=True, dtype=torch.float16, shapes=SOME),
    "transposed": Way(layout=_transposed, shapes=SOME),
    "transposed with backward": Way(backward=True, layout=_transposed, shapes=SOME),
    "strided": Way(layout=_strided, shapes=SOME),
    "compiled": Way(compiled=True, shapes=slice(1, 2)),
    "compiled with backward": Way(backward=True, compiled=True, shapes=slice(1, 2)),
}


def _is_float(operand: Any) -> bool:
    return isinstance(operand, torch.Tensor) and operand.is_floating_point()


def _through_torch(function: Callable[..., torch.Tensor], *operands: Any) -> np.ndarray:
    return function(*[torch.from_numpy(each) if type(each) is np.ndarray else each for each in operands]).numpy()


def _contender(function: Callable[..., Any], operands: Sequence[Any], grad: torch.Tensor | None) -> Any:
    if grad is None:
        return lambda _: [function(*operands)]
    leaves = [each.requires_grad_() for each in operands if _is_float(each)]
    leaves += [leaf for each in operands if isinstance(each, torch.nn.Module) for leaf in each.parameters()]

    def step(_: Any) -> list[torch.Tensor]:
        result = function(*operands)
        return [result, *torch.autograd.grad(result, leaves, grad)]

    return step


def case(operation: Operation, shape: tuple[int, ...], way: Way) -> Case:
    def operands(ours: bool, dtype: torch.dtype = way.dtype) -> list[Any]:
        def converted(each: Any) -> Any:
            if isinstance(each, torch.nn.Module):
                each = each.to(way.dtype).to(dtype).requires_grad_(way.backward)
                return operation.swap(each) if ours else each
            return way.layout(each.to(way.dtype).to(dtype)) if _is_float(each) else each

        torch.manual_seed(0)
        return [converted(each) for each in operation.operands(*shape)]

    function, peers, given, theirs = operation.ours, dict(operation.peers), operands(True), operands(False)
    widest = torch.float64 if "torch" in peers else torch.float32  # FBGEMM has no float64
    reference, exact = operation.reference or next(iter(peers.values())), operands(False, widest)
    grad = torch.randn_like(reference(*exact)).to(way.dtype) if way.backward else None
    if way.from_numpy:
        given = theirs = [each.numpy() if isinstance(each, torch.Tensor) else each for each in given]
        peers = {name: partial(_through_torch, peer) for name, peer in peers.items()}
        peers |= {"NumPy": operation.numpy} if operation.numpy else {}
    if way.compiled:
        torch.compiler.reset()
        function, peers = torch.compile(function), {name: torch.compile(peer) for name, peer in peers.items()}
    ours = _contender(function, given, grad)

    def check() -> None:
        # Against wider operands, since the peers' own 16-bit sums are the less exact.
        expected = _contender(reference, exact, None if grad is None else grad.to(widest))(0)
        for result, value in zip(ours(0), expected, strict=True):
            tolerance = (1e-3 if way.dtype == torch.float32 else operation.narrow_tolerance) * max(value.abs().max(), 1)
            assert (torch.as_tensor(result) - value).abs().max() <= tolerance

    return Case([0], ours, {name: _contender(peer, theirs, grad) for name, peer in peers.items()}, check=check)


def packed_top_k(dtype: str, queries: int, count: int, dim: int, k: int) -> Case:
    items = torch.randn(count, dim)
    packed, peers = hr.pack_weight(items, dtype), {"torch": lambda x: (x @ items.T).topk(k).values}
    tolerance = 1e-5 if dtype == "float32" else 0.03
    return Case([torch.randn(queries, dim)], lambda x: hr.top_k(x, packed, k)[0], peers, tolerance)


def _label(name: str, shape: Sequence[Any]) -> str:
    return f"{name} {'x'.join(map(str, shape))}"


def _comparison(title: str, cases: dict[str, Callable[[], Case]]) -> Comparison:
    return Comparison(f"Sweep, {title}", cases, time_fraction=TIME_FRACTION)


def _cases(way: Way) -> dict[str, Callable[[], Case]]:
    return {
        _label(name, shape): partial(case, operation, shape, way)
        for name, operation in OPERATIONS.items()
        if (operation.takes_numpy or not way.from_numpy) and (operation.differentiable or not way.backward)
        if operation.compiled or not way.compiled
        if way.dtype != torch.bfloat16 or not way.backward or name != "jagged_dense_mul"  # which FBGEMM lacks
        for shape in operation.shapes[way.shapes]
    }


PACKED = {"float32": dense.packed_float32, "bfloat16": dense.packed_bfloat16, "int8": dense.packed_int8}
PACKED_SHAPES = [
    (1, 1, 1),
    (3, 67, 131),
    (4096, 1, 1),
    (1009, 1, 2000),
    (1009, 3, 257),
    (1, 2000, 2000),
    (257, 2000, 3),
]
ATTENTION_SHAPES = [(1, 7, 1, 1), (509, 13, 1, 1), (7, 101, 1, 2000), (3, 701, 3, 17), (2003, 3, 5, 7)]
PRODUCT_SHAPES = [(1, 1, 1, 1), (7, 101, 2000, 3), (7, 101, 3, 2000), (5003, 3, 7, 5), (3, 5003, 1, 17)]

COMPARISONS = [
    *(_comparison(title, _cases(way)) for title, way in WAYS.items()),
    _comparison(
        "packed linear",
        {_label(name, shape): partial(build, *shape) for name, build in PACKED.items() for shape in PACKED_SHAPES},
    ),
    _comparison(
        "packed top_k",
        {_label(name, shape): partial(packed_top_k, name, *shape) for name in PACKED for shape in CATALOGUES},
    ),
    _comparison(
        "against inputs padded for nothing",
        {
            _label(name, shape) + " with backward" * backward: partial(build, backward, *shape, *options, torch.float32)
            for name, build, shapes, options in [
                ("softmax attention", partial(attention.attention, "softmax"), ATTENTION_SHAPES, [True]),
                ("silu attention", partial(attention.attention, "silu"), ATTENTION_SHAPES, [True]),
                ("jagged_dense_bmm", partial(attention.product, True), PRODUCT_SHAPES, []),
                ("jagged_jagged_bmm", partial(attention.product, False), PRODUCT_SHAPES, []),
            ]
            for shape in shapes
            for backward in (False, True)
        },
    ),
]
