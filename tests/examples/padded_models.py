"""The next-item models in plain PyTorch on padded batches: the reference for tests, and the peer for benchmarks."""

import torch
import torch.nn.functional as F

from hotrow.examples.histories import Steps
from hotrow.examples.sequence_models import EPS


def pad(steps):
    """The same steps, each field [batch, longest]. In place of the offsets is where they are real."""
    real = torch.arange(steps.offsets.diff().max()) < steps.offsets.diff()[:, None]
    return Steps(*(field.new_zeros(real.shape).masked_scatter(real, field) for field in steps[:-1]), real)


class Padded:
    """Holds copies of a `NextItemModel`'s parameters and tables."""

    def __init__(self, model, dtype=torch.float32):
        weights = {name: value for name, value in model.named_parameters() if "anchor" not in name}
        weights |= {name: model.tables.rows(name) for name in ("item", "position")}
        self.weights = {name: value.detach().to(dtype, copy=True).requires_grad_() for name, value in weights.items()}
        self.settings, self.training = model.settings, True

    def dense(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name, x):
        return F.layer_norm(x, x.shape[-1:], self.weights.get(f"{name}.weight"), self.weights.get(f"{name}.bias"), EPS)

    def dropout(self, x):
        if not (p := self.settings.dropout * self.training) or not x.is_cpu:
            return F.dropout(x, p)
        # On the CPU, four draws from each random number are faster than F.dropout.
        draws = torch.randint(-(2**63), 2**63 - 1, [-(-x.numel() // 4)]).view(torch.int16)
        return x * draws[: x.numel()].view(x.shape).ge_(round((p - 0.5) * 2**16)).to(x.dtype).div_(1 - p)

    def by_head(self, x, parts):
        return x.unflatten(-1, (parts, self.settings.heads, -1)).permute(2, 0, 3, 1, 4)

    def attend(self, q, k, v, mask):
        """With dropout, `scaled_dot_product_attention` has no fused kernel on the CPU, and is slower than this."""
        weights = (q * q.shape[-1] ** -0.5 @ k.mT).add_(mask).softmax(-1)
        return (self.dropout(weights) @ v).transpose(1, 2).flatten(2)

    def encode(self, steps):
        """[batch, longest, dim], before the last norm."""
        x = F.embedding(steps.items, self.weights["item"]) * self.settings.dim**0.5
        x, shared = self.dropout(x + self.weights["position"][: x.shape[1]]), self.for_all_blocks(steps)
        for layer in range(self.settings.layers):
            x = self.block(f"blocks.{layer}", x, shared)
        return x

    def states_and_items(self, x):
        """Their products are the logits."""
        return self.norm("norm", x), self.weights["item"]


class PaddedSASRec(Padded):
    def for_all_blocks(self, steps):
        return torch.full([steps.items.shape[1]] * 2, -torch.inf, device=steps.items.device).triu(1)

    def block(self, name, x, mask):
        k, v = self.by_head(self.dense(f"{name}.key_and_value", x), 2)
        x = self.norm(f"{name}.norm", x)
        attended = self.attend(*self.by_head(self.dense(f"{name}.query", x), 1), k, v, mask)
        x = self.norm(f"{name}.feed_forward_norm", x + self.dense(f"{name}.output", attended))
        hidden = self.dropout(self.dense(f"{name}.feed_forward.0", x).relu_())
        return x + self.dropout(self.dense(f"{name}.feed_forward.2", hidden))


class PaddedHSTU(Padded):
    def for_all_blocks(self, steps):
        """The entry of each bias that each score reads."""
        if self.settings.plain_attention:
            return None
        positions = torch.arange(steps.items.shape[1], device=steps.items.device)
        gaps = (steps.target_times[:, None, :, None] - steps.times[:, None, None, :]).abs_().clamp_(min=1)
        buckets = gaps.double().log_().div_(0.301).long().clamp_(max=128)
        return {"position_bias": positions - positions[:, None] + self.settings.max_length - 1, "time_bias": buckets}

    def block(self, name, x, entries):
        gate, v, q, k = self.by_head(F.silu(self.dense(f"{name}.project", self.norm(None, x))), 4)
        scores = q @ k.mT
        for bias, read in (entries or {}).items():
            # From a copy of the bias for each sequence, so that threads share the gradient's sums.
            copies = self.weights[f"{name}.{bias}"].expand(len(read), -1)
            scores += copies.gather(1, read.flatten(1)).view_as(read)
        attended = F.silu(scores).tril_() @ v / self.settings.max_length
        gated = gate.transpose(1, 2).flatten(2) * self.norm(None, attended.transpose(1, 2).flatten(2))
        return x + self.dense(f"{name}.output", self.dropout(gated))

    def states_and_items(self, x):
        return F.normalize(x) / 0.05, F.normalize(self.weights["item"])


PADDED = {"hstu": PaddedHSTU, "sasrec": PaddedSASRec}
