"""Attention against padded and per-sequence torch, and the jagged batched products against FBGEMM and padded `bmm`.

Padded peers are handed padded inputs and return padded results: converting is not charged to them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import hotrow as hr
from bench import limits
from bench.harness import Case, Comparison, assert_close, rotation

fbgemm = torch.ops.fbgemm
Tensors = Sequence[torch.Tensor]

# Sequences, longest, heads, dim, causal, dtype
ATTENTION_SHAPES = [
    (128, 200, 2, 32, True, torch.float32),
    (32, 1024, 4, 64, True, torch.float32),
    (128, 200, 1, 50, True, torch.float32),
    (128, 200, 2, 25, True, torch.float32),
    (1024, 20, 2, 16, True, torch.float32),
    (4, 50, 2, 32, True, torch.float32),
    (64, 300, 2, 64, False, torch.float32),
    (16, 512, 2, 128, True, torch.float32),
    (1, 2048, 1, 64, True, torch.float32),
    (32, 512, 4, 64, True, torch.bfloat16),
]
# Sequences, longest, K or M, N, dtype
PRODUCT_SHAPES = [
    (4096, 100, 1, 1, torch.float32),
    (256, 200, 64, 64, torch.float32),
    (512, 200, 128, 128, torch.float32),
    (256, 200, 50, 25, torch.float32),
    (2048, 20, 16, 16, torch.float32),
    (1024, 50, 4, 4, torch.float32),
    (512, 200, 64, 1, torch.float32),
    (8, 50, 32, 32, torch.float32),
    (16, 2000, 96, 96, torch.float32),
    (256, 200, 64, 64, torch.bfloat16),
]
MOST_FBGEMM_STEPS = 5e7  # its scalar loops take seconds beyond this, and are a hundred times behind `bmm`


class Sequences:
    def __init__(self, lengths: torch.Tensor, longest: int) -> None:
        lengths[0] = longest
        self.lengths, self.longest, self.total = lengths.tolist(), longest, int(lengths.sum())
        self.offsets = F.pad(lengths.cumsum(0), (1, 0))
        self.present = torch.arange(longest) < lengths[:, None]

    def pad(self, values: torch.Tensor) -> torch.Tensor:
        padded = values.new_zeros(*self.present.shape, *values.shape[1:])
        padded[self.present] = values
        return padded


def log_normal_sequences(count: int, longest: int) -> Sequences:
    """They fill about 30% of the padded form."""
    return Sequences((0.23 * longest * (0.8 * torch.randn(count)).exp()).long().clamp(1, longest), longest)


def _contender(function: Callable[..., torch.Tensor], form: str, backward: bool) -> Callable[[Any], Tensors]:
    """Calls `function` on an input's operands in `form`. The last of those is the result's gradient."""

    def run(item: dict[str, Tensors]) -> Tensors:
        *operands, grad = item[form]
        if not backward:
            return [function(*operands)]
        leaves = [operand.detach().requires_grad_() for operand in operands]
        result = function(*leaves)
        return [result, *torch.autograd.grad(result, leaves, grad)]

    return run


def _case(
    make: Callable[[], dict[str, Tensors]],
    unpad: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    functions: dict[str, Callable[..., torch.Tensor]],
    backward: bool,
    work: float,
) -> Case:
    sample = make()["jagged"]
    inputs = rotation(make, sum(operand.nbytes for operand in sample), most=6)
    peers = {name: _contender(f, "padded" if name == "padded" else "jagged", backward) for name, f in functions.items()}
    ours = peers.pop("hotrow")
    narrow = sample[0].dtype != torch.float32

    def check() -> None:
        results = ours(inputs[0])
        for name, peer in peers.items():
            for result, theirs in zip(results, peer(inputs[0]), strict=True):
                assert_close(result, unpad(theirs, result) if name == "padded" else theirs, 3e-2 if narrow else 1e-4)

    return Case(inputs, ours, peers, check=check, limit=limits.BFLOAT16 if narrow else limits.FMA, work=work)


def attention(
    activation: str, backward: bool, count: int, longest: int, heads: int, dim: int, causal: bool, dtype: torch.dtype
) -> Case:
    sequences = log_normal_sequences(count, longest)
    triangle = torch.ones(longest, longest, dtype=dtype).tril()

    def make() -> dict[str, Tensors]:
        jagged = [torch.randn(sequences.total, heads, dim).to(dtype) for _ in range(4)]
        return {"jagged": jagged, "padded": [sequences.pad(array).transpose(1, 2) for array in jagged]}

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if activation == "softmax":
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
        weights = F.silu(q * dim**-0.5 @ k.mT)
        return (weights * triangle[: q.shape[2], : q.shape[2]] if causal else weights) @ v

    def each_sequence(*arrays: torch.Tensor) -> torch.Tensor:
        pieces = zip(*(array.transpose(0, 1)[None].split(sequences.lengths, 2) for array in arrays), strict=True)
        return torch.cat([attend(*piece)[0].transpose(0, 1) for piece in pieces])

    functions: dict[str, Callable[..., torch.Tensor]] = {
        "hotrow": partial(hr.jagged_attention, offsets=sequences.offsets, causal=causal, activation=activation),
        "padded": partial(attend, mask=None if causal else sequences.present[:, None, None]),
        "per sequence": each_sequence,
    }
    if activation == "silu" and count * heads * longest**2 > (3e9 if sequences.offsets.is_cuda else 3e7):
        del functions["padded"]  # gigabytes of scores, and several times slower than a sequence at a time
    if sequences.offsets.is_cuda and activation == "softmax" and dtype != torch.float32:
        starts = sequences.offsets.int()
        flash = torch.ops.aten._flash_attention_forward
        functions["FlashAttention"] = lambda *qkv: flash(*qkv, starts, starts, longest, longest, 0.0, causal, False)[0]
    if sequences.offsets.is_cuda and count > 32:
        del functions["per sequence"]  # it would only time launches
    scores = heads * sum(n * (n + 1) / 2 if causal else n * n for n in sequences.lengths)
    work = 2 * scores * dim * (7 if backward else 2)
    return _case(make, lambda padded, _: padded.transpose(1, 2)[sequences.present], functions, backward, work)


def product(by_dense: bool, backward: bool, count: int, longest: int, m: int, n: int, dtype: torch.dtype) -> Case:
    sequences = Sequences(torch.randint(longest + 1, (count,)), longest)
    offsets = sequences.offsets

    def make() -> dict[str, Tensors]:
        x, y = torch.randn(sequences.total, m).to(dtype), torch.randn(sequences.total, n).to(dtype)
        dense = torch.randn(count, m, n).to(dtype)
        jagged = [x, dense, y] if by_dense else [x, y, dense]
        return {"jagged": jagged, "padded": [array if array is dense else sequences.pad(array) for array in jagged]}

    functions: dict[str, Callable[..., torch.Tensor]]
    if by_dense:
        functions = {
            "hotrow": lambda x, dense: hr.jagged_dense_bmm(x, offsets, dense),
            "padded": torch.bmm,
            "FBGEMM": lambda x, dense: fbgemm.jagged_dense_bmm(x, offsets, dense, longest)[0],
        }
    else:
        functions = {
            "hotrow": lambda x, y: hr.jagged_jagged_bmm(x, y, offsets),
            "padded": lambda x, y: torch.bmm(x.mT, y),
            "FBGEMM": lambda x, y: fbgemm.jagged_jagged_bmm(x, y, offsets, longest),
        }
    steps = sequences.total * m * n
    if steps > MOST_FBGEMM_STEPS or offsets.is_cuda:
        del functions["FBGEMM"]
    else:
        import fbgemm_gpu  # noqa: F401 (registers the operators)

    def unpad(padded: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return padded[sequences.present] if like.ndim == 2 else padded

    return _case(make, unpad, functions, backward, steps * (6 if backward else 2))


def label(shape: tuple[Any, ...]) -> str:
    notes = {False: ", not causal", torch.bfloat16: ", bfloat16"}
    return " x ".join(map(str, shape[:4])) + "".join(notes.get(option, "") for option in shape[4:])


def _comparisons(title: str, build: Callable[..., Case], shapes: Sequence[tuple[Any, ...]]) -> list[Comparison]:
    return [
        Comparison(title.format(passes), {label(shape): partial(build, backward, *shape) for shape in shapes})
        for backward, passes in ((False, "forward"), (True, "with backward"))
    ]


COMPARISONS = [
    *_comparisons("Softmax attention, {} (B x L x heads x dim)", partial(attention, "softmax"), ATTENTION_SHAPES),
    *_comparisons("SiLU attention, {} (B x L x heads x dim)", partial(attention, "silu"), ATTENTION_SHAPES),
    *_comparisons("jagged_dense_bmm, {} (B x L x K x N)", partial(product, True), PRODUCT_SHAPES),
    *_comparisons("jagged_jagged_bmm, {} (B x L x M x N)", partial(product, False), PRODUCT_SHAPES),
]
