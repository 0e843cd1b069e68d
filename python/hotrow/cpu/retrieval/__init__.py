"""The CPU drivers of the softmax loss, `gather_dot` and `top_k`."""
