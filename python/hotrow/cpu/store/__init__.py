"""The row store's log, index and I/O."""
