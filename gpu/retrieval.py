"""The softmax loss and `top_k`, made of torch's operators on a bounded number of rows at a time; and `gather_dot`."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from hotrow.arrays import check_float, check_index_dtype, check_ndim, check_same_dtype
from hotrow.gpu.checks import Checked
from hotrow.gpu.dense import float32_product
from hotrow.gpu.jagged_reduce import reduce_rows, sequence_of_each_row
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import checked_offsets
from hotrow.gpu.packing import packed_linear
from hotrow.gpu.tensors import check_like, empty, plain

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


def _is_item(ids: Tensor, items: int) -> Tensor:
    return (ids >= 0) & (ids < items)


def _checked_ids(name: str, ids: Tensor, shape: tuple[int, ...], items: int, no_item: int) -> Checked:
    def explain() -> None:
        if (bad := ids[~_is_item(ids.long(), items) & (ids.long() != no_item)]).numel():
            raise IndexError(
                f"{name} holds {int(bad[0])}, but there are {items} items, and only {no_item} stands for none"
            )

    check_index_dtype(name, ids)
    check_like(ids, shape)
    return Checked([(kernels.check_items, (plain(ids),), (items, no_item))], explain)


def _checked_targets(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, ignore_index: int) -> Checked:
    _check_operands(x, weight)
    check_same_dtype("x", x, "weight", weight)
    check_like(bias, weight.shape[:1])
    return _checked_ids("targets", targets, x.shape[:1], len(weight), ignore_index)


def _counted_rows(
    x: Tensor, targets: Tensor, items: int, ignore_index: int
) -> tuple[Iterator[tuple[Tensor, ...]], Tensor]:
    """Chunks of the rows that count, each with their positions and their targets as a column; and how many there are.

    A CUDA graph cannot leave the other rows out. There they are zeros, and their position is one past the last row.
    """
    counts = _is_item(targets := targets.long(), items) & (targets != ignore_index)
    if kernels.is_capturing(x):
        positions = torch.arange(len(x), device=x.device).masked_fill_(~counts, len(x))
        x, targets = F.pad(x, (0, 0, 0, 1)), F.pad(targets, (0, 1))
    else:
        positions = counts.nonzero()[:, 0]
    chunks = (positions[chunk] for chunk in _chunks(len(positions), items))
    return ((x[some], some, targets[some, None]) for some in chunks), counts.sum()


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
    with _checked_targets(x, weight, bias, targets, ignore_index) as results:
        chunks, count = _counted_rows(x, targets, len(weight), ignore_index)
        losses = x.new_zeros(len(x) + 1, dtype=torch.float32)
        statistics, slopes = losses.new_zeros((len(losses), 4)), losses.new_zeros((len(losses) * for_x, x.shape[1]))
        weight_slopes = losses.new_zeros((len(weight) * for_weight, x.shape[1]))
        loss_weight = 1 / count.clamp(min=1).float() if reduction == "mean" else losses.new_ones(())
        for rows, positions, wanted in chunks:
            logits = _logits(rows, weight, bias, scale)
            largest = logits.amax(1, keepdim=True)
            gap = largest - logits.gather(1, wanted)
            weights = logits.sub_(largest).exp_().scatter_(1, wanted, 0)
            others = weights.sum(1, keepdim=True)
            total = others + (-gap).exp()
            losses[positions] = (gap + total.log())[:, 0]
            statistics[positions] = torch.cat([largest, 1 / total, others / total, loss_weight.expand_as(total)], 1)
            weights = weights.scatter_(1, wanted, -others).div_(total).to(_sum_dtype(x))
            if for_x:
                slopes[positions] = float32_product(weights, weight.to(weights.dtype)).mul_(scale)
            if for_weight:
                weight_slopes += float32_product(weights.T, rows.to(weights.dtype))
        loss = losses[:-1] if reduction == "none" else losses[:-1].sum() / (count if reduction == "mean" else 1)
        statistics = statistics[:-1].T.clone(memory_format=torch.contiguous_format)
        results += (found := (loss, slopes[:-1], weight_slopes.mul_(scale * loss_weight), statistics))
    return found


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
    with _checked_targets(x, weight, bias, targets, ignore_index) as results:
        check_like(grad, x.shape[:1], torch.float32)
        check_like(statistics, (4, len(x)), torch.float32)
        grad_weight, grad_bias = grad.new_zeros(weight.shape if for_weight else 0), grad.new_zeros(len(weight))
        # At the position past the last row, every weight is exp(-inf).
        statistics, grad = F.pad(statistics, (0, 1)), F.pad(grad, (0, 1))
        statistics[0, -1:].fill_(math.inf)
        for rows, positions, wanted in _counted_rows(x, targets, len(weight), ignore_index)[0]:
            largest, inverse, miss, _ = statistics[:, positions, None]
            weights = _logits(rows, weight, bias, scale).sub_(largest).exp_().mul_(inverse)
            weights.scatter_(1, wanted, -miss).mul_(grad[positions, None])
            grad_bias += weights.sum(0)
            if for_weight:
                grad_weight += float32_product(weights.T.to(_sum_dtype(x)), rows.to(_sum_dtype(x)))
        results += (grad_weight := grad_weight.mul_(scale).to(weight.dtype)), grad_bias
    return grad_weight if for_weight else None, grad_bias if for_bias else None


def _checked_pairs(x: Tensor, weight: Tensor, ids: Tensor) -> Checked:
    _check_operands(x, weight)
    check_ndim("ids", ids, "[N, K]")
    return _checked_ids("ids", ids, (len(x), ids.shape[1]), len(weight), -1)


def gather_dot(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    check_same_dtype("x", x, "weight", weight)
    with _checked_pairs(x, weight, ids := plain(ids)) as results:
        results.append(out := empty(x, ids.shape))
        kernels.gather_dot(plain(x), plain(weight), *weight.shape, ids, ids.shape[1], out)
    return out


def gather_dot_backward(
    grad: Tensor, x: Tensor, weight: Tensor, ids: Tensor, for_x: bool, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    grad_x = grad_weight = None
    with _checked_pairs(x, weight, ids := plain(ids)) as results:
        check_float("grad", grad)
        check_like(grad, ids.shape)
        each, ids, factors = ids.shape[1], ids.view(-1), plain(grad.float()).view(-1)
        if for_x:
            offsets = torch.arange(len(x) + 1, device=x.device) * each
            results.append(grad_x := reduce_rows(weight, offsets, "sum", x.dtype, ids, factors))
        if for_weight:
            items, pairs = ids.sort(stable=True)
            offsets = torch.searchsorted(items, torch.arange(len(weight) + 1, device=x.device))
            rows = pairs // max(each, 1)
            results.append(grad_weight := reduce_rows(x, offsets, "sum", weight.dtype, rows, factors[pairs]))
    return grad_x, grad_weight


def _best(
    queries: Tensor, score: Callable[[Tensor], Tensor], count: int, k: int, excluded: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`excluded` are positions among the scores of all queries, in which each has a spare column after its `count`."""
    scores = empty(queries, (len(queries), k), torch.float32).fill_(-math.inf)
    best = torch.full_like(scores, -1, dtype=torch.int64)
    for chunk in _chunks(len(queries), 4 * count):  # sorting takes several times the room of the scores
        # The sort is ascending and stable, and puts NaN last.
        keys = F.pad(score(queries[chunk]).neg_(), (0, 1), value=math.nan)
        if excluded is not None:
            positions = excluded - chunk.start * (count + 1)
            keys.view(-1).index_fill_(0, positions.masked_fill_(~_is_item(positions, keys.numel()), count), math.nan)
        keys, order = (each[:, :k] for each in keys.masked_fill_(keys.isnan(), math.nan).sort(dim=1, stable=True))
        scores[chunk, : count + 1] = keys.neg().masked_fill_(keys.isnan(), -math.inf)
        best[chunk, : count + 1] = order.masked_fill(keys.isnan(), -1)
    return scores, best


