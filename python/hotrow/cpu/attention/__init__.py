"""The CPU drivers of attention and the jagged batched products."""
