"""The CPU back end's embedding tables. `hotrow.backend.embeddings` says what each function computes."""
