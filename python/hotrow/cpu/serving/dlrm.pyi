from typing import Any, final

from hotrow.arrays import Array
from hotrow.cpu.cache.gate import Gate
from hotrow.cpu.cache.rowcache import RowCache

@final
class Dlrm:
    """Each stack is the layers, `in_features`, `dtype` and `weight_count` of `packed_layers`."""

    def __new__(cls, bottom: tuple[Any, ...], top: tuple[Any, ...]) -> Dlrm: ...
    def score(
        self,
        dense: Array,
        ids: tuple[Array, ...],
        addressing: Array,
        cache: RowCache | None = None,
        gate: Gate | None = None,
    ) -> Array | None:
        """`ids` is from `Resolver.unchecked`. The rows are in plain arrays, or in a `cache` behind its `gate`.

        None unless `dense` is a float32 ndarray, the shapes fit, the ids are good and the cache is still in use.
        """
