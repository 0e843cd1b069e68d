"""The CPU driver of LayerNorm, RMSNorm and softmax."""
