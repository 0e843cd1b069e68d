"""What can be known of the CUDA back end without torch or a GPU: its launch plans, and what was compiled."""
