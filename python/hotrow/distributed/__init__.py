"""The `Storage` whose rows are spread over the ranks of a torch.distributed group. See docs/distributed.md.

Each layer uses the next: `storage` (the collective methods); `router` and `catalog` (lookups and checkpoints);
`partition` and `channel` (which rank has a row, and how ranks meet); `transport` (how bytes travel).
"""
