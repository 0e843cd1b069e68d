"""Keeps a publication's chain short and small, by merging its layers on a thread of their own.

A merge reads only the publication, so it never touches the tables. Its layer joins the next version that is published.
"""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from hotrow.spec import Layout
from hotrow.tables.changes import ByTable, joined
from hotrow.tables.io.publishing.parts import Block, read_layers, write_layer
from hotrow.tables.io.publishing.sites import Site
from hotrow.tables.io.publishing.versions import Layer

MERGED_AT_ONCE, MOST_LAYERS, MOST_RECENT = 16, 64, 8
# Fractions of the base's weight: at which the other layers are merged, at which a publish waits for that, and that the
# recent layers may have.
DUE, OVERDUE, RECENT = 0.5, 0.75, 0.25
Chain = tuple[Layer, ...]


def _latest(site: Site, layout: Layout, layers: Sequence[Layer]) -> Iterator[Block]:
    """Each row's last change. Only the ids of the layers after the first are kept in memory."""
    seen: ByTable = {}
    for layer in reversed(layers):
        more = []
        for table, ids, records in read_layers(site, layout, [layer]):
            more += [{table: ids}] if layer is not layers[0] else []
            if table in seen:
                new = seen[table][np.minimum(np.searchsorted(seen[table], ids), len(seen[table]) - 1)] != ids
                ids, records = ids[new], None if records is None else records[new]
            if records is not None or layers[0].first:  # a base needs no deletions
                yield Block(table, ids, records)
        seen = joined(seen, *more)


def _excess(chain: Chain) -> float:
    return sum(layer.weight for layer in chain[1:]) / max(chain[0].weight, 1)


def _due(chain: Chain) -> Chain:
    """The layers to merge now. The last ones take along those before them that cover no more versions."""
    if _excess(chain) > DUE:
        return chain
    start = len(chain) - MERGED_AT_ONCE
    if start < 1 or (chain[start].first + MERGED_AT_ONCE <= chain[-1].last and len(chain) <= MOST_LAYERS):
        return ()
    while start > 1 and chain[start - 1].last - chain[start - 1].first <= chain[-1].last - chain[start].first:
        start -= 1
    return chain[start:]


def recent_layers(earlier: Chain, newest: Layer, base: Layer) -> Chain:
    """So that a replica which is a little behind needs no merged layer."""
    layers = (*earlier, newest)[-MOST_RECENT:]
    while len(layers) > 1 and sum(layer.weight for layer in layers) > RECENT * base.weight:
        layers = layers[1:]
    return layers


class Merge:
    def __init__(self, site: Site, layout: Layout, layers: Chain) -> None:
        self.layers, self.mark = layers, os.urandom(4).hex()  # in the name of each of its parts
        self._outcome: Layer | Exception = OSError("the merge did not finish")
        self.thread = threading.Thread(target=self._run, args=(site, layout), name="hotrow-merge", daemon=True)
        self.thread.start()

    def _run(self, site: Site, layout: Layout) -> None:
        first, last = self.layers[0].first, self.layers[-1].last
        tokens = (f"{self.mark}{number:08x}" for number in itertools.count())
        try:
            self._outcome = write_layer(site, layout, first, last, _latest(site, layout, self.layers), tokens)
        except Exception as error:
            self._outcome = error

    def applied_to(self, chain: Chain) -> Chain:
        """Waits for it."""
        self.thread.join()
        start = chain.index(self.layers[0]) if self.layers[0] in chain else len(chain)
        if chain[start : start + len(self.layers)] != self.layers:
            return chain
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return *chain[:start], self._outcome, *chain[start + len(self.layers) :]


class Merger:
    """One site's."""

    def __init__(self) -> None:
        self.running: Merge | None = None

    def shortened(self, site: Site, layout: Layout, chain: Chain) -> Chain:
        """With the merge that has finished, if any. It waits only if the chain has grown far past its limits."""
        while True:
            overdue = _excess(chain) > OVERDUE or len(chain) > MOST_LAYERS
            if self.running and (overdue or not self.running.thread.is_alive()):
                merge, self.running = self.running, None
                chain = merge.applied_to(chain)
            elif not self.running and (layers := _due(chain)):
                self.running = Merge(site, layout, layers)
            else:
                return chain

    def is_writing(self, name: str) -> bool:
        return self.running is not None and f"-{self.running.mark}" in name
