"""The CPU drivers of the dense operators."""
