"""`hotrow.nn.clip_grad_norm_`."""

import math

import torch

from hotrow.arrays import as_number
from hotrow.nn.embeddings.anchor import Anchor
from hotrow.nn.embeddings.in_models import require_model


@torch.no_grad()
def clip_grad_norm_(
    model: torch.nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """Clips the gradients of a model and its tables together, and returns their norm before clipping.

    It does what `torch.nn.utils.clip_grad_norm_` does on `model.parameters()`, with the same other arguments. Unlike
    that function, it also works beside FSDP2, and on a rank that ran no backward pass.

    Raises:
        RuntimeError: The norm is not finite, and `error_if_nonfinite` is True.
    """
    require_model(model)
    max_norm = as_number("max_norm", max_norm)
    norm_type = math.inf if isinstance(norm_type, str) and norm_type == "inf" else as_number("norm_type", norm_type)
    if not norm_type > 0 or not max_norm >= 0:
        raise ValueError(f"norm_type must be positive and max_norm not negative; they are {norm_type} and {max_norm}")
    tables = [parameter.pending for parameter in model.parameters() if isinstance(parameter, Anchor)]
    dense = [parameter for parameter in model.parameters() if not isinstance(parameter, Anchor)]
    grads = [parameter.grad for parameter in dense if parameter.grad is not None]
    spread = [grad for grad in grads if hasattr(grad, "full_tensor")]
    grads = [grad for grad in grads if not hasattr(grad, "full_tensor")]
    norms = [0.0, *(pending.norm(norm_type) for pending in tables)]
    if spread:
        norms.append(float(torch.nn.utils.get_total_norm(spread, norm_type).full_tensor()))  # type: ignore[attr-defined]
    grads.append(torch.tensor(norms, device=grads[0].device if grads else "cpu"))
    norm = torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite)
    for is_spread in False, True:  # torch's lists must be of one kind
        kind = [parameter for parameter in dense if hasattr(parameter, "full_tensor") == is_spread]
        torch.nn.utils.clip_grads_with_norm_(kind, max_norm, norm)
    for pending in tables:
        pending.scale(float((max_norm / (norm + 1e-6)).clamp(max=1.0)))
    return norm
