"""Tables whose rows are spread over the ranks of a torch.distributed group. See docs/distributed.md.

Each layer uses the next: `module` (autograd), `tables` (the collective methods), `router` and `catalog` (lookups and
checkpoints), and `share` and `channel` (one rank's rows, and its line to the others).
"""

from hotrow.nn.sharded.module import ShardedEmbeddings

__all__ = ["ShardedEmbeddings"]
