"""The softmax loss, `gather_dot` and `top_k`, made of torch's own operators on a bounded number of rows at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hotrow.arrays import check_float, check_index_dtype, check_ndim, check_same_dtype
from hotrow.gpu.dense import float32_product
from hotrow.gpu.device import check_like, empty
from hotrow.gpu.offsets import check_on_host, on_host
from hotrow.gpu.packing import packed_linear

__all__ = [
    "gather_dot",
    "gather_dot_backward",
    "linear_cross_entropy",
    "linear_cross_entropy_backward",
    "packed_top_k",
    "top_k",
]

_CHUNK_ELEMENTS = 1 << 25


def _chunks(rows: int, elements_each: int) -> list[slice]:
    step = max(_CHUNK_ELEMENTS // max(elements_each, 1), 1)
    return [slice(start, min(start + step, rows)) for start in range(0, rows if elements_each else 0, step)]


def _check_operands(x: Tensor, weight: Tensor) -> None:
    for name, operand in ("x", x), ("weight", weight):
        check_float(name, operand)
        check_ndim(name, operand, "[rows, D]")
    check_like(weight, (len(weight), x.shape[1]))


def _checked_ids(name: str, ids: Tensor, shape: tuple[int, ...], items: int, no_item: int) -> Tensor:
    """As int64, with -1 for `no_item`. The host waits for this check, since a bad index would end the context."""
    check_index_dtype(name, ids)
    check_like(ids, shape)
    ids = ids.long()
    if (bad := ids[(ids != no_item) & ((ids < 0) | (ids >= items))]).numel():
        raise IndexError(f"{name} holds {int(bad[0])}, but there are {items} items, and only {no_item} stands for none")
    return ids.masked_fill(ids == no_item, -1)


def _counted_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, ignore_index: int
) -> list[tuple[Tensor, Tensor]]:
    """Chunks of the rows that are not ignored: their places, and their targets as a column."""
    _check_operands(x, weight)
    check_same_dtype("x", x, "weight", weight)
    check_like(bias, weight.shape[:1])
    targets = _checked_ids("targets", targets, x.shape[:1], len(weight), ignore_index)
    places = (targets >= 0).nonzero()[:, 0]
    return [(places[chunk], targets[places[chunk], None]) for chunk in _chunks(len(places), len(weight))]


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    logits = float32_product(x, weight.T).mul_(scale)
    return logits if bias is None else logits.add_(bias)


def _sum_dtype(x: Tensor) -> torch.dtype:
    """For products with probabilities, which would vanish in float16."""
    return torch.float32 if x.dtype is torch.float16 else x.dtype


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scale: float,
    ignore_index: int,
    reduction: str,
    for_x: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    chunks = _counted_rows(x, weight, bias, targets, ignore_index)
    count = sum(len(places) for places, _ in chunks)
    losses, statistics = x.new_zeros(len(x), dtype=torch.float32), x.new_zeros((4, len(x)), dtype=torch.float32)
    slopes = losses.new_zeros((len(x) * for_x, x.shape[1]))
    weight_slopes = losses.new_zeros((len(weight) * for_weight, x.shape[1]))
    loss_weight = 1 / max(count, 1) if reduction == "mean" else 1
    for places, wanted in chunks:
        logits = _logits(x[places], weight, bias, scale)
        largest = logits.amax(1, keepdim=True)
        gap = largest - logits.gather(1, wanted)
        weights = logits.sub_(largest).exp_().scatter_(1, wanted, 0)
        others = weights.sum(1, keepdim=True)
        total = others + (-gap).exp()
        losses[places] = (gap + total.log())[:, 0]
        statistics[:, places] = torch.cat(
            [largest, 1 / total, others / total, torch.full_like(total, loss_weight)], 1
        ).T
        weights = weights.scatter_(1, wanted, -others).div_(total).to(_sum_dtype(x))
        if for_x:
            slopes[places] = float32_product(weights, weight.to(weights.dtype)).mul_(scale)
        if for_weight:
            weight_slopes.add_(float32_product(weights.T, x[places].to(weights.dtype)), alpha=scale * loss_weight)
    loss = losses if reduction == "none" else losses.sum() / (count if reduction == "mean" else 1)
    return loss, slopes, weight_slopes, statistics


def linear_cross_entropy_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    statistics: Tensor,
    scale: float,
    ignore_index: int,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, Tensor | None]:
    chunks = _counted_rows(x, weight, bias, targets, ignore_index)
    check_like(grad, x.shape[:1], torch.float32)
    check_like(statistics, (4, len(x)), torch.float32)
    grad_weight, grad_bias = grad.new_zeros(weight.shape if for_weight else 0), grad.new_zeros(len(weight))
    for places, wanted in chunks:
        largest, inverse, miss, _ = statistics[:, places, None]
        weights = _logits(x[places], weight, bias, scale).sub_(largest).exp_().mul_(inverse)
        weights.scatter_(1, wanted, -miss).mul_(grad[places, None])
        grad_bias += weights.sum(0)
        if for_weight:
            grad_weight += float32_product(weights.T.to(_sum_dtype(x)), x[places].to(_sum_dtype(x)))
    return grad_weight.mul_(scale).to(weight.dtype) if for_weight else None, grad_bias if for_bias else None


def _pairs(x: Tensor, weight: Tensor, ids: Tensor) -> tuple[Tensor, list[slice]]:
    """The checked ids, and chunks of their rows."""
    _check_operands(x, weight)
    check_ndim("ids", ids, "[N, K]")
    ids = _checked_ids("ids", ids, (len(x), ids.shape[1]), len(weight), -1)
    return ids, _chunks(len(x), ids.shape[1] * x.shape[1] * bool(len(weight)))


def _kept(products: Tensor, ids: Tensor) -> Tensor:
    return products.masked_fill_(ids[..., None] < 0, 0)


def gather_dot(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    ids, chunks = _pairs(x, weight, ids)
    out = x.new_zeros(ids.shape)
    for chunk in chunks:
        out[chunk] = _kept(weight[ids[chunk]].float() * x[chunk, None], ids[chunk]).sum(2)
    return out


def gather_dot_backward(
    grad: Tensor, x: Tensor, weight: Tensor, ids: Tensor, for_x: bool, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    ids, chunks = _pairs(x, weight, ids)
    check_float("grad", grad)
    check_like(grad, ids.shape)
    grad_x, grad_weight = x.new_zeros(x.shape), x.new_zeros(weight.shape if for_weight else 0, dtype=torch.float32)
    for chunk in chunks:
        grads = grad[chunk, :, None].float()
        if for_x:
            grad_x[chunk] = _kept(grads * weight[ids[chunk]], ids[chunk]).sum(1)
        if for_weight:
            grad_weight.index_put_((ids[chunk],), _kept(grads * x[chunk, None], ids[chunk]), accumulate=True)
    return grad_x if for_x else None, grad_weight.to(weight.dtype) if for_weight else None


def _best(
    queries: Tensor, score: Callable[[Tensor], Tensor], count: int, k: int, ids: Tensor | None, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    if ids is not None and offsets is not None:
        ids = _checked_ids("exclude", ids, (ids.numel(),), count, -1)
        check_like(offsets, (len(queries) + 1,))
        check_on_host([starts := on_host(offsets)], len(ids))
        owners = torch.repeat_interleave(offsets.diff().long(), output_size=len(ids))
    scores = empty(queries, (len(queries), k), torch.float32).fill_(-math.inf)
    best = torch.full_like(scores, -1, dtype=torch.int64)
    for chunk in _chunks(len(queries), 4 * count):  # sorting takes several times the room of the scores
        # The sort is ascending and stable, and puts NaN last. A last column takes the exclusions of -1.
        keys = torch.nn.functional.pad(score(queries[chunk]).neg_(), (0, 1), value=math.nan)
        if ids is not None and offsets is not None:
            bags = slice(int(starts[chunk.start]), int(starts[chunk.stop]))
            keys[owners[bags] - chunk.start, ids[bags]] = math.nan
        keys, order = (each[:, :k] for each in keys.masked_fill_(keys.isnan(), math.nan).sort(dim=1, stable=True))
        scores[chunk, : count + 1] = keys.neg().masked_fill_(keys.isnan(), -math.inf)
        best[chunk, : count + 1] = order.masked_fill(keys.isnan(), -1)
    return scores, best


def top_k(
    queries: Tensor, items: Tensor, k: int, exclude_ids: Tensor | None, exclude_offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    _check_operands(queries, items)
    if queries.dtype is not items.dtype:
        queries, items = queries.float(), items.float()
    return _best(queries, lambda rows: float32_product(rows, items.T), len(items), k, exclude_ids, exclude_offsets)


def packed_top_k(
    queries: Tensor,
    packed: Tensor,
    count: int,
    dtype: str,
    k: int,
    exclude_ids: Tensor | None,
    exclude_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    check_float("queries", queries)
    check_ndim("queries", queries, "[Q, D]")

    def score(rows: Tensor) -> Tensor:
        return packed_linear(rows.float(), packed, count, dtype, None, None)

    return _best(queries, score, count, k, exclude_ids, exclude_offsets)
