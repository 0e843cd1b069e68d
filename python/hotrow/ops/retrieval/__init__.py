"""Scoring rows against a catalogue of items: the losses that train such scores, and the search for the best."""

from hotrow.ops.retrieval.cross_entropy import linear_cross_entropy
from hotrow.ops.retrieval.gather import gather_dot
from hotrow.ops.retrieval.search import top_k

__all__ = ["gather_dot", "linear_cross_entropy", "top_k"]
