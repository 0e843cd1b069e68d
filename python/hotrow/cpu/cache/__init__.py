"""The row cache in host memory."""
