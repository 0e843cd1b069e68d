"""The part of sharded tables that opens, checkpoints, saves and closes them, on all ranks together."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from hotrow.arrays import Array
from hotrow.embeddings import schema
from hotrow.embeddings.bounds import check_mode
from hotrow.embeddings.cache_plan import cache_budget
from hotrow.embeddings.collection import Embeddings
from hotrow.embeddings.ending import finish_unless_closed
from hotrow.embeddings.exchange import Path
from hotrow.embeddings.layout import Layout, device_name
from hotrow.embeddings.optimizers import Optimizer
from hotrow.embeddings.persistence import _finish
from hotrow.embeddings.placement import Standing
from hotrow.embeddings.shards import ended_together, open_source, share_path
from hotrow.embeddings.table import Table
from hotrow.nn.sharded.catalog import Catalog, Pin
from hotrow.nn.sharded.channel import Channel
from hotrow.nn.sharded.gathered import Gathered
from hotrow.nn.sharded.share import OwnTables, Share, choose_homes
from hotrow.nn.sharded.staging import StagingResolver
from hotrow.store import Checkpoint, Store
from hotrow.store.homes import local_path
from hotrow.store.store import UNNAMED


def _check_options(
    cache_bytes: int | None = None, bounds_check: str = "fatal", device: Any = "cpu", **rest: Any
) -> None:
    """Refuses what the rank's own tables would, before the catalog makes a directory."""
    if unknown := rest.keys() - {"seed", "read_only"}:
        raise TypeError(f"sharded tables have no options {sorted(unknown)}")
    cache_budget(cache_bytes)
    check_mode("bounds_check", bounds_check)
    device_name(device)


def _pin_of(made: Checkpoint) -> Pin:
    return Pin(made.id, made.token, made.snapshot.fingerprint())


