"""`hotrow.nn.clip_grad_norm_`."""

import math

import torch

from hotrow.arrays import as_number
from hotrow.nn.embeddings.module import Embeddings


@torch.no_grad()
def clip_grad_norm_(
    model: torch.nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_` over a model's dense parameters and tables together. Returns the norm before."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"clip_grad_norm_ takes the model, to find its tables, not a {type(model).__name__}")
    max_norm = as_number("max_norm", max_norm)
    norm_type = math.inf if isinstance(norm_type, str) and norm_type == "inf" else as_number("norm_type", norm_type)
    if not norm_type > 0 or not max_norm >= 0:
        raise ValueError(f"norm_type must be positive and max_norm not negative; they are {norm_type} and {max_norm}")
    tables = [module._pending for module in model.modules() if isinstance(module, Embeddings)]
    grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    norms = [0.0, *(pending.norm(norm_type) for pending in tables)]
    grads.append(torch.tensor(norms, device=grads[0].device if grads else "cpu"))
    norm = torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite)
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    factor = float((max_norm / (norm + 1e-6)).clamp(max=1.0))
    for pending in tables:
        pending.scale(factor)
    return norm
