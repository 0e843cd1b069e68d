"""All shares as one set of tables on rank 0, so that what writes a copy or an export works as in a single process.

Rank 0 runs the method, and sends an order whenever that needs rows. The other ranks answer orders until it is done.
"""

import enum
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hotrow.arrays import Array
from hotrow.embeddings.collection import Embeddings
from hotrow.embeddings.records import Chunk, row_ranges
from hotrow.nn.sharded.channel import Channel
from hotrow.nn.sharded.share import Share
from hotrow.store.manifest import Json


class Order(enum.IntEnum):
    DONE = enum.auto()
    NEXT_CHUNK = enum.auto()
    RECORDS = enum.auto()
    ROWS = enum.auto()


_NOTHING = np.empty(0, np.int64)


class Gathered(Embeddings):
    def __init__(self, call: str, own: Embeddings, share: Share, channel: Channel) -> None:
        vars(self).update(vars(own))
        self._call, self._own, self._share, self._channel = call, own, share, channel
        shares = np.array(channel.gather(call, lambda: [own._row_counts(), own._placement.steps.tolist()]))
        self._counts, self._steps = shares[:, 0].sum(0).tolist(), shares[:, 1].max(0).tolist()
        self._unsent: Iterator[Chunk] | None = None

    @classmethod
    def open(cls, path: Any, **options: Any) -> Any:
        """What `quantize` has written is ordinary tables."""
        return Embeddings.open(path, **options)

    def run(self, method: Callable[[Embeddings], object]) -> None:
        """Collective. The rows must not change meanwhile."""
        if self._channel.rank == 0:
            with self._channel.failing_together():
                method(self)
            self._order(Order.DONE)
        while self._channel.rank and self._answer([_NOTHING] * self._channel.ranks):
            pass

    def read_rows(self, table: Any, ids: Any) -> Array:
        return self._collect(Order.ROWS, table, ids, 4 * self.tables[table].dim).view(np.float32)

    def _read_records(self, table: int, ids: Array) -> Array:
        return self._collect(Order.RECORDS, table, ids, self._layout.record_bytes[table])

    def _dense_chunks(self, tables: list[int]) -> Iterator[Chunk]:
        for table in tables:
            for start, end in row_ranges(self._layout, table):
                yield table, np.arange(start, end), self._read_records(table, np.arange(start, end))

    def _row_counts(self) -> list[int]:
        return self._counts

    def _state(self) -> Json:
        """Only its home counts the steps of a whole table."""
        return super()._state() | {"steps": self._steps}

    def _chunks(self) -> Iterator[Chunk]:
        while answers := [answer for answer in self._order(Order.NEXT_CHUNK) if answer.size]:
            for answer in answers:
                table, count = answer[:16].view(np.int64).tolist()
                ids, records = np.split(answer[16:], [8 * count])
                yield table, ids.view(np.int64), records.reshape(count, -1)

    def _collect(self, order: Order, table: int, ids: Array, width: int) -> Array:
        owners, rows = self._share.owners(table, ids), np.empty((len(ids), width), np.uint8)
        for rank, answer in enumerate(self._order(order, table, ids)):
            rows[owners == rank] = answer.reshape(-1, width)
        return rows

    def _order(self, order: Order, table: int = 0, ids: Array = _NOTHING) -> list[Array]:
        owners = self._share.owners(table, ids)
        return self._answer(
            [np.concatenate([[order, table], ids[owners == rank]]) for rank in range(self._share.ranks)]
        )

    def _answer(self, orders: list[Array]) -> list[Array]:
        """Takes rank 0's next order. Returns all ranks' answers to that rank, and no list of them after the last."""
        received = self._channel.deal(self._call, orders)[0].view(np.int64)
        (order, table), ids = received[:2].tolist(), received[2:]
        if order == Order.DONE:
            return []
        with self._channel.failing_together():
            if order == Order.NEXT_CHUNK:
                answer = self._next_chunk()
            else:
                answer = (
                    self._own._read_records(table, ids) if order == Order.RECORDS else self._own.read_rows(table, ids)
                )
        return self._channel.deal(self._call, [answer] + [_NOTHING] * (self._channel.ranks - 1))

    def _next_chunk(self) -> Array:
        self._unsent = self._unsent or self._own._chunks()
        for table, ids, records in self._unsent:
            return np.concatenate([np.concatenate([[table, len(ids)], ids]).view(np.uint8), records.reshape(-1)])
        return _NOTHING