class DurableShards(Embeddings):
    """It has the placement of `_own`, this rank's rows, and so inherits whatever concerns only those."""

    def __init__(
        self,
        tables: Iterable[Table],
        optimizer: Optimizer | None,
        channel: Channel,
        *,
        path: Path | None = None,
        sharding: str = "auto",
        **options: Any,
    ) -> None:
        self._channel, self.read_only = channel, options.get("read_only", False)
        with channel.failing_together():
            layout, path = Layout(tables, optimizer, options.get("seed", 0)), None if path is None else local_path(path)
            self._share = Share(choose_homes(layout, channel.ranks, sharding), channel.rank, channel.ranks)
            _check_options(**options)
        choices = {"sharding": sharding, "use of a path": path is not None, "read_only": bool(self.read_only)}
        choices["use of a cache"] = path is not None or options.get("cache_bytes") is not None
        self._require_alike(layout, choices)
        self._catalog = Catalog(channel, path, sharding, bool(path) and self.read_only)
        try:
            with channel.together("the constructor"):
                own_path = None if path is None else share_path(path, channel.rank)
                self._own = own = OwnTables(layout.tables, optimizer, self._share, path=own_path, **options)
                self._resolver = own._resolver if own.device == "cpu" else StagingResolver(own._resolver)
                self._layout, self._placement = self._resolver.layout, own._placement
            if path:
                self._resume(own._store())
        except BaseException:
            self._abandon()
            raise

    @classmethod
    def open(cls, path: Path, **options: Any) -> Any:
        channel: Channel = options["channel"]

        def describe() -> list[Any]:
            with Store(local_path(path), None, read_only=True, indexed=False) as catalog:
                if "ranks" not in catalog.schema:
                    raise ValueError(f"{path} holds unsharded tables; make sharded ones and call load(path)")
                return [catalog.schema["ranks"], catalog.schema["sharding"]]

        ranks, sharding = channel.from_first("open()", describe)
        with channel.together("open()"):
            if ranks != channel.ranks:
                raise ValueError(f"{path} holds tables for {ranks} ranks, not {channel.ranks}; see load(path)")
            with Store(share_path(local_path(path), channel.rank), None, read_only=True, indexed=False) as store:
                layout = schema.interpret(store).layout
        return cls(layout.tables, layout.optimizer, path=path, sharding=sharding, seed=layout.seed, **options)

    @property
    def device(self) -> str:
        return self._own.device

    @property
    def lr(self) -> float:
        return self._own.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._own.lr = value

    def checkpoint(self, extra: bytes | None = None, *, keep: bool = False) -> int:
        """Collective. Commits all ranks' rows, each with its own `extra`, and returns the same id on all."""
        with self._channel.failing_together():
            if not isinstance(extra, bytes | bytearray | memoryview | None):
                raise TypeError(f"extra must be bytes, not {type(extra).__name__}")
        return self._commit("checkpoint()", extra, lambda store, state: store.checkpoint(state, keep=bool(keep)).id)

    def checkpoints(self) -> list[int]:
        """The ids of the kept checkpoints, oldest first, as of the last collective call that concerned them."""
        return list(self._catalog.ids)

    def release(self, id: int) -> None:
        """Collective. Forgets a checkpoint, and frees the space that only it needed."""
        with self._channel.failing_together():
            self._own._require_writable()
        self._catalog.ask(f"release({id})", lambda store: store.release(id))
        self._catalog.release_unnamed(self._own._store())

    def save(self, directory: Path) -> None:
        """Collective. Rank 0 writes one ordinary copy, which any number of ranks, or a single process, can load."""
        self._on_first_rank("save()", lambda whole: whole.save(directory))

    def load(self, directory: Path) -> None:
        """Collective. Takes the rows of a saved copy or of any tables' `path`, which every rank must see."""
        self._load("load()", directory, False, None)

    def restore_from(self, path: Path, id: int | None = None) -> bytes | None:
        """Collective. Loads a checkpoint that any number of ranks made at another path, and gives rank 0's `extra`."""
        return self._load("restore_from()", path, True, id)

    def quantize(self, dtype: str, path: Path | None = None) -> Embeddings:
        """Collective. Rank 0 writes a quantized copy to `path`, and every rank opens that as unsharded tables."""
        with self._channel.failing_together():
            if path is None:
                raise ValueError("sharded tables need a path for their quantized copy")
        self._on_first_rank("quantize()", lambda whole: whole.quantize(dtype, path).close())
        return Embeddings.open(path, read_only=True, bounds_check=self._resolver.bounds_check)

    def export_safetensors(
        self, file: Path, names: Mapping[str, str] | None = None, *, written_only: bool = False
    ) -> None:
        """Collective. Rank 0 writes the file."""
        export = partial(Embeddings.export_safetensors, file=file, names=names, written_only=written_only)
        self._on_first_rank("export_safetensors()", export)

    def import_safetensors(self, file: Path, names: Mapping[str, str] | None = None) -> None:
        """Collective. Every rank reads the file, and keeps its own rows."""
        with self._channel.together("import_safetensors()"):
            self._own.import_safetensors(file, names)

    def import_weights(self, table: str | int | Table, weights: Array) -> None:
        """Collective. Every rank passes the whole table, and keeps its own rows."""
        with self._channel.together("import_weights()"):
            self._own._checked_weights("weights", number := self._layout.table_number(table), weights)
            self._channel.meet(f"import_weights({number})")
            self._own.import_weights(table, weights)

    def close(self) -> None:
        """Collective. Makes all ranks' current rows durable together, and lets go of the files."""
        store = self._placement.store
        if store and store.commits and self._placement.standing is not Standing.RESTORED:
            self._commit("close()", None, Store.commit)
        self._abandon()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("sharded tables cannot be copied or pickled; use save(directory) and load(directory)")

    def _require_alike(self, layout: Layout, choices: dict[str, Any]) -> None:
        described = schema.describe(layout) | {"settings": schema.describe_state(layout, [])["settings"]}
        described["tables"] = hashlib.sha256(json.dumps(described["tables"]).encode()).hexdigest()
        first, *others = self._channel.gather("the constructor", lambda: described | choices)
        for rank, other in enumerate(others, 1):
            if differences := [name for name in first if other[name] != first[name]]:
                raise ValueError(f"ranks 0 and {rank} differ in their {', '.join(differences)}; these must be alike")

    def _resume(self, store: Store) -> None:
        ended = ended_together(self._channel.gather("the constructor", lambda: store.state.get("ended")))
        with self._channel.together("the constructor"):
            if not (ended and self._catalog.current):
                self._go_to_head(store)
        self._placement.standing = Standing.COMMITTED
        if ended:
            self._catalog.fingerprint = store.state["ended"]
        if ended and not self.read_only:  # with the mark, which a crash before the catalog's commit still needs
            made = partial(store.checkpoint, store.state, keep=True, automatic=True)
            self._catalog.commit("the constructor", lambda: _pin_of(made()), Store.commit)
        if self._catalog.current:
            self._catalog.release_unnamed(store)
        else:
            self._commit("the constructor", None, Store.commit)
        mark = {"ended": self._channel.from_first("the constructor", lambda: int.from_bytes(os.urandom(7), "little"))}
        finish_unless_closed(self, partial(_finish, self._own._layout, self._placement, vars(self._own), mark))

    def _go_to_head(self, store: Store) -> None:
        """This rank may have been ahead of the catalog, with a checkpoint that another never finished."""
        pin = self._catalog.current
        if pin is None:
            if store.stats().rows:
                raise ValueError(f"{store.path} holds rows, but rank 0 found no catalog of them in its path")
        elif pin.fingerprint != store.origin.fingerprint() or pin.id not in store.checkpoints():
            try:
                self._own._restore_pinned(pin.id, pin.token)
            except ValueError as error:
                raise ValueError(f"{store.path} is not the share that the catalog names: {error}") from None

    def _commit(self, call: str, extra: bytes | None, write: Callable[[Store, Any], Any], head: bool = True) -> Any:
        def pin() -> Pin:
            standing = self._placement.standing
            made = self._own._checkpoint(None if extra is None else bytes(extra), keep=True, automatic=True)
            self._placement.standing = standing
            return _pin_of(made)

        result = self._catalog.commit(call, pin, write)
        if head:
            self._placement.standing = Standing.COMMITTED
        self._catalog.release_unnamed(self._own._store())
        return result

    def _pin_checkpoint(self) -> tuple[int, int]:
        if self.read_only:
            return UNNAMED, self._catalog.fingerprint

        def write(store: Store, state: Any) -> tuple[int, int]:
            made = store.checkpoint(state, keep=True, automatic=True, head=head)
            return made.id, made.token

        head = self._placement.standing is not Standing.RESTORED
        id, token = self._commit("state_dict()", None, write, head)
        return id, token

    def _restore_pinned(self, id: int | None, token: int | None) -> bytes | None:
        if self.read_only and (id, token) == self._pin_checkpoint():
            return None
        unsaved = self._placement.standing is Standing.CHANGED and self._own._store().commits
        if self._catalog.ask("restore()", lambda store: unsaved and id != UNNAMED and store.is_before_last(id, token)):
            self._commit("restore()", None, Store.commit)
        self._catalog.ask(f"restore({id})", lambda store: store.restore(id, token))
        with self._channel.together("restore()"):
            pin = self._catalog.current
            assert pin is not None
            extra = self._own._restore_pinned(pin.id, pin.token)
        return extra

    def _load(self, call: str, directory: Path, restore: bool, id: int | None) -> bytes | None:
        with self._channel.together(call), open_source(directory, restore, id) as source:
            self._own._require_writable()
            self._channel.meet(call)  # no rank's rows change unless all have found the directory
            self._own._load_from(os.fspath(directory), source.stores)
        return source.extra

    def _on_first_rank(self, call: str, method: Callable[[Embeddings], object]) -> None:
        with self._placement.writing():
            Gathered(call, self._own, self._share, self._channel).run(method)

    def _abandon(self) -> None:
        if "_own" in vars(self):
            self._own._abandon()
        if "_own" not in vars(self) or self._placement.store:  # plain arrays have nothing to close
            self._catalog.close()
