"""The CPU driver of LayerNorm, RMSNorm and softmax."""

from hotrow.cpu.normalization.reduction import (
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
    softmax,
    softmax_backward,
)

__all__ = ["layer_norm", "layer_norm_backward", "rms_norm", "rms_norm_backward", "softmax", "softmax_backward"]
