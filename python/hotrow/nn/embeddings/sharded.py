"""`hotrow.nn.ShardedEmbeddings`."""

from collections.abc import Iterable
from typing import Any

from hotrow import torch_compat
from hotrow.distributed.opening import read_description, sharded_embeddings
from hotrow.nn.embeddings.module import Embeddings
from hotrow.spec import Optimizer, Table
from hotrow.tables.embeddings import Path


class ShardedEmbeddings(Embeddings):
    """A `hotrow.nn.Embeddings` whose rows are spread over the ranks of a `torch.distributed` group.

    Every rank feeds its own batches, and a step takes the mean of their gradients, as `DistributedDataParallel` does.

    The constructor, lookups, `prefetch`, `optimizer.step`, clipping and whatever reads or writes rows or checkpoints
    are collective: every rank must call them, in the same order. `backward`, `zero_grad` and `stats` are not.

    Args:
        group: The process group, by default that of all ranks.
        **options: The keyword arguments of `hotrow.Embeddings`, of which `cache_bytes` is each rank's own, and
            `sharding`. With the default, `sharding="auto"`, a small table goes to one rank as a whole.
            `sharding="rows"` spreads the rows of every table.

    Raises:
        RuntimeError: From any collective call, if the ranks are not making the same one.
    """

    _sharded = True

    def __init__(
        self, tables: Iterable[Table], optimizer: Optimizer | None = None, *, group: Any = None, **options: Any
    ) -> None:
        super().__init__(sharded_embeddings(tables, optimizer, group, **options))

    @classmethod
    def open(cls, path: Path, **options: Any) -> Embeddings:
        """Opens the sharded tables at `path`, with as many ranks as wrote them.

        `options` may have `group`, and the keyword arguments of `hotrow.Embeddings.open`.
        """
        layout, sharding = read_description(path, options.get("group"))
        return cls(layout.tables, layout.optimizer, path=path, sharding=sharding, seed=layout.seed, **options)

    # A compiler could reorder or drop collective calls.
    forward = lookup = torch_compat.never_compiled(Embeddings.forward)
    lookup_features = torch_compat.never_compiled(Embeddings.lookup_features)
    rows = torch_compat.never_compiled(Embeddings.rows)
