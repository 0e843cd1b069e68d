"""Each query's best items."""

from collections.abc import Sequence
from typing import Any

from hotrow.arrays import Array, as_scalar, as_size
from hotrow.coercion import as_indices, as_integers, read_ids
from hotrow.columns import is_column
from hotrow.ops.dense.linear import refuse_packed_backward
from hotrow.ops.dense.packing import PackedWeight
from hotrow.ops.operator import Operator
from hotrow.ops.retrieval.checks import check_rows_and_items
from hotrow.ops.retrieval.gather import gradients


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Array, Array]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])


def _backward(ctx: Any, grad: Array, _grad_ids: Array) -> tuple[Any, ...]:
    """The scores are the `gather_dot` of the chosen ids."""
    return *gradients(ctx, grad), None, None


_TOP_K = Operator("top_k", _save, _backward)
_PACKED_TOP_K = Operator("packed_top_k", backward=refuse_packed_backward)


def search_options(queries: Array, k: Any, exclude: Any) -> tuple[int, Array | None, Array | None]:
    """k and the two parts of `exclude`, as a back end takes them."""
    k = as_size("k", as_scalar(k))
    if exclude is None:
        return k, None, None
    if not isinstance(exclude, (tuple, list)) and is_column(exclude):
        exclude = read_ids("exclude", exclude)
        if exclude[1] is None:
            raise TypeError("a column for exclude must hold lists, with a bag of ids for each query")
    if not isinstance(exclude, (tuple, list)) or len(exclude) != 2:
        raise TypeError("exclude must be a pair (ids, offsets) or a list column, with a bag of ids for each query")
    return k, as_indices("exclude's ids", exclude[0], queries), as_integers("exclude's offsets", exclude[1], queries)


def top_k(queries: Array, items: Array | PackedWeight, k: int, *, exclude: Any = None) -> tuple[Array, Array]:
    """Finds the `k` items that have the largest dot product with each query.

    It returns `(scores, ids)`, as float32 and int64 arrays `[Q, k]`. The best item comes first, and of equal scores the
    one with the lower id. An item whose score is NaN is never chosen. Places that cannot be filled hold the score -inf
    and the id -1.

    Args:
        queries: A vector for each of Q queries, `[Q, D]`.
        items: A vector for each of V items, `[V, D]`, in any of the float dtypes, or the result of `pack_weight`. An
            item's id is its position.
        exclude: A bag of ids for each query that must not be chosen, such as the items that a user has seen. It is a
            pair `(ids, offsets)`, or a data frame's column of lists.

    Raises:
        IndexError: An id in `exclude` is neither an item nor -1.
    """
    check_rows_and_items("queries", queries, "items", items)
    options = search_options(queries, k, exclude)
    if type(items) is PackedWeight:
        return _PACKED_TOP_K(queries, items.words_like(queries), items.shape[0], items.dtype, *options)
    return _TOP_K(queries, items, *options)
