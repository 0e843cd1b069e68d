"""The next-item models in plain PyTorch on padded batches: the reference for tests, and the peer for benchmarks."""

import torch
import torch.nn.functional as F


def dense(weights, name, x):
    return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def norm(weights, name, x):
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])


def split_heads(x, parts, heads):
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


def join_heads(x):
    return x.transpose(1, 2).flatten(2)


def hstu_block(weights, name, x, heads):
    gate, v, q, k = split_heads(F.silu(dense(weights, f"{name}.project", norm(weights, f"{name}.norm", x))), 4, heads)
    attended = F.silu(q @ k.mT).tril() @ v / len(weights["position"])
    gated = join_heads(gate) * norm(weights, f"{name}.attended_norm", join_heads(attended))
    return x + dense(weights, f"{name}.output", gated)


def sasrec_block(weights, name, x, heads):
    q, k, v = split_heads(dense(weights, f"{name}.project", norm(weights, f"{name}.norm", x)), 3, heads)
    x = x + dense(weights, f"{name}.output", join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)))
    hidden = F.gelu(dense(weights, f"{name}.feed_forward.1", norm(weights, f"{name}.feed_forward.0", x)))
    return x + dense(weights, f"{name}.feed_forward.2", hidden)


def weights_of(model, dtype=torch.float32):
    """Copies of a `NextItemModel`'s parameters and tables."""
    weights = {name: value for name, value in model.named_parameters() if "anchor" not in name}
    weights |= {name: model.tables.rows(name) for name in ("item", "position")}
    return {name: value.detach().to(dtype, copy=True).requires_grad_() for name, value in weights.items()}


def pad(items, offsets):
    """The padded items, and where they are real."""
    real = torch.arange(offsets.diff().max()) < offsets.diff()[:, None]
    return torch.zeros(real.shape, dtype=items.dtype).masked_scatter(real, items), real


def loss(weights, kind, layers, heads, items, real, targets, negatives):
    x = F.embedding(items, weights["item"]) + weights["position"][: items.shape[1]]
    for layer in range(layers):
        x = (hstu_block if kind == "hstu" else sasrec_block)(weights, f"blocks.{layer}", x, heads)
    candidates, places = torch.cat([targets, negatives]).unique(return_inverse=True)
    logits = F.linear(norm(weights, "norm", x[real]), F.embedding(candidates, weights["item"]))
    return F.cross_entropy(logits, places[: len(targets)])
