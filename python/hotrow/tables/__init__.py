"""The embedding tables: batches, `Embeddings`, and the storages behind it."""
