"""The CPU drivers of the jagged operators."""
