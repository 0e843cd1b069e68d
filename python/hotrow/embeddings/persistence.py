"""The part of `Embeddings` that places, checkpoints, saves and closes the tables.

Tables behind a cache are checkpointed by flushing it and committing their store. Plain arrays have no store, so their
checkpoints are copies in one that lives in host memory. All of it happens while the placement keeps updates out.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from hotrow.backend import CPU
from hotrow.embeddings import copies, schema
from hotrow.embeddings.cache_plan import affordable_plan
from hotrow.embeddings.cached import CachedPlacement
from hotrow.embeddings.ending import finish_unless_closed, is_clean_end
from hotrow.embeddings.exchange import Exchange, Path
from hotrow.embeddings.layout import Layout
from hotrow.embeddings.memory import MemoryPlacement
from hotrow.embeddings.placement import Standing
from hotrow.embeddings.progress import Progress
from hotrow.embeddings.records import Chunk
from hotrow.embeddings.resolver import Resolver
from hotrow.embeddings.shards import open_source
from hotrow.store import Checkpoint, Store
from hotrow.store.homes import local_path
from hotrow.store.manifest import Json
from hotrow.store.store import UNNAMED, Ids

Self = TypeVar("Self", bound="Persistence")

# The checkpoints of plain arrays. They are kept apart so that a copy or a pickle of the tables leaves them behind.
_shelves: "weakref.WeakKeyDictionary[Persistence, Store]" = weakref.WeakKeyDictionary()


class Persistence(Exchange):
    lr: float
    _resolver: Resolver

    @classmethod
    def open(
        cls: type[Self],
        path: Path,
        *,
        cache_bytes: int | None = None,
        read_only: bool = False,
        device: Any = "cpu",
        **options: Any,
    ) -> Self:
        """The tables at `path`, with their optimizer, as of the last `checkpoint`, `close` or `save`.

        Any number of processes may open them `read_only` beside one writer. Each keeps seeing the rows that it
        opened until it calls `restore`.
        """
        with Store(local_path(path), None, read_only=True, indexed=False) as store:
            layout = schema.interpret(store).layout
        options |= {"path": path, "cache_bytes": cache_bytes, "read_only": read_only, "device": device}
        return cls(layout.tables, layout.optimizer, seed=layout.seed, **options)  # type: ignore[call-arg]

    def checkpoint(self, extra: bytes | None = None, *, keep: bool = False) -> int:
        """Commits the rows, optimizer state, step counts and the caller's `extra` bytes together, and returns an id.

        With a `path` it is atomic and durable; without, it lasts as long as this object. The last two checkpoints
        are kept, and those made with `keep` until they are released.
        """
        if not isinstance(extra, bytes | bytearray | memoryview | None):
            raise TypeError(f"extra must be bytes, not {type(extra).__name__}; torch.save to an io.BytesIO makes some")
        return self._checkpoint(None if extra is None else bytes(extra), keep=bool(keep), automatic=False).id

    def restore(self, id: int | None = None) -> bytes | None:
        """Goes back to a checkpoint, by default the last that `checkpoint` made, and returns its `extra`."""
        return self._restore_pinned(id, None)

    def checkpoints(self) -> list[int]:
        """The ids of the kept checkpoints, oldest first."""
        return self._store().checkpoints()

    def release(self, id: int) -> None:
        """Forgets a checkpoint, and frees the space that only it needed."""
        with self._alone():
            self._store().release(id)
            if isinstance(self._placement, MemoryPlacement):
                self._store().refill([])  # it still has the rows that were last checkpointed or restored

    def save(self, directory: Path) -> None:
        """Writes a self-contained copy for `load` or `open`. It replaces only an earlier copy, atomically."""
        with self._placement.writing():
            size = copies.total_bytes(self._layout, self._row_counts())
            copies.write_copy(directory, self._layout, self._state(), self._chunks(), size)

    def load(self, directory: Path) -> None:
        """Takes the rows, optimizer state, step counts and seed of a saved copy, or of any tables' `path`."""
        self._require_writable()
        with open_source(directory) as source:
            self._load_from(os.fspath(directory), source.stores)

    def restore_from(self, path: Path, id: int | None = None) -> bytes | None:
        """Loads a checkpoint of the tables at another path, by default their last, and returns its `extra`."""
        self._require_writable()
        with open_source(path, True, id) as source:
            self._load_from(os.fspath(path), source.stores)
        return source.extra

    def repair(self) -> dict[str, Ids]:
        """Reads every stored row, and returns the ids of the damaged ones by table.

        Those go back to their first values, unless the cache has newer ones. The next checkpoint makes that durable.
        """
        self._require_writable()
        placement, layout = self._placement, self._layout
        if not isinstance(placement, CachedPlacement):
            return {}
        with self._alone(), Progress("checking the rows", count=lambda: placement.store.stats().bytes_read):
            damaged = placement.store.repair(partial(CPU.initial_records, layout))
            if damaged:
                placement.flush()
                placement.discard()
        return {layout.tables[table].name: ids for table, ids in damaged.items()}

    def close(self) -> None:
        """Makes the current rows durable and lets go of the files. If it raises, the tables are still open."""
        placement = self._placement
        with self._alone():
            store = placement.store if isinstance(placement, CachedPlacement) and not placement.closed else None
            if store and store.commits and placement.standing is not Standing.RESTORED:
                with self._writing_progress("closing"):
                    store.commit(self._flush())
            self._abandon()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """After an exception the rows may be from the middle of a step, so the last commit stands."""
        if not is_clean_end(error):
            self._abandon()
        else:
            self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """A copy or a pickle of read-only tables on disk opens the same rows again."""
        placement = self._placement
        if not (isinstance(placement, CachedPlacement) and placement.store.path and self.read_only):
            return super().__reduce_ex__(protocol)
        options = {"cache_bytes": placement.cache_bytes, "bounds_check": self._resolver.bounds_check}
        options["device"] = self._layout.device
        return _reopen, (type(self), placement.store.path, options, self._pin_checkpoint())

    def _place(self, path: Path | None, cache_bytes: int | None) -> MemoryPlacement | CachedPlacement:
        layout = self._layout
        if path is None and cache_bytes is None:
            return MemoryPlacement(layout)
        affordable_plan(layout, cache_bytes)  # refuses a bad size before a directory is made
        store = Store(
            None if path is None else local_path(path),
            layout.record_bytes,
            schema.describe(layout),
            state=schema.describe_state(layout, [0] * len(layout.tables)),
            read_only=self.read_only,
            check=lambda store: schema.check_resumable(store.path, schema.interpret(store), layout),
        )
        try:
            self._placement = CachedPlacement(layout, store, cache_bytes)
            self._adopt(schema.interpret(store))
        except BaseException:
            store.close()
            raise
        return self._placement

    def _load_from(self, directory: str, sources: list[Store]) -> None:
        """There are several sources if they are the shares of sharded tables."""
        shares = [schema.interpret(source) for source in sources]
        for source, share in zip(sources, shares, strict=True):
            schema.check_loadable(source.path, share.layout, self._layout)
        stored = shares[0]._replace(steps=np.max([share.steps for share in shares], axis=0).tolist())
        size, placement = sum(source.stats().bytes_held for source in sources), self._placement

        def chunks(progress: Progress) -> Iterator[Chunk]:
            for source in sources:
                yield from self._rows_to_load(copies.counted(copies.stored_chunks(source, self._layout), progress))

        if isinstance(placement, MemoryPlacement):
            # Arrays cannot roll back, so damage must be found before the first row changes.
            with Progress(f"checking {directory}", size) as progress:
                for _ in chunks(progress):
                    pass
        with self._alone(), Progress(f"loading {directory}", size) as progress:
            if isinstance(placement, MemoryPlacement):
                row_counts = np.sum([source.row_counts() for source in sources], axis=0).tolist()
                self._refill(placement, stored, row_counts, chunks(progress))
            else:
                placement.flush()
                placement.discard()

                def loaded() -> None:
                    self._adopt(stored)
                    placement.standing = Standing.CHANGED

                placement.store.refill(chunks(progress), then=loaded)

    def _rows_to_load(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """All of them, unless these tables are one rank's share."""
        return chunks

    def _pin_checkpoint(self) -> tuple[int, int]:
        """The id and token of a checkpoint for a `state_dict`. A reader cannot make one, and names what it sees."""
        if self.read_only and self._placement.store:
            return UNNAMED, self._placement.store.origin.fingerprint()
        checkpoint = self._checkpoint(None, keep=True, automatic=True)
        return checkpoint.id, checkpoint.token

    def _restore_pinned(self, id: int | None, token: int | None) -> bytes | None:
        placement, store = self._placement, self._store()
        with self._alone(), Progress("restoring a checkpoint"):
            if isinstance(placement, MemoryPlacement):
                extra = store.restore(id, token)
                self._refill(placement, schema.interpret(store), store.row_counts(), store.scan())
                return extra

            def switch(stored: schema.Stored) -> None:
                placement.discard()
                self._adopt(stored)
                placement.standing = Standing.RESTORED

            if self._has_training_to_keep() and id != UNNAMED and store.is_before_last(id, token):
                store.commit(self._flush())
                placement.standing = Standing.COMMITTED
            return store.restore(id, token, prepare=lambda state: partial(switch, schema.interpret(store, state)))

    def _alone(self) -> AbstractContextManager[None]:
        """`writing`, for calls that commit or replace rows in a store, which a signal handler must not nest."""
        placement = self._placement
        return placement.writing().afresh() if isinstance(placement, CachedPlacement) else placement.writing()

    def _store(self) -> Store:
        if isinstance(self._placement, CachedPlacement):
            return self._placement.store
        with self._placement.writing():
            if self not in _shelves:
                size = copies.total_bytes(self._layout, self._row_counts())
                _shelves[self] = copies.new_copy(None, self._layout, self._state(), size)
            return _shelves[self]

    def _state(self) -> Json:
        return schema.describe_state(self._layout, self._placement.steps.tolist(), self.lr)

    def _flush(self) -> Json:
        """Brings the store up to date, and returns the state that goes with its rows."""
        if isinstance(self._placement, CachedPlacement):
            self._placement.flush()
        else:
            self._store().refill(self._chunks())
        return self._state()

    def _writing_progress(self, action: str) -> Progress:
        store = self._store()
        return Progress(action, count=lambda: store.stats().bytes_written)

    def _checkpoint(self, extra: bytes | None, keep: bool, automatic: bool) -> Checkpoint:
        self._require_writable()
        with self._alone(), self._writing_progress("checkpointing"):
            head = not automatic or self._placement.standing is not Standing.RESTORED
            made = self._store().checkpoint(self._flush(), extra, keep=keep, automatic=automatic, head=head)
            if head:
                self._placement.standing = Standing.COMMITTED
            return made

    def _has_training_to_keep(self) -> bool:
        return self._placement.standing is Standing.CHANGED and self._store().commits

    def _finish_unless_closed(self) -> None:
        if isinstance(self._placement, CachedPlacement):
            finish = partial(_finish, self._layout, self._placement, vars(self), {})
            finish_unless_closed(self, finish)

    def _adopt(self, stored: schema.Stored) -> None:
        """Rows never written, and the rounding of 16-bit ones, follow the seed: so it travels with the rows."""
        layout = self._layout
        if stored.layout.seed != layout.seed:
            layout.specs[:] = Layout(layout.tables, layout.optimizer, stored.layout.seed).specs
            layout.seed = stored.layout.seed
        self._placement.steps[:] = [count * trains for count, trains in zip(stored.steps, layout.trains, strict=True)]

    def _refill(
        self, placement: MemoryPlacement, stored: schema.Stored, row_counts: list[int], chunks: Iterator[Chunk]
    ) -> None:
        if row_counts != self._row_counts():
            self._adopt(stored)
            placement.reset()
        copies.fill_memory(self._layout, placement, chunks)
        self._adopt(stored)

    def _abandon(self) -> None:
        if isinstance(self._placement, CachedPlacement):
            self._placement.close()
            self._placement.store.close()


def _finish(layout: Layout, placement: CachedPlacement, fields: dict[str, Any], more: Json) -> None:
    with placement.writing():
        if placement.standing is Standing.CHANGED and placement.store.commits and not placement.closed:
            placement.flush()
            placement.store.commit(schema.describe_state(layout, placement.steps.tolist(), fields["lr"]) | more)
            placement.standing = Standing.COMMITTED


def _reopen(kind: type[Self], path: str, options: dict[str, Any], pinned: tuple[int, int]) -> Self:
    embeddings = kind.open(path, read_only=True, **options)
    if embeddings._pin_checkpoint() != pinned:
        embeddings._restore_pinned(*pinned)
    return embeddings
