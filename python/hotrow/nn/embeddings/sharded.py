"""`hotrow.nn.ShardedEmbeddings`."""

from collections.abc import Iterable
from typing import Any

from hotrow import torch_compat
from hotrow.distributed.opening import read_description, sharded_embeddings
from hotrow.nn.embeddings.module import Embeddings
from hotrow.spec import Optimizer, Table
from hotrow.tables.embeddings import Path


class ShardedEmbeddings(Embeddings):
    """`Embeddings` whose rows are spread over the ranks of `group`, by default all. Every rank feeds its own batches,
    and a step takes the mean of their gradients, as DistributedDataParallel does.

    `cache_bytes` is each rank's own. With `sharding="auto"` small tables are given out whole; "rows" spreads all.
    The constructor, lookups, `prefetch`, `optimizer.step`, clipping and whatever reads or writes rows or checkpoints
    are collective: every rank must call them, in the same order. `backward`, `zero_grad` and `stats` are not.
    """

    _sharded = True

    def __init__(
        self, tables: Iterable[Table], optimizer: Optimizer | None = None, *, group: Any = None, **options: Any
    ) -> None:
        super().__init__(sharded_embeddings(tables, optimizer, group, **options))

    @classmethod
    def open(cls, path: Path, **options: Any) -> Embeddings:
        """The tables that as many ranks left at `path`. Takes `group` and the options of `hotrow.Embeddings.open`."""
        layout, sharding = read_description(path, options.get("group"))
        return cls(layout.tables, layout.optimizer, path=path, sharding=sharding, seed=layout.seed, **options)

    # A compiler could reorder or drop collective calls.
    forward = lookup = torch_compat.never_compiled(Embeddings.forward)
    lookup_features = torch_compat.never_compiled(Embeddings.lookup_features)
    rows = torch_compat.never_compiled(Embeddings.rows)
