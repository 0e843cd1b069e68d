"""What attention's options cost, and scoring candidates against a cached history."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import hotrow as hr
from bench.harness import Case, Comparison, assert_close, rotation
from bench.suites.attention import ATTENTION_SHAPES, Sequences, label, log_normal_sequences
from tests.attention import reference

CANDIDATES = 500
TIME_ENTRIES = 129
# Users, longest history, heads, dim
CACHE_SHAPES = [(1, 200, 2, 32), (1, 200, 1, 50), (1, 1024, 4, 64), (1, 50, 2, 32), (16, 200, 2, 25), (8, 1024, 4, 64)]


def _event_times(count: int) -> torch.Tensor:
    """Seconds, with gaps from none to months."""
    return 1_700_000_000 + torch.empty(count).log_normal_(7, 3).long().cumsum(0)


def with_option(
    option: str, activation: str, count: int, longest: int, heads: int, dim: int, causal: bool, dtype: torch.dtype
) -> Case:
    sequences = log_normal_sequences(count, longest)
    times = _event_times(sequences.total)
    settings: dict[str, Any] = {"causal": causal, "activation": activation}
    options: dict[str, Any] = {"dropout": 0.1, "seed": 1}
    biases: dict[str, Any] = {}
    if option == "biases":
        options = {"query_times": times, "key_times": times}
        biases = {"position_bias": torch.randn(2 * longest - 1), "time_bias": torch.randn(TIME_ENTRIES)}
        biases = {name: bias.requires_grad_() for name, bias in biases.items()}

    def run(item: list[torch.Tensor], **more: Any) -> Any:
        *operands, grad = item
        out = hr.jagged_attention(*operands, sequences.offsets, **settings, **more)  # type: ignore[call-arg]
        return out, *torch.autograd.grad(out, [*operands, *(biases.values() if more else ())], grad)

    def make() -> list[torch.Tensor]:
        return [torch.randn(sequences.total, heads, dim).to(dtype).requires_grad_() for _ in range(4)]

    inputs, ours = (
        rotation(make, 4 * sequences.total * heads * dim * dtype.itemsize, most=6),
        partial(run, **options, **biases),
    )

    def check() -> None:
        q, k, v = (array.detach().float().cpu() for array in inputs[0][:3])
        on_host = {name: each.cpu() if torch.is_tensor(each) else each for name, each in (options | biases).items()}
        expected = reference.attention(q, k, v, sequences.offsets, **settings, **on_host)
        assert_close(ours(inputs[0])[0].cpu(), expected, 1e-4 if dtype == torch.float32 else 3e-2)

    return Case(inputs, ours, {"without": run}, check=check)


def candidates(activation: str, users: int, longest: int, heads: int, dim: int) -> Case:
    """Each candidate sees the history and itself. With "silu" it is HSTU, and has both biases.

    The peers get a padded cache, and their masks and position bias ready made. hotrow gets each user's history and
    candidates in one array, as a cache with room at its end gives them.
    """
    histories = log_normal_sequences(users, longest)
    keys = Sequences(torch.tensor(histories.lengths) + CANDIDATES, longest + CANDIDATES)
    is_history = hr.jagged_positions(keys.offsets) < hr.jagged_repeat(torch.tensor(histories.lengths), keys.offsets)
    times = _event_times(keys.total)
    now = times[keys.offsets[1:] - CANDIDATES]
    times[~is_history] = now.repeat_interleave(CANDIDATES)
    position_bias, time_bias = torch.randn(2 * longest + 1), torch.randn(TIME_ENTRIES)
    options: dict[str, Any] = {"kv_offsets": keys.offsets, "num_targets": torch.full((users,), CANDIDATES)}
    if activation == "silu":
        options |= {"position_bias": position_bias, "time_bias": time_bias}
        options |= {"query_times": times[~is_history], "key_times": times}
    offsets, present = torch.arange(users + 1) * CANDIDATES, histories.present[:, None, None]
    by_position = position_bias[torch.arange(longest) - torch.tensor(histories.lengths)[:, None] + longest]
    past_times, scale = histories.pad(times[is_history]), dim**-0.5
    mask = torch.cat([present.expand(-1, 1, CANDIDATES, -1), torch.eye(CANDIDATES).bool().expand(users, 1, -1, -1)], 3)

    def make() -> dict[str, Any]:
        q, k, v = (torch.randn(rows, heads, dim) for rows in (users * CANDIDATES, keys.total, keys.total))
        new = [each.view(users, CANDIDATES, heads, dim) for each in (q, k[~is_history], v[~is_history])]
        padded = [each.transpose(1, 2).contiguous() for each in (*new, *(histories.pad(x[is_history]) for x in (k, v)))]
        joined = [padded[0], torch.cat([padded[3], padded[1]], 2), torch.cat([padded[4], padded[2]], 2)]
        return {"jagged": (q, k, v), "padded": padded, "joined": joined}

    def ours(item: dict[str, Any]) -> torch.Tensor:
        q, k, v = item["jagged"]
        out = hr.jagged_attention(q, k, v, offsets, causal=True, activation=activation, **options)
        return out.view(users, CANDIDATES, heads, dim).transpose(1, 2)

    def by_products(item: dict[str, Any]) -> torch.Tensor:
        """No candidate is multiplied by another, and as they share a time, a user needs one row of biases."""
        q, k, v, past_k, past_v = item["padded"]
        q = q * scale
        scores, own = q @ past_k.mT, (q * k).sum(-1, keepdim=True)
        if activation == "softmax":
            scores = scores.masked_fill_(~present, -torch.inf) if users > 1 else scores
            weights = torch.cat([scores, own], -1).softmax(-1)
            return (weights[..., :-1] @ past_v).addcmul_(weights[..., -1:], v)
        buckets = ((now[:, None] - past_times).abs().clamp(min=1).double().log() / 0.301).long()
        scores += (by_position + time_bias[buckets.clamp(max=TIME_ENTRIES - 1)])[:, None, None]
        own = F.silu(own + (position_bias[longest] + time_bias[0]))
        return (F.silu(scores, inplace=True) @ past_v).addcmul_(own, v)  # the padding's values are zeros

    peers: dict[str, Callable[..., torch.Tensor]] = {"products": by_products}
    if activation == "softmax":
        peers["SDPA"] = lambda item: F.scaled_dot_product_attention(*item["joined"], attn_mask=mask)  # type: ignore[misc]
    return Case(rotation(make, 12 * keys.total * heads * dim, most=6), ours, peers)


COMPARISONS = [
    *(
        Comparison(
            f"{name} attention with {option}, with backward (B x L x heads x dim)",
            {label(shape): partial(with_option, option, name.lower(), *shape) for shape in ATTENTION_SHAPES},
            ranked=False,
        )
        for name, option in (("SiLU", "biases"), ("Softmax", "biases"), ("Softmax", "dropout"))
    ),
    *(
        Comparison(
            f"{CANDIDATES} candidates against a cached history, {name} (B x L x heads x dim)",
            {label(shape): partial(candidates, activation, *shape) for shape in CACHE_SHAPES},
        )
        for name, activation in (("softmax", "softmax"), ("HSTU", "silu"))
    ),
]