def _search(
    queries: Tensor, score: Callable[[Tensor], Tensor], count: int, k: int, ids: Tensor | None, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    if ids is None or offsets is None:
        return _best(queries, score, count, k, None)
    check_like(offsets := plain(offsets), (len(queries) + 1,))
    with (
        _checked_ids("exclude", ids, (ids.numel(),), count, -1) as by_ids,
        checked_offsets(offsets, len(ids)) as by_offsets,
    ):
        columns = ids.long().masked_fill(~_is_item(ids.long(), count), count)
        found = _best(queries, score, count, k, sequence_of_each_row(offsets, len(ids)) * (count + 1) + columns)
        by_ids += found
        by_offsets += found
    return found


def top_k(
    queries: Tensor, items: Tensor, k: int, exclude_ids: Tensor | None, exclude_offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    _check_operands(queries, items)

    def score(rows: Tensor) -> Tensor:
        if rows.dtype is items.dtype:
            return float32_product(rows, items.T)
        parts = items.split(max(_CHUNK_ELEMENTS // max(items.shape[1], 1), 1))
        return torch.cat([float32_product(rows.float(), part.float().T) for part in parts], 1)

    return _search(queries, score, len(items), k, exclude_ids, exclude_offsets)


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

    return _search(queries, score, count, k, exclude_ids, exclude_offsets)
